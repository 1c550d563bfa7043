"""The cases on one device, with the XLA version's answers to hold every timed call to."""

import logging
from dataclasses import replace

import jax

from jaxserve.models.context import Blueprint
from jaxserve.tools.tune.cases import cases, least_work, make_batch
from jaxserve.tools.tune.timing import Attend, Limits, seconds_a_call
from jaxserve.utils.errors import brief
from pallas_kernels.paged_attention import Sizes

logger = logging.getLogger(__name__)


class Bench:
    def __init__(self, blueprint: Blueprint, page_size: int, slots: int) -> None:
        self._blueprint, self.cases = blueprint, cases(blueprint.on_cpu)
        self._batches, self._expected = [], []
        define = jax.jit(replace(blueprint, attention="xla", tiles=()).attend)
        for spans in self.cases.values():
            batch = make_batch(spans, blueprint, page_size, slots)
            self._batches.append(batch)
            self._expected.append(define(*batch)[0])

    def time(self, sizes: Sizes) -> list[float]:
        attend = replace(self._blueprint, tiles=sizes).attend
        return [seconds_a_call(attend, *case) for case in zip(self._batches, self._expected, strict=True)]

    def time_peer(self) -> list[float | None]:
        """None for a case that JAX's TPU kernel refuses, as it does some head sizes and counts."""
        from jaxserve.tools.tune import tpu_peer

        write: Attend = jax.jit(replace(self._blueprint, attention="xla", tiles=()).attend)
        times: list[float | None] = []
        for name, batch, expected in zip(self.cases, self._batches, self._expected, strict=True):
            try:
                written = tpu_peer.convert(batch._replace(pool=write(*batch)[2]))
                times.append(seconds_a_call(tpu_peer.attend, written, expected))
            except Exception as error:
                logger.warning("JAX's kernel failed on %s: %s", name, brief(error))
                times.append(None)
        return times

    def floors(self, limits: Limits) -> list[tuple[float, str]]:
        """For each case, the least seconds that the limits allow, and which of them binds."""
        works = (least_work(spans, self._blueprint) for spans in self.cases.values())
        return [max((moved / limits.bytes, "memory"), (done / limits.operations, "compute")) for moved, done in works]
