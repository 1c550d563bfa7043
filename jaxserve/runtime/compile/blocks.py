"""Cuts the layers into the runs that one program computes."""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

from jaxserve.config.cache_layout import CacheIndex, Layout
from jaxserve.config.model import ModelSpec

CPU_BLOCK = 3


class Block(NamedTuple):
    layers: tuple[int, ...]
    caches: list[int]  # that they use, each once
    tables: list[int]
    places: tuple[CacheIndex, ...]  # by layer, as indices into those two
    variant: int  # blocks that share it share a program


def block_size(spec: ModelSpec, on_cpu: bool) -> int:
    """A CPU compiles slowly and dispatches cheaply, so it calls a short program many times, one for each kind of layer.

    An accelerator is the other way round, and gets all the layers in one.
    """
    most = spec.layers if not on_cpu else CPU_BLOCK if len(set(spec.kinds)) == 1 else 1
    return max(size for size in range(1, most + 1) if spec.layers % size == 0)


def cut_blocks(spec: ModelSpec, layout: Layout, size: int) -> list[Block]:
    return make_blocks(spec, layout, batched(range(spec.layers), size))


def make_blocks(spec: ModelSpec, layout: Layout, runs: Iterable[tuple[int, ...]]) -> list[Block]:
    """A block for each run of layers."""
    kinds, everywhere, blocks = spec.kinds, layout.indices, []
    variants: dict[object, int] = {}
    for layers in runs:
        used = [everywhere[layer] for layer in layers]
        caches, tables = sorted({place.cache for place in used}), sorted({place.table for place in used})
        places = tuple(CacheIndex(caches.index(cache), tables.index(table)) for cache, table in used)
        variant = variants.setdefault((places, *(kinds[layer] for layer in layers)), len(variants))
        blocks.append(Block(layers, caches, tables, places, variant))
    return blocks
