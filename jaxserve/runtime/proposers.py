"""Makes the next step's drafts, once this one has sampled. They stand in each slot's tokens, after its newest."""

from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.programs import Key
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.step.batch import Batch, pack_pass
from jaxserve.runtime.step.slots import Slots

type Drafted = Callable[[], list[list[int]]]  # waits for each row's drafts


class Drafter(Protocol):
    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        """See a batch, before the target does."""

    def draft(self, slots: Slots, plan: Plan) -> tuple[Slots, Drafted]: ...

    def warm_up(self, slots: Slots) -> Slots: ...


class Ngrams:
    def __init__(self, target: DeviceModel) -> None:
        self._target = target

    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        return slots

    def draft(self, slots: Slots, plan: Plan) -> tuple[Slots, Drafted]:
        slots, drafts = self._target.compiled[Key("look_up", plan.work.row_bucket)](slots, self._target.step)
        drafts.copy_to_host_async()
        return slots, lambda: [own[: row.lookahead] for row, own in zip(plan.rows, drafts.tolist(), strict=False)]

    def warm_up(self, slots: Slots) -> Slots:
        for rows in self._target.programs.shapes.row_buckets:
            slots, _ = self._target.compiled[Key("look_up", rows)](slots, self._target.step)
        return slots


class DraftModel:
    """Its pools have the target's page ids, so the prefix cache and the swap space serve it too.

    It gets no KV for the steps that it sits out. That can only make its drafts worse.
    """

    def __init__(self, device_model: DeviceModel) -> None:
        self._device_model, self._shapes = device_model, device_model.programs.shapes

    def follow(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        batch = Batch.of(packed := packed.copy())
        batch.advance[:], batch.drafts[:] = 0, batch.size  # so no cursor moves, and no token is padding
        return self._device_model.forward(slots, packed, tokens)

    def draft(self, slots: Slots, plan: Plan) -> tuple[Slots, Drafted]:
        passes = []
        for offset in range(plan.work.lookahead):
            rows = [number for number, row in enumerate(plan.rows) if row.lookahead > offset]
            slots, tokens = self._guess(slots, [plan.rows[number].slot for number in rows], offset, len(rows))
            passes.append((rows, jax.copy_to_host_async(tokens)))

        def wait() -> list[list[int]]:
            drafts: list[list[int]] = [[] for _ in plan.rows]
            for rows, tokens in passes:
                for number, token in zip(rows, tokens.tolist(), strict=False):
                    drafts[number].append(token)
            return drafts

        return slots, wait

    def warm_up(self, slots: Slots) -> Slots:
        for rows in self._shapes.row_buckets:
            slots, _ = self._guess(slots, [], 0, rows)
        return slots

    def _guess(self, slots: Slots, chosen: list[int], offset: int, rows: int) -> tuple[Slots, jax.Array]:
        device_model, shapes = self._device_model, self._shapes
        slots = device_model.forward(slots, pack_pass(chosen, offset, shapes), bucket_for(rows, shapes.token_buckets))
        guess = device_model.compiled[Key("guess", bucket_for(rows, shapes.row_buckets))]
        slots, tokens = guess(device_model.stem, slots, device_model.hidden, device_model.step)
        return slots, tokens
