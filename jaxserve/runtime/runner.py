"""The `Executor` for real devices."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, batched, repeat
from typing import Any

import jax
import numpy as np

from jaxserve.core.messages import Weights
from jaxserve.core.plan import Bind, Plan, Result, SwapBuffer
from jaxserve.models.loader.load import list_targets, load_weights
from jaxserve.models.loader.update import accept_update
from jaxserve.runtime import kv_codec
from jaxserve.runtime.compile import jax_cache
from jaxserve.runtime.compile.programs import SCORE_TILE, Key
from jaxserve.runtime.device_model import DeviceModel, zeros
from jaxserve.runtime.devices.hosts import together
from jaxserve.runtime.proposers import Drafter, DraftModel, Ngrams
from jaxserve.runtime.results import read_results
from jaxserve.runtime.step.batch import pack
from jaxserve.runtime.step.binding import empty_upload, pack_binds
from jaxserve.runtime.step.sampling import Choice


class Runner:
    """Owns the device's state. Every program takes it donated and gives it back, so device work has one order."""

    def __init__(self, target: DeviceModel, draft: DeviceModel | None = None) -> None:
        self.target, self._device_models = target, [target, draft] if draft else [target]
        self._drafter: Drafter = DraftModel(draft) if draft else Ngrams(target)
        programs, self._compiled = target.programs, target.compiled
        self._shapes = programs.shapes
        self.slots, self._no_masks = zeros((programs.slots, programs.masks))()
        self._ranks = [0] * self._shapes.slots  # of the first sampler that serves each slot's request
        self._identity = kv_codec.identify(self._device_models)
        self.wake_up()
        self._warm_up()
        self._compilations_at_warmup = jax_cache.compilations()

    @property
    def compilations_after_warmup(self) -> int:
        return jax_cache.compilations() - self._compilations_at_warmup

    def stand_in(self, key: Key, other: Key) -> None:
        """From now on run `other` where `key` is due. Any bucket's program can take a smaller one's step."""
        self._compiled[key] = self._compiled[other]

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        model_context = self.target.programs.model_context
        with together(model_context.mesh):
            targets, source = accept_update(new, list_targets(self.target.model, model_context), model_context)

        def load() -> None:
            self.target.drop_weight_lists()
            self.target.digests |= load_weights(targets, source)
            self.target.list_weights()
            self._identity = kv_codec.identify(self._device_models)

        return load

    def identity(self) -> dict[str, str]:
        return self._identity

    def read(self, place: SwapBuffer) -> bytes:
        return kv_codec.read_piece(self._device_models, place)

    def write(self, place: SwapBuffer, data: bytes) -> bool:
        return kv_codec.write_piece(self._device_models, place, data)

    def sleep(self) -> None:
        for device_model in self._device_models:
            device_model.sleep()

    def wake_up(self) -> None:
        for device_model in self._device_models:
            device_model.wake_up()

    def copy(self, plan: Plan) -> None:
        for device_model in self._device_models:
            device_model.copy(plan)

    def forward(self, plan: Plan, tokens: int = 0) -> None:
        self.copy(plan)
        if plan.binds:
            self._bind(plan.binds)
        packed, tokens = pack(plan, self._shapes), tokens or plan.work.token_bucket
        if plan.work.drafting:
            self.slots = self._drafter.follow(self.slots, packed, tokens)
        self.slots = self.target.forward(self.slots, packed, tokens)

    def sample(self, plan: Plan, masks: np.ndarray | None = None, key: Key | None = None) -> Callable[[], list[Result]]:
        target = self.target
        program = self._compiled[key or self._cheapest_sampler(plan)]
        allowed = self._no_masks if masks is None else masks
        self.slots, sampled = program(target.stem, self.slots, target.hidden, target.step, allowed)
        starts = accumulate((row.size for row in plan.rows), initial=0)
        scored = [(start + index, row) for start, row in zip(starts, plan.rows, strict=False) for index in row.scored]
        scores = [
            self._score([token for token, _ in tile], max(row.spec.sampling.prompt_logprobs or 0 for _, row in tile))
            for tile in batched(scored, SCORE_TILE)
        ]
        jax.copy_to_host_async((sampled, scores))
        if plan.work.drafts:
            target.settle(self.slots)
        drafted: Callable[[], Iterable[list[int]]] = partial(repeat, [])
        if plan.work.lookahead:
            self.slots, drafted = self._drafter.draft(self.slots, plan)
        return partial(read_results, plan.rows, sampled, scores, drafted)

    def _bind(self, binds: Sequence[Bind]) -> None:
        programs = self.target.programs
        for bind in binds:
            self._ranks[bind.slot] = programs.sampler_rank(bind.spec.sampling)
        for form, upload in pack_binds(binds, programs.upload_forms, programs.vocab_size):
            self.slots = self._compiled[Key("bind", form.lines)](self.slots, upload)

    def _cheapest_sampler(self, plan: Plan) -> Key:
        rank = max((self._ranks[row.slot] for row in plan.rows if row.samples), default=0)
        return self.target.programs.samplers[plan.work.row_bucket, rank]

    def _score(self, tokens: list[int], alternatives: int) -> Choice:
        tile, target = np.resize(np.array(tokens, np.int32), SCORE_TILE), self.target
        program = self._compiled[Key("score")]
        return program(target.stem, self.slots, target.hidden, target.step, tile, np.int32(alternatives))

    def _warm_up(self) -> None:
        """Run an empty plan through every program, so that the first request pays for no loading or allocation."""
        plan, programs = Plan(), self.target.programs
        for form in programs.upload_forms:
            self.slots = self._compiled[Key("bind", form.lines)](self.slots, empty_upload(form))
        for device_model in self._device_models:
            device_model.warm_up_copies()
        for tokens in self._shapes.token_buckets:
            self.slots = self._drafter.follow(self.slots, pack(plan, self._shapes), tokens)
            self.forward(plan, tokens)
        for key in programs.sampler_keys():
            self.sample(plan, key=key)()
        if self._shapes.drafts:
            self.target.settle(self.slots)
            self.slots = self._drafter.warm_up(self.slots)
        jax.block_until_ready(self._score([0], 1))
