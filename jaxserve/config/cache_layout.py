"""Assigns each layer its cache and its page table, so that one set of page ids serves every kind of attention.

A page id names a page in every pool. Layers with one window are dealt to as many page tables as they need, and a
request has its own pages in each table. With a full layer after every two windowed ones:

    layer   0  1  2  3  4  5
    pool    0  0  0  1  1  1
    table   0  1  2  0  1  2      windows: (512, 512, None)

Layers share a pool only if their pages have the same shape.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxserve.config.model import LayerKind, ModelSpec


class CacheIndex(NamedTuple):
    """Says where a layer finds its cache and its page table."""

    cache: int  # the pools come first, then each recurrent layer's state
    table: int


class Layout(NamedTuple):
    pools: int
    states: int
    windows: tuple[int | None, ...]  # for each table
    indices: tuple[CacheIndex, ...]  # for each layer


def lay_out(spec: ModelSpec, borrowed: int | None = None) -> Layout:
    """Returns the layout. A draft model has a pool for each layer, all under one `borrowed` table of the target's."""
    if borrowed is not None:
        return Layout(spec.layers, 0, (), tuple(CacheIndex(layer, borrowed) for layer in range(spec.layers)))
    paged = {layer: kind for layer, kind in enumerate(spec.kinds) if not kind.recurrent}
    windows = _table_windows(list(paged.values()))
    pools: dict[Hashable, int] = {}
    seen: Counter[Hashable] = Counter()
    indices = {}
    for layer, kind in paged.items():
        number, table = divmod(seen[kind.page_shape, kind.window], windows.count(kind.window))
        seen[kind.page_shape, kind.window] += 1
        pool = pools.setdefault((kind.page_shape, number), len(pools))
        indices[layer] = CacheIndex(pool, windows.index(kind.window) + table)
    recurrent = [layer for layer in range(spec.layers) if layer not in paged]
    indices |= {layer: CacheIndex(len(pools) + number, 0) for number, layer in enumerate(recurrent)}
    return Layout(len(pools), len(recurrent), windows, tuple(indices[layer] for layer in range(spec.layers)))


def _table_windows(kinds: Sequence[LayerKind]) -> tuple[int | None, ...]:
    """Returns each table's window. A page shape has as many pools as its rarest window has layers."""
    counts = Counter((kind.page_shape, kind.window) for kind in kinds)
    tables: dict[int | None, int] = {}
    for (shape, window), count in counts.items():
        pools = min(layers for (other, _), layers in counts.items() if other == shape)
        tables[window] = max(tables.get(window, 0), math.ceil(count / pools))
    return tuple(window for window, count in tables.items() for _ in range(count))
