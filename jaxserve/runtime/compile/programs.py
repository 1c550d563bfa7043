"""Lists the programs of a step, and compiles them from shapes alone. A compiled program refuses any other shape."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, CompilerOptions, Lowered

from jaxserve.config.cache_layout import CacheIndex
from jaxserve.core.messages import Sampling
from jaxserve.core.plan import Plan
from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import placement, shardings
from jaxserve.runtime.compile import program_cache
from jaxserve.runtime.step import binding, drafts, forward, sampling
from jaxserve.runtime.step.adapters import Site, list_sites, store_adapter, with_adapters
from jaxserve.runtime.step.batch import pack
from jaxserve.runtime.step.caches import CacheKind, cache_kinds, describe_caches, export_items, import_items
from jaxserve.runtime.step.samplers import SAMPLE, SAMPLERS, Sampler, choose_samplers, least_tier
from jaxserve.runtime.step.slots import Slots, describe_slots
from jaxserve.utils.logs import progress
from pallas_kernels.cpu import FUSED_SUMS, WIDE_VECTORS

SCORE_TILE = 64  # positions scored at once, so that prompt logprobs never hold [prompt, vocab]
CPU_BLOCK = 3  # the most layers in one of a CPU's programs
FEW_ADAPTED_ROWS = 8  # few adapters change the head, so its sampler has only this bucket and the largest


@dataclass(frozen=True, eq=False)
class Program:
    """One function of the step, with all that it takes to compile it for each of its buckets."""

    name: str  # tells it from the others in the compile cache
    buckets: Sequence[int]  # empty if this engine never runs it
    function: Callable[[int], Callable[..., Any]]  # returns the function for a bucket
    arguments: Callable[[int], tuple[Any, ...]]  # returns the shapes of its arguments for a bucket
    donated: tuple[int, ...] = ()  # positions among the arguments, where the weights count too
    weights: Callable[[], Any] | None = None  # returns the modules that it takes before the other arguments
    outputs: Callable[[int], Any] | None = None  # returns the outputs' shardings; by default they are replicated
    compiled: dict[int, Compiled] = field(default_factory=dict)  # by bucket; `Programs.compile` fills it


class Block(NamedTuple):
    """A run of layers that one call computes."""

    layers: tuple[int, ...]
    caches: list[int]  # the model's caches that the layers use, each once
    tables: list[int]  # the page tables that they use, each once
    variant: int  # the index of its program in `Programs.layers`, which blocks that are alike share
    indices: tuple[CacheIndex, ...]  # for each layer, its positions in `caches` and `tables`
    taps: tuple[int, ...] = ()  # after how many of its layers its program returns the residual stream


class BankGroup(NamedTuple):
    """The banks of adapters in the stem, or in one block."""

    sites: list[Site]
    store: Program  # writes an adapter into a slot of each


def may_branch(model_context: ModelContext) -> bool:
    """Whether sampling and binding may have loops and conditions. On a GPU, each makes the host wait for the chip."""
    return bool(model_context.device.platform != "gpu")


def in_every_bucket(programs: Iterable[Program]) -> list[tuple[Program, int]]:
    return [(program, bucket) for program in programs for bucket in program.buckets]


class Programs:
    """The step's programs for one model and one set of shapes. It needs no weights, and no real devices."""

    def __init__(
        self,
        model_context: ModelContext,
        shapes: Shapes,
        vocab_size: int,
        *,
        processed_logprobs: bool,
        runs: Iterable[tuple[int, ...]] | None = None,
    ) -> None:
        self.model_context = model_context
        self.shapes = shapes
        self.vocab_size = vocab_size
        self._processed = processed_logprobs
        self._replicated = placement(model_context.mesh)
        self._branches = branches = may_branch(model_context)
        self._is_target = is_target = model_context.borrowed_table is None
        self._choices = choose_samplers(shapes.row_buckets, branches=branches, invariant=model_context.invariant)
        self.blocks = _make_blocks(model_context, runs or _default_runs(model_context))

        tokens = shapes.max_num_batched_tokens
        self.slots: Slots = self._describe(describe_slots(shapes, vocab_size))
        self.masks = self._int32(shapes.max_sampled_tokens, -(-vocab_size // 32))
        self.caches = describe_caches(model_context, shapes)
        self.kinds = cache_kinds(model_context, shapes)
        self.upload_forms = binding.upload_forms(shapes)
        self._activations = activations = forward.Activations(
            hidden=self._describe(jax.ShapeDtypeStruct((tokens, model_context.spec.hidden_size), model_context.dtype)),
            batch=forward.DeviceBatch._make(self._int32(tokens) for _ in forward.DeviceBatch._fields),
        )
        forms = {form.segments: form for form in self.upload_forms}
        states = self.caches[self.kinds.states.caches]
        layer_runs = [block.layers for block in self.blocks]

        self.bind = Program(
            "bind",
            buckets=list(forms) if is_target else [],
            function=lambda size: partial(binding.bind, requests=forms[size].requests, branches=branches),
            arguments=lambda size: (self.slots, self._describe(binding.empty_upload(forms[size]))),
            donated=(0,),
        )
        self.begin = Program(
            "begin",
            buckets=shapes.token_buckets,
            function=lambda tokens: partial(forward.begin, tokens=tokens, shapes=shapes, runs=layer_runs),
            weights=self._stem,
            arguments=lambda _: (self.slots, self._describe(pack(Plan(), shapes))),
            donated=(1,),
        )
        firsts = {block.variant: block for block in reversed(self.blocks)}
        self.layers = [self._layers_program(firsts[variant]) for variant in sorted(firsts)]
        self.samplers = {sampler: self._sampler_program(sampler) for sampler in SAMPLERS.values()}
        self.score = Program(
            "score",
            buckets=[SCORE_TILE] if is_target else [],
            function=lambda _: partial(forward.score, branches=branches),
            weights=self._stem,
            arguments=lambda tile: (self.slots, *activations, self._int32(tile), self._int32()),
        )
        self.pool = Program(
            "pool",
            buckets=self.score.buckets,
            function=lambda _: forward.pool,
            weights=self._stem,
            arguments=lambda tile: (activations.hidden, self._int32(tile, 3)),
        )
        self.commit_states = Program(
            "commit states",
            buckets=[tokens] if is_target and shapes.drafts and shapes.recurrent else [],
            function=lambda _: partial(forward.commit_states, model_context=model_context),
            arguments=lambda _: (states, self.slots.cursor, activations.batch),
            donated=(0,),
            outputs=lambda _: shardings(states),
        )
        self.propose_ngrams = Program(
            "propose n-grams",
            buckets=shapes.row_buckets if is_target and shapes.drafts and not shapes.draft_cost else [],
            function=lambda rows: partial(drafts.propose_ngrams, rows=rows, count=shapes.drafts),
            arguments=lambda _: (self.slots, activations.batch),
            donated=(0,),
        )
        self.propose_token = Program(
            "propose a token",
            buckets=[] if is_target else shapes.row_buckets,
            function=lambda rows: partial(drafts.propose_token, rows=rows, branches=branches),
            weights=self._stem,
            arguments=lambda _: (self.slots, *activations),
            donated=(1,),
        )
        self.exports = [self._export_program(name, kind) for name, kind in self.kinds._asdict().items()]
        self.imports = [self._import_program(name, kind) for name, kind in self.kinds._asdict().items()]

        self.adapter_slots = self._int32(tokens + model_context.cp_size)  # for each token, and any that even out ranks
        self.adapted: dict[Program, Program] = {}  # each program that has a twin which takes adapters, and that twin
        self.bank_groups: list[BankGroup] = []  # the stem's, and then each block's
        if model_context.lora:
            self._add_adapted_programs()

    def _add_adapted_programs(self) -> None:
        sites = list_sites(self.model_context)
        stem = self._bank_group("stem", [site for site in sites if site.name.layer is None])
        self.bank_groups.append(stem)
        for program in self.begin, self.samplers[SAMPLE], self.score, self.pool:
            self._adapt(program, stem.sites, ())
        stores: dict[int, Program] = {}
        for block in self.blocks:
            own = [site for layer in dict.fromkeys(block.layers) for site in sites if site.name.layer == layer]
            if block.variant not in stores:
                stores[block.variant] = self._bank_group(str(block.variant), own).store
                self._adapt(self.layers[block.variant], own, block.layers)
            self.bank_groups.append(BankGroup(own, stores[block.variant]))

    def _bank_group(self, name: str, sites: list[Site]) -> BankGroup:
        banks = [site.layout.bank for site in sites]
        store = Program(
            f"store an adapter in {name}",
            buckets=[1] if sites else [],
            function=lambda _: partial(store_adapter, sites=sites),
            arguments=lambda _: (banks, self._int32(), [site.layout.factors for site in sites]),
            donated=(0,),
            outputs=lambda _: shardings(banks),
        )
        return BankGroup(sites, store)

    def _adapt(self, program: Program, sites: list[Site], layers: Sequence[int]) -> None:
        """Adds the program's twin. In a batch-invariant model that takes its place, and is all that ever runs."""
        if not sites or not (modules := program.weights):
            return
        twin = replace(
            program,
            name=f"{program.name} with adapters",
            function=lambda bucket: with_adapters(program.function(bucket), sites, layers),
            weights=lambda: (modules(), [site.layout.bank for site in sites], self.adapter_slots),
        )
        if not self.model_context.invariant:
            rows = self.shapes.row_buckets
            few = sorted({bucket_for(min(FEW_ADAPTED_ROWS, rows[-1]), rows), rows[-1]})
            twin = replace(twin, compiled={}, buckets=few if program is self.samplers[SAMPLE] else program.buckets)
        self.adapted[program] = twin

    def taking(self, program: Program, banks: Sequence[Any]) -> Program:
        """Returns the program, or its twin if there are banks of adapters to give it after its weights."""
        return self.adapted[program] if banks else program

    def _layers_program(self, block: Block) -> Program:
        caches = [self.caches[cache] for cache in block.caches]
        tables = [self.slots.page_tables[table] for table in block.tables]

        def embeddings(tokens: int) -> Any:
            size = self.model_context.spec.layer_embedding_size
            shape = jax.ShapeDtypeStruct((tokens, len(block.layers), size), self.model_context.dtype)
            return self._describe(shape) if size else None

        return Program(
            f"layers {block.variant}",
            buckets=self.shapes.token_buckets,
            function=lambda tokens: partial(forward.run_layers, indices=block.indices, tokens=tokens, taps=block.taps),
            weights=lambda: [self._model.layers[layer] for layer in block.layers],
            arguments=lambda tokens: (caches, *self._activations, tables, embeddings(tokens)),
            donated=(1, 2),
            outputs=lambda _: (shardings(caches), self._replicated, self._replicated),
        )

    def _sampler_program(self, sampler: Sampler) -> Program:
        choose = partial(sampling.choose, sampler=sampler, branches=self._branches, processed=self._processed)
        buckets = {bucket for chosen, bucket in self._choices.values() if chosen is sampler}
        return Program(
            sampler.name,
            buckets=sorted(buckets) if self._is_target else [],
            function=lambda size: partial(forward.sample, size=size, most_drafts=self.shapes.drafts, choose=choose),
            weights=self._stem,
            arguments=lambda _: (self.slots, *self._activations, self.masks),
            donated=(1,),
        )

    def _export_program(self, name: str, kind: CacheKind) -> Program:
        return Program(
            f"export {name}",
            buckets=kind.copy_sizes,
            function=lambda _: export_items,
            arguments=lambda count: (self.caches[kind.caches], self._int32(count)),
            outputs=lambda count: shardings([kind.item] * count),
        )

    def _import_program(self, name: str, kind: CacheKind) -> Program:
        return Program(
            f"import {name}",
            buckets=kind.copy_sizes,
            function=lambda _: import_items,
            arguments=lambda count: (self.caches[kind.caches], self._int32(count), [kind.item] * count),
            donated=(0,),
            outputs=lambda _: (shardings(self.caches[kind.caches]), self._replicated),
        )

    @property
    def all(self) -> list[Program]:
        """Every program, with those that take longest to compile first."""
        small = [self.begin, self.bind, self.score, self.pool, self.commit_states]
        small += [self.propose_ngrams, self.propose_token]
        plain = [*self.layers, *self.samplers.values(), *small, *self.exports, *self.imports]
        if self.model_context.invariant:
            plain = [program for program in plain if program not in self.adapted]
        return [*self.adapted.values(), *plain, *dict.fromkeys(group.store for group in self.bank_groups)]

    def with_blocks(self, runs: Iterable[tuple[int, ...]]) -> "Programs":
        """Returns the programs for other runs of layers."""
        return Programs(self.model_context, self.shapes, self.vocab_size, processed_logprobs=self._processed, runs=runs)

    def layer_by_layer(self) -> "Programs":
        """Returns the programs for blocks of one layer, which compile far sooner than a whole model."""
        return self.with_blocks(batched(range(self.model_context.spec.layers), 1))

    def sampler_tier(self, values: Sampling) -> int:
        return least_tier(values, self.vocab_size, processed_logprobs=self._processed)

    def cheapest_sampler(self, row_bucket: int, tier: int, banks: Sequence[Any] = ()) -> Compiled:
        if banks:
            twin = self.adapted[self.samplers[SAMPLE]]
            return twin.compiled[bucket_for(row_bucket, list(twin.buckets))]
        sampler, bucket = self._choices[row_bucket, tier]
        return self.samplers[sampler].compiled[bucket]

    def compile(self) -> None:
        """Fills every program's `compiled`, from the compile cache if it can."""
        wanted = in_every_bucket(self.all)

        def build() -> dict[tuple[str, int], Compiled]:
            return {(program.name, bucket): one for (program, bucket), one in self.compile_afresh(wanted).items()}

        if self.model_context.kernels.attention.endswith("-interpret"):  # its programs call back into this very process
            compiled = build()
        else:
            settings = self.model_context, self.shapes, self.vocab_size, self._processed, self.blocks, self._branches
            compiled = program_cache.kept(settings, self.model_context.mesh, build)
        for program, bucket in wanted:
            program.compiled[bucket] = compiled[program.name, bucket]

    def compile_afresh(
        self, wanted: Sequence[tuple[Program, int]], options: CompilerOptions | None = None
    ) -> dict[tuple[Program, int], Compiled]:
        one_at_a_time = threading.Lock()

        def build(pair: tuple[Program, int]) -> Compiled:
            with one_at_a_time:  # lowering is Python, so only the compiles gain from threads
                lowered = self.lower(*pair)
            return lowered.compile(options or self.compiler_options(*pair))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as workers:
            return dict(zip(wanted, progress(workers.map(build, wanted), "Compiling", len(wanted)), strict=True))

    def compiler_options(self, program: Program, bucket: int) -> dict[str, Any]:
        """Has a CPU fuse sums in the programs that can have attention, or a matmul of one token.

        A batch-invariant model goes without, since LLVM may give a fused sum another order in each program.
        """
        may_fuse = self.model_context.kernels.on_cpu and not self.model_context.invariant
        is_quantized = program in self.layers and self.model_context.quantization != "none"
        if may_fuse and (is_quantized or program in self.adapted.values()):
            return {**FUSED_SUMS, **WIDE_VECTORS}
        return dict(FUSED_SUMS) if may_fuse and (program in self.layers or bucket == 1) else {}

    def lower(self, program: Program, bucket: int, platform: str | None = None) -> Lowered:
        with self.model_context.numerics(), jax.sharding.use_abstract_mesh(self.model_context.mesh.abstract_mesh):
            function = program.function(bucket)
            arguments = program.arguments(bucket)
            if program.weights:
                weights, structure = jax.tree.flatten(program.weights())
                function = _taking_flat_weights(function, structure)
                arguments = weights, *arguments
            outputs = program.outputs(bucket) if program.outputs else self._replicated
            # The `partial` is a new function each time, so that JAX has no program for it in memory. See `kept`.
            jitted = jax.jit(partial(function), donate_argnums=program.donated, out_shardings=outputs)
            return jitted.trace(*arguments).lower(lowering_platforms=(platform,) if platform else None)

    @cached_property
    def _model(self) -> Decoder:
        """The model's shapes, which a warm start never needs."""
        return Decoder(self.model_context)

    def _stem(self) -> Any:
        return self._model.stem

    def _describe(self, tree: Any) -> Any:
        """Returns shapes like those of `tree`, with a copy on every device."""
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._replicated), tree)

    def _int32(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=self._replicated)


