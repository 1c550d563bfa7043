"""Compiles the step for every bucket, from shapes alone. A compiled program refuses any other shape."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, CompilerOptions, Traced

from jaxserve.core.messages import Sampling
from jaxserve.core.plan import Plan
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import placement, shardings
from jaxserve.runtime.compile import program_cache
from jaxserve.runtime.compile.blocks import block_size, cut_blocks
from jaxserve.runtime.devices.processor import compiler_options
from jaxserve.runtime.step import binding, drafts, forward, sampling
from jaxserve.runtime.step.batch import pack
from jaxserve.runtime.step.caches import cache_kinds, describe_caches, export_items, import_items
from jaxserve.runtime.step.layers import run_layers
from jaxserve.runtime.step.samplers import SAMPLERS, choose_programs, least_rank
from jaxserve.runtime.step.slots import Slots, describe_slots
from jaxserve.utils.logs import progress

SCORE_TILE = 64  # positions scored at once, so that prompt logprobs never hold [prompt, vocab]


class Key(NamedTuple):
    name: str
    bucket: int = 0
    variant: int = 0  # of a block of layers, or the kind of cache that is copied


def may_branch(model_context: ModelContext) -> bool:
    """Whether sampling and binding may have loops and conditions. On a GPU, each makes the host wait for the chip."""
    return bool(model_context.device.platform != "gpu")


class Programs:
    """The step's programs for one model and one set of shapes. It needs no weights, and no real devices."""

    def __init__(
        self, model_context: ModelContext, shapes: Shapes, vocab_size: int, *, processed_logprobs: bool
    ) -> None:
        self.model_context, self.shapes, self.vocab_size = model_context, shapes, vocab_size
        self._processed = processed_logprobs
        self._everywhere = placement(model_context.mesh)
        self._branches = may_branch(model_context)
        self.slots: Slots = self._describe(describe_slots(shapes, vocab_size))
        self.upload_forms = binding.upload_forms(shapes)
        self.masks = self._describe(np.int32(0), shapes.max_sampled_tokens, -(-vocab_size // 32))
        self.caches, self.kinds = describe_caches(model_context, shapes), cache_kinds(model_context, shapes)
        chosen = choose_programs(shapes.row_buckets, branches=self._branches, invariant=model_context.invariant)
        self.samplers = {need: Key(*program) for need, program in chosen.items()}
        self.blocks = cut_blocks(
            model_context.spec, model_context.layout, block_size(model_context.spec, model_context.kernels.on_cpu)
        )

    def compile(self) -> dict[Key, Compiled]:
        if self.model_context.kernels.attention.endswith("-interpret"):  # its programs call back into this very process
            return self.compile_afresh(list(self.keys()))
        settings = self.model_context, self.shapes, self.vocab_size, self._processed, self.blocks, self._branches
        return program_cache.kept(settings, self.model_context.mesh, lambda: self.compile_afresh(list(self.keys())))

    def compile_afresh(self, keys: list[Key], options: CompilerOptions | None = None) -> dict[Key, Compiled]:
        one_at_a_time = threading.Lock()

        def build(key: Key) -> Compiled:
            with one_at_a_time:  # lowering is Python, so only the compiles gain from threads
                lowered = self.lower(key)
            return lowered.compile(options or compiler_options(self.model_context, key.name, key.bucket))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as workers:
            return dict(zip(keys, progress(workers.map(build, keys), "Compiling", len(keys)), strict=True))

    def keys(self) -> Iterator[Key]:
        shapes = self.shapes
        yield from (key for tokens in shapes.token_buckets for key in self.forward_keys(tokens))
        if self.model_context.borrowed_table is None:
            yield from self.sampler_keys()
            if shapes.drafts and not shapes.draft_cost:
                yield from (Key("look_up", rows) for rows in shapes.row_buckets)
            yield from (Key("bind", form.lines) for form in self.upload_forms)
            yield from (Key("score"), *([Key("settle")] if shapes.drafts and shapes.recurrent else []))
        else:
            yield from (Key("guess", rows) for rows in shapes.row_buckets)
        for variant, kind in enumerate(self.kinds):
            yield from (Key(name, size, variant) for name in ("export", "import") for size in kind.copy_sizes)

    def forward_keys(self, tokens: int) -> list[Key]:
        variants = sorted({block.variant for block in self.blocks})
        return [*(Key("layers", tokens, variant) for variant in variants), Key("begin", tokens)]

    def sampler_keys(self) -> list[Key]:
        return sorted(set(self.samplers.values()))

    def sampler_rank(self, values: Sampling) -> int:
        return least_rank(values, self.vocab_size, processed_logprobs=self._processed)

    def lower(self, key: Key, platform: str | None = None) -> jax.stages.Lowered:
        with self.model_context.numerics(), jax.sharding.use_abstract_mesh(self.model_context.mesh.abstract_mesh):
            return self._trace(key).lower(lowering_platforms=(platform,) if platform else None)

    @cached_property
    def _model(self) -> Decoder:
        return Decoder(self.model_context)

    def _trace(self, key: Key) -> Traced:
        stem = self._model.stem
        budget, number = self.shapes.max_num_batched_tokens, self._describe(np.int32(0))
        hidden = self._describe(np.zeros(self.model_context.spec.hidden_size, self.model_context.dtype), budget)
        rows = forward.DeviceBatch(*self._describe([number] * len(forward.DeviceBatch._fields), budget))
        match key.name:
            case "export" | "import":
                kind = self.kinds[key.variant]
                caches, contents = self.caches[kind.caches], [kind.item] * key.bucket
                items = self._describe(number, key.bucket)
                if key.name == "export":
                    return self._jit(export_items, donate=(), outputs=shardings(contents)).trace(caches, items)
                load = self._jit(import_items, donate=(0,), outputs=(shardings(caches), self._everywhere))
                return load.trace(caches, items, contents)
            case "bind":
                form = next(form for form in self.upload_forms if form.lines >= key.bucket)
                upload = self._describe(binding.empty_upload(form))
                bind = partial(binding.bind, requests=form.requests, branches=self._branches)
                return self._jit(bind, donate=(0,)).trace(self.slots, upload)
            case "begin":
                batch = self._describe(pack(Plan(), self.shapes))
                begin = partial(forward.begin, tokens=key.bucket, shapes=self.shapes)
                return self._trace_with(stem, begin, self.slots, batch)
            case "layers":
                block = next(block for block in self.blocks if block.variant == key.variant)
                layers = [self._model.layers[layer] for layer in block.layers]
                run_block = partial(run_layers, places=block.places, tokens=key.bucket)
                caches = [self.caches[cache] for cache in block.caches]
                arguments = caches, hidden, rows, [self.slots.page_tables[table] for table in block.tables]
                outputs = shardings(caches), self._everywhere
                return self._trace_with(layers, run_block, *arguments, donate=(1, 2), outputs=outputs)
            case name if name in SAMPLERS:
                choose = partial(
                    sampling.choose, sampler=SAMPLERS[name], branches=self._branches, processed=self._processed
                )
                sample = partial(forward.sample, size=key.bucket, most_drafts=self.shapes.drafts, choose=choose)
                return self._trace_with(stem, sample, self.slots, hidden, rows, self.masks)
            case "settle":
                states, settle = (
                    self.caches[self.kinds.states.caches],
                    partial(forward.settle, model_context=self.model_context),
                )
                return self._jit(settle, (0,), shardings(states)).trace(states, self.slots.cursor, rows)
            case "look_up":
                look_up = partial(drafts.look_up, rows=key.bucket, most=self.shapes.drafts)
                return self._jit(look_up, donate=(0,)).trace(self.slots, rows)
            case "guess":
                guess = partial(drafts.guess, rows=key.bucket, branches=self._branches)
                return self._trace_with(stem, guess, self.slots, hidden, rows)
            case "score":
                tile = self._describe(number, SCORE_TILE)
                score = partial(forward.score, branches=self._branches)
                return self._trace_with(stem, score, self.slots, hidden, rows, tile, number, donate=())
        raise KeyError(key)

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
