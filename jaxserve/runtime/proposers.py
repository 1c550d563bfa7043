"""Proposes the next step's drafts, once this one has sampled. They stand in each slot's tokens, after its newest."""

from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.programs import Program
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.step.batch import PackedBatch, pack_draft_pass
from jaxserve.runtime.step.forward import Activations
from jaxserve.runtime.step.slots import Slots

type WaitForDrafts = Callable[[], list[list[int]]]  # returns each row's drafts


class Proposer(Protocol):
    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        """Sees a batch before the target model does."""

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        """Writes each row's drafts into its slot. `target` is what the target model made of this plan."""

    def warm_up(self, slots: Slots, target: Activations) -> Slots: ...


class NgramProposer:
    """Drafts from each request's own tokens."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        return slots

    def propose(self, slots: Slots, plan: Plan, target: Activations) -> tuple[Slots, WaitForDrafts]:
        slots, drafts = self._program.compiled[plan.work.row_bucket](slots, target.batch)
        drafts.copy_to_host_async()
        return slots, lambda: [own[: row.lookahead] for row, own in zip(plan.rows, drafts.tolist(), strict=False)]

    def warm_up(self, slots: Slots, target: Activations) -> Slots:
        for propose in self._program.compiled.values():
            slots, _ = propose(slots, target.batch)
        return slots


class DraftModelProposer:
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
        passes = []
        for offset in range(plan.work.lookahead):
            rows = [number for number, row in enumerate(plan.rows) if row.lookahead > offset]
            slots, tokens = self._run_pass(slots, [plan.rows[number].slot for number in rows], offset, len(rows))
            passes.append((rows, jax.copy_to_host_async(tokens)))

        def wait() -> list[list[int]]:
            drafts: list[list[int]] = [[] for _ in plan.rows]
            for rows, tokens in passes:
                for number, token in zip(rows, tokens.tolist(), strict=False):
                    drafts[number].append(token)
            return drafts

        return slots, wait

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