def _taking_flat_weights(function: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    """Has `function` take its modules as a list of arrays, since flattening modules at every call is slow."""

    def program(weights: list[jax.Array], *arguments: Any) -> Any:
        return function(jax.tree.unflatten(structure, weights), *arguments)

    program.__name__ = getattr(function, "func", function).__name__  # for profiles
    return program


def _default_runs(model_context: ModelContext) -> Iterable[tuple[int, ...]]:
    """Gives an accelerator all the layers in one program, and a CPU few: it compiles slowly and dispatches cheaply."""
    spec = model_context.spec
    most = spec.layers
    if model_context.kernels.on_cpu:
        most = CPU_BLOCK if len(set(spec.kinds)) == 1 else 1
    return batched(range(spec.layers), max(size for size in range(1, most + 1) if spec.layers % size == 0))


def _make_blocks(model_context: ModelContext, runs: Iterable[tuple[int, ...]]) -> list[Block]:
    kinds = model_context.spec.kinds
    model_indices = model_context.layout.indices
    variants: dict[object, int] = {}
    blocks = []
    for layers in runs:
        used = [model_indices[layer] for layer in layers]
        caches = sorted({index.cache for index in used})
        tables = sorted({index.table for index in used})
        indices = tuple(CacheIndex(caches.index(cache), tables.index(table), section) for cache, table, section in used)
        variant = variants.setdefault((indices, *(kinds[layer] for layer in layers)), len(variants))
        blocks.append(Block(layers, caches, tables, variant, indices))
    return [block._replace(taps=_taps(model_context, blocks, block.variant)) for block in blocks]


def _taps(model_context: ModelContext, blocks: Sequence[Block], variant: int) -> tuple[int, ...]:
    """Returns the taps of all the blocks that share a program, since spare copies cost less than more programs."""
    last = model_context.spec.layers - 1
    alike = [block.layers for block in blocks if block.variant == variant]
    return tuple(sorted({tap - run[0] for run in alike for tap in model_context.taps if min(tap, last) in run}))
