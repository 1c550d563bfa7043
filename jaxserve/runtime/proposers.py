"""Proposes the next step's drafts, once this one has sampled. They stand in each slot's tokens, after its newest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.head_programs import HeadPrograms
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.host_copies import StartCopies
from jaxserve.runtime.step.batch import PackedBatch, pack_draft_pass
from jaxserve.runtime.step.forward import Activations, DeviceBatch
from jaxserve.runtime.step.slots import Slots

type WaitForDrafts = Callable[[], list[list[int]]]  # returns each row's drafts
# Given some rows' numbers, and how many drafts they have, it drafts one more for each.
type RunPass = Callable[[Slots, list[int], int], tuple[Slots, jax.Array]]


class Proposer(Protocol):
    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        """Sees a batch before the target model does, in the steps in which it drafts."""
        return slots

    def take_states(self, slots: Slots, target: Activations) -> None:
        """Sees what the target model made of every batch, once that has sampled."""
        return

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        """Writes each row's drafts into its slot. `target` is what the target model made of this plan."""

    def warm_up(self, slots: Slots, target: Activations) -> Slots: ...


class NgramProposer(Proposer):
    """Drafts from each request's own tokens."""

    def __init__(self, target: DeviceModel) -> None:
        self._target = target
        self._program = target.programs.propose_ngrams

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        slots, drafts = self._program.compiled[plan.work.row_bucket](slots, target.batch)
        self._target.start_host_copies(drafts)
        return slots, lambda: [own[: row.lookahead] for row, own in zip(plan.rows, drafts.tolist(), strict=False)]

    def warm_up(self, slots: Slots, target: Activations) -> Slots:
        for propose in self._program.compiled.values():
            slots, _ = propose(slots, target.batch)
        return slots


class DraftModelProposer(Proposer):
    """Drafts with a smaller model. Its pools have the target's page ids, so the prefix cache and swapping serve it too.

    It gets no KV for the steps that it sits out. That can only make its drafts worse.
    """

    def __init__(self, model: DeviceModel) -> None:
        self._model = model
        self._program = model.programs.propose_token

    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        packed = packed.copy()
        batch = PackedBatch.of(packed)
        batch.advance[:] = 0  # so that no cursor moves
        batch.drafts[:] = batch.size  # and yet no token is padding
        return self._model.forward(slots, packed, tokens)[0]

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        def run_pass(slots: Slots, rows: list[int], offset: int) -> tuple[Slots, jax.Array]:
            return self._run_pass(slots, [plan.rows[number].slot for number in rows], offset, len(rows))

        return _propose_in_passes(slots, plan, run_pass, self._model.start_host_copies)

    def warm_up(self, slots: Slots, target: Activations) -> Slots:
        for rows in self._program.buckets:
            slots, _ = self._run_pass(slots, [], 0, rows)
        return slots

    def _run_pass(self, slots: Slots, chosen: list[int], offset: int, rows: int) -> tuple[Slots, jax.Array]:
        """Drafts one token for each chosen slot, `offset` positions after its first draft."""
        shapes = self._model.programs.shapes
        packed = pack_draft_pass(chosen, offset, shapes)
        slots, activations = self._model.forward(slots, packed, bucket_for(rows, shapes.token_buckets))
        propose = self._program.compiled[bucket_for(rows, shapes.row_buckets)]
        slots, tokens = propose(self._model.stem, slots, *activations)
        return slots, tokens


class HeadProposer(Proposer):
    """Drafts with MTP or EAGLE-3, whose pool also has the target's page ids.

    It stores its KV in every step, drafts or none, which takes only two matmuls. So no page ever lacks it.
    """

    def __init__(self, model: DeviceModel, programs: HeadPrograms, target: DeviceModel) -> None:
        self._model = model
        self._programs = programs
        self._target = target
        self._states: jax.Array | None = None  # for each row of the last step, the state of its next draft

    def take_states(self, slots: Slots, target: Activations) -> None:
        self._follow(slots, target, *self._target.tapped)

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        return _propose_in_passes(slots, plan, partial(self._run_pass, target.batch), self._model.start_host_copies)

    def warm_up(self, slots: Slots, target: Activations) -> Slots:
        for tokens in self._programs.follow.buckets:
            features = [np.zeros(feature.shape, feature.dtype) for feature in self._programs.features(tokens)]
            self._follow(slots, target, tokens, features)
        for tokens in self._programs.propose.buckets:
            slots, _ = self._run_pass(target.batch, slots, [], 0, tokens)
        return slots

    def _follow(self, slots: Slots, target: Activations, tokens: int, features: Sequence[Any]) -> None:
        caches = self._model.caches
        follow = self._programs.follow.compiled[tokens]
        caches[0], self._states = follow(self._weights(), caches[0], slots, target.hidden, target.batch, features)

    def _run_pass(
        self, batch: DeviceBatch, slots: Slots, rows: list[int], offset: int, tokens: int = 0
    ) -> tuple[Slots, jax.Array]:
        shapes = self._programs.shapes
        caches = self._model.caches
        tokens = tokens or bucket_for(len(rows), shapes.token_buckets)
        chosen = np.array([*rows, *[shapes.rows] * (tokens - len(rows)), offset], np.int32)
        propose = self._programs.propose.compiled[tokens]
        caches[0], slots, self._states, drafts = propose(self._weights(), caches[0], slots, self._states, batch, chosen)
        return slots, drafts

    def _weights(self) -> list[jax.Array]:
        """They are listed at each call, since an update replaces the target's."""
        return [*self._model.weights, *self._target.stem]


def make_proposer(target: DeviceModel, draft: DeviceModel | None) -> Proposer:
    if draft is None:
        return NgramProposer(target)
    programs = draft.programs
    return HeadProposer(draft, programs, target) if isinstance(programs, HeadPrograms) else DraftModelProposer(draft)


def _propose_in_passes(
    slots: Slots, plan: Plan, run_pass: RunPass, start_copies: StartCopies
) -> tuple[Slots, WaitForDrafts]:
    passes = []
    for offset in range(plan.work.lookahead):
        rows = [number for number, row in enumerate(plan.rows) if row.lookahead > offset]
        slots, tokens = run_pass(slots, rows, offset)
        start_copies(tokens)
        passes.append((rows, tokens))

    def wait() -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in plan.rows]
        for rows, tokens in passes:
            for number, token in zip(rows, tokens.tolist(), strict=False):
                drafts[number].append(token)
        return drafts

    return slots, wait
