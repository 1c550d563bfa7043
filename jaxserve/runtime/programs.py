"""Compiles the step for every bucket, from shapes alone. A compiled program refuses any other shape."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from jaxserve.core.console import progress
from jaxserve.core.plan import Plan
from jaxserve.core.shapes import Shapes
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers import Blueprint
from jaxserve.models.sharding import POOL_AXES, placement, stored_kv_heads
from jaxserve.runtime import program_cache, sampling, step
from jaxserve.runtime.batch import pack
from jaxserve.runtime.slots import EMPTY, Slots, fill_slot

SCORE_TILE = 64  # positions scored at once, so that prompt logprobs never hold [prompt, vocab]
CPU_BLOCK = 3
COPY_TILES = 8, 1  # pages that one call copies to or from the host


class Key(NamedTuple):
    name: str
    bucket: int = 0


def describe_pool(blueprint: Blueprint, pages: int, page_size: int) -> jax.ShapeDtypeStruct:
    """One layer's pool."""
    spec, mesh = blueprint.spec, blueprint.mesh
    shape = pages, stored_kv_heads(spec, mesh), page_size, 2 * spec.head_dim
    return jax.ShapeDtypeStruct(shape, blueprint.dtype, sharding=placement(mesh, *POOL_AXES))


def describe_page(blueprint: Blueprint, page_size: int) -> jax.ShapeDtypeStruct:
    """One page of every layer's pool: the layers stand where the pages did."""
    return describe_pool(blueprint, blueprint.spec.layers, page_size)


class Programs:
    """The step's programs for one model and one set of shapes. It needs no weights, and no real devices."""

    def __init__(self, blueprint: Blueprint, shapes: Shapes, vocab_size: int, *, processed_logprobs: bool) -> None:
        self.blueprint, self.shapes, self.vocab_size = blueprint, shapes, vocab_size
        self._processed = processed_logprobs
        self._everywhere = placement(blueprint.mesh)
        self._slot = self._describe(fill_slot(EMPTY, shapes, vocab_size))
        self.slots: Slots = self._describe(self._slot, shapes.slots)
        self.pool = describe_pool(blueprint, shapes.pages, shapes.page_size)
        self.page = describe_page(blueprint, shapes.page_size)
        self.copy_tiles = COPY_TILES if shapes.host_pages else ()
        self.samplers = ("sample",) if blueprint.invariant else ("sample", "argmax")
        # A CPU compiles slowly and dispatches cheaply, so it calls one short program many times. An accelerator is
        # the other way round, and gets all the layers in one.
        layers = blueprint.spec.layers
        most = CPU_BLOCK if blueprint.on_cpu else layers
        self.block = max(size for size in range(1, most + 1) if layers % size == 0)

    def compile(self) -> dict[Key, Compiled]:
        if self.blueprint.attention.endswith("-interpret"):  # its programs call back into this very process
            return self._compile()
        settings = self.blueprint, self.shapes, self.vocab_size, self._processed, self.block
        return program_cache.kept(settings, self.blueprint.mesh, self._compile)

    def _compile(self) -> dict[Key, Compiled]:
        keys, one_at_a_time = list(self.keys()), threading.Lock()

        def build(key: Key) -> Compiled:
            with one_at_a_time:  # lowering is Python, so only the compiles gain from threads
                lowered = self.lower(key)
            return lowered.compile()

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as workers:
            return dict(zip(keys, progress(workers.map(build, keys), "Compiling", len(keys)), strict=True))

    def keys(self) -> Iterator[Key]:
        yield from (Key(name, tokens) for name in ("layers", "begin") for tokens in self.shapes.token_buckets)
        yield from (Key(name, rows) for name in self.samplers for rows in self.shapes.row_buckets)
        yield from (Key("score"), Key("bind"))
        yield from (Key(name, pages) for name in ("export", "import") for pages in self.copy_tiles)

    def lower(self, key: Key, platform: str | None = None) -> jax.stages.Lowered:
        with self.blueprint.numerics(), jax.sharding.use_abstract_mesh(self.blueprint.mesh.abstract_mesh):
            return self._trace(key).lower(lowering_platforms=(platform,) if platform else None)

    @cached_property
    def _model(self) -> Decoder:
        return Decoder(self.blueprint)

    def _trace(self, key: Key) -> Traced:
        stem, layers = self._model.stem, list(self._model.layers[: self.block])
        budget, number = self.shapes.budget, self._describe(np.int32(0))
        hidden = self._describe(np.zeros(self.blueprint.spec.hidden_size, self.blueprint.dtype), budget)
        rows = step.Step(*self._describe([number] * len(step.Step._fields), budget))
        pools, pages = [[self.pool] * self.block] * (len(self._model.layers) // self.block), [self.page] * key.bucket
        match key.name:
            case "export":
                export = self._jit(step.export_pages, donate=(), outputs=self.page.sharding)
                return export.trace(pools, self._describe(number, key.bucket))
            case "import":
                load = self._jit(step.import_pages, donate=(0,), outputs=(self.pool.sharding, self._everywhere))
                return load.trace(pools, self._describe(number, key.bucket), pages)
            case "bind":
                return self._jit(step.bind, donate=(0,)).trace(self.slots, number, self._slot)
            case "begin":
                batch = self._describe(pack(Plan(), self.shapes))
                return self._trace_with(stem, partial(step.begin, tokens=key.bucket), self.slots, batch)
            case "layers":
                run_layers = partial(step.run_layers, tokens=key.bucket)
                arguments = [self.pool] * self.block, hidden, rows, self.slots.page_table
                outputs = [self.pool.sharding] * self.block, self._everywhere
                return self._trace_with(layers, run_layers, *arguments, donate=(1, 2), outputs=outputs)
            case "sample" | "argmax":
                choose = partial(sampling.choose, processed=self._processed)
                sample = partial(
                    step.sample, rows=key.bucket, choose=choose if key.name == "sample" else sampling.argmax
                )
                return self._trace_with(stem, sample, self.slots, hidden, rows)
            case _:
                tile = self._describe(number, SCORE_TILE)
                return self._trace_with(stem, step.score, self.slots, hidden, rows, tile, number, donate=())

    def _trace_with(
        self,
        modules: Any,
        function: Callable[..., Any],
        *arguments: Any,
        donate: tuple[int, ...] = (1,),
        outputs: Any = None,
    ) -> Traced:
        """The program takes its weights as a flat list, since flattening modules at every call is slow."""
        weights, structure = jax.tree.flatten(modules)

        def program(weights: list[jax.Array], *arguments: Any) -> Any:
            return function(jax.tree.unflatten(structure, weights), *arguments)

        program.__name__ = getattr(function, "func", function).__name__  # for profiles
        return self._jit(program, donate, outputs).trace(weights, *arguments)

    def _jit(self, function: Callable[..., Any], donate: tuple[int, ...], outputs: Any = None) -> Any:
        """Of a new function each time, so that JAX has no program for it in memory. See `program_cache`."""
        return jax.jit(partial(function), donate_argnums=donate, out_shardings=outputs or self._everywhere)

    def _describe(self, tree: Any, *leading: int) -> Any:
        """Shapes like those of `tree`, behind some more axes, with a copy on every device."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((*leading, *leaf.shape), leaf.dtype, sharding=self._everywhere), tree
        )
