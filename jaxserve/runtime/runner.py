"""The `Executor` for real devices: it dispatches a plan's programs, and reads back a `Result` for each row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, batched, repeat
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from jaxserve.core.messages import AdapterChange, Weights
from jaxserve.core.plan import Bind, Plan, Result, Row, SwapBuffer
from jaxserve.models.loader.load import list_targets
from jaxserve.models.loader.update import accept_update
from jaxserve.runtime import kv_codec
from jaxserve.runtime.adapter_store import BASE, AdapterStore, Selection
from jaxserve.runtime.compile import program_cache
from jaxserve.runtime.compile.programs import SCORE_TILE, Program, in_every_bucket
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.devices import together
from jaxserve.runtime.proposers import make_proposer
from jaxserve.runtime.results import read_results
from jaxserve.runtime.step.batch import pack
from jaxserve.runtime.step.binding import empty_upload, pack_binds
from jaxserve.runtime.step.caches import zeros
from jaxserve.runtime.step.forward import Activations, Pooled
from jaxserve.runtime.step.samplers import SAMPLE
from jaxserve.runtime.step.sampling import Choice
from pallas_kernels.huge_pages import put


class Runner:
    """Owns the device's state. Every program takes it donated and gives it back, so device work has one order."""

    def __init__(self, target: DeviceModel, draft: DeviceModel | None = None) -> None:
        self.target = target
        self._models = [target, draft] if draft else [target]
        self._programs = programs = target.programs
        self._proposer = make_proposer(target, draft)
        self.slots = zeros(programs.slots)()
        self._no_masks = put(np.full(programs.masks.shape, -1, np.int32), programs.masks.sharding)  # every bit is set
        self._tiers = [0] * programs.shapes.slots  # for each slot, the first sampler that serves its request
        self.adapters = AdapterStore(programs)
        self._selection = BASE  # the adapters of the plan that was last forwarded
        self._identity = kv_codec.identify(self._models)
        self.wake_up()
        self._warm_up()
        self._compilations_at_warmup = program_cache.compilations()

    @property
    def compilations_after_warmup(self) -> int:
        return program_cache.compilations() - self._compilations_at_warmup

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        model_context = self._programs.model_context
        with together(model_context.mesh):
            targets, source = accept_update(new, list_targets(self.target.model, model_context), model_context)

        def load() -> None:
            self.target.update(targets, source)
            self._identity = kv_codec.identify(self._models)

        return load

    def change_adapters(self, change: AdapterChange) -> None:
        self.adapters.change(change)

    def identity(self) -> dict[str, str]:
        return self._identity

    def read(self, buffer: SwapBuffer) -> bytes:
        return kv_codec.read_chunk(self._models, buffer)

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        return kv_codec.write_chunk(self._models, buffer, data)

    def sleep(self) -> None:
        for model in self._models:
            model.sleep()

    def wake_up(self) -> None:
        for model in self._models:
            model.wake_up()

    def copy(self, plan: Plan) -> None:
        for model in self._models:
            model.copy(plan)

    def forward(self, plan: Plan, tokens: int = 0) -> Activations:
        """Dispatches the plan's copies, binds and layers. `tokens` names another bucket than the plan's own."""
        self.copy(plan)
        if plan.binds:
            self._bind(plan.binds)
        packed = pack(plan, self._programs.shapes)
        tokens = tokens or plan.work.token_bucket
        if plan.work.drafting:
            self.slots = self._proposer.follow(self.slots, packed, tokens)
        self._selection = self.adapters.select(plan.rows)
        self.slots, activations = self.target.forward(self.slots, packed, tokens, self._selection)
        return activations

    def sample(
        self, plan: Plan, activations: Activations, masks: np.ndarray | None = None, sampler: Compiled | None = None
    ) -> Callable[[], list[Result]]:
        """Dispatches the rest of the step. Unless a `sampler` is given, the cheapest that serves every row runs."""
        if sampler is None:
            tier = max((self._tiers[row.slot] for row in plan.rows if row.samples), default=0)
            sampler = self._programs.cheapest_sampler(plan.work.row_bucket, tier, self._selection.head)
        allowed = self._no_masks if masks is None else masks
        self.slots, sampled = sampler([*self.target.stem, *self._selection.head], self.slots, *activations, allowed)
        scores, pooled = self._score_prompts(plan.rows, activations)
        self.target.start_host_copies((sampled, scores, pooled))
        if plan.work.drafts:
            self.target.commit_states(self.slots, activations.batch)
        self._proposer.take_states(self.slots, activations)
        wait_for_drafts: Callable[[], Iterable[list[int]]] = partial(repeat, [])
        if plan.work.lookahead:
            self.slots, wait_for_drafts = self._proposer.propose(self.slots, plan, activations)
        return partial(read_results, plan.rows, sampled, scores, pooled, wait_for_drafts)

    def _bind(self, binds: Sequence[Bind]) -> None:
        programs = self._programs
        for bind in binds:
            self._tiers[bind.slot] = programs.sampler_tier(bind.spec.sampling)
        self.adapters.bind(binds)
        for form, upload in pack_binds(binds, programs.upload_forms, programs.vocab_size):
            self.slots = programs.bind.compiled[form.segments](self.slots, upload)

    def _score_prompts(self, rows: Sequence[Row], activations: Activations) -> tuple[list[Choice], list[Pooled]]:
        """Dispatches the prompt logprobs and the states that the rows ask for, a tile at a time."""
        if not any(row.scored for row in rows):
            return [], []
        starts = accumulate((row.size for row in rows), initial=0)
        scored = [(start + index, row) for start, row in zip(starts, rows, strict=False) for index in row.scored]
        scores = []
        for tile in batched(((token, row) for token, row in scored if not row.spec.pooling), SCORE_TILE):
            alternatives = max(row.spec.sampling.prompt_logprobs or 0 for _, row in tile)
            scores.append(self._score(activations, [token for token, _ in tile], alternatives))
        pooled = [(token, *pooling.logits, 0, 0)[:3] for token, row in scored if (pooling := row.spec.pooling)]
        return scores, [self._pool(activations, tile) for tile in batched(pooled, SCORE_TILE)]

    def _pool(self, activations: Activations, entries: Sequence[tuple[int, ...]]) -> Pooled:
        """Each entry is a token's index in the batch, and the ids of two logits."""
        tile = np.resize(np.array(entries, np.int32), (SCORE_TILE, 3))
        pooled: Pooled = self._run_on_tile(self._programs.pool, activations.hidden, tile)
        return pooled

    def _score(self, activations: Activations, tokens: list[int], alternatives: int) -> Choice:
        tile = np.resize(np.array(tokens, np.int32), SCORE_TILE)
        scores: Choice = self._run_on_tile(self._programs.score, self.slots, *activations, tile, np.int32(alternatives))
        return scores

    def _run_on_tile(self, program: Program, *arguments: Any) -> Any:
        banks = self._selection.head
        return self._programs.taking(program, banks).compiled[SCORE_TILE]([*self.target.stem, *banks], *arguments)

    def _warm_up(self) -> None:
        """Runs an empty plan through every program, so that the first request pays for no loading or allocation."""
        programs = self._programs
        for form in programs.upload_forms:
            self.slots = programs.bind.compiled[form.segments](self.slots, empty_upload(form))
        for model in self._models:
            for store in model.swap_stores:
                store.warm_up(model.caches)
        for tokens in programs.begin.buckets:
            self.slots = self._proposer.follow(self.slots, pack(Plan(), programs.shapes), tokens)
        activations = self._warm_up_target(self.adapters.select(()))
        self.target.commit_states(self.slots, activations.batch)
        self.slots = self._proposer.warm_up(self.slots, activations)
        if programs.adapted:
            self._warm_up_target(self.adapters.select((), always=True))

    def _warm_up_target(self, selection: Selection) -> Activations:
        """Runs the programs of a step that has this selection of adapters, in every bucket."""
        programs = self._programs
        plan = Plan()
        self._selection = selection
        for tokens in programs.begin.buckets:
            self.slots, activations = self.target.forward(self.slots, pack(plan, programs.shapes), tokens, selection)
        samplers = [programs.adapted[programs.samplers[SAMPLE]]] if selection.head else programs.samplers.values()
        for sampler, rows in in_every_bucket(samplers):
            self.sample(plan, activations, sampler=sampler.compiled[rows])()
        jax.block_until_ready((self._score(activations, [0], 1), self._pool(activations, [(0, 0, 0)])))
        return activations
