"""The cases on one device, with the XLA version's answers to hold every timed call to."""

import logging

import jax

from jaxserve.models.context import ModelContext
from jaxserve.tools.tune.cases import cases, least_work, make_batch
from jaxserve.tools.tune.timing import Attend, Limits, seconds_a_call
from jaxserve.utils.errors import brief
from pallas_kernels.paged_attention import Sizes

logger = logging.getLogger(__name__)


class Bench:
    def __init__(self, model_context: ModelContext, page_size: int, slots: int) -> None:
        self._model_context, self.cases = model_context, cases(model_context.kernels.on_cpu)
        self._batches, self._expected = [], []
        define = jax.jit(model_context.with_kernels(attention="xla", attention_tiles=()).attend)
        for spans in self.cases.values():
            batch = make_batch(spans, model_context, page_size, slots)
            self._batches.append(batch)
            self._expected.append(define(*batch)[0])

    def time(self, sizes: Sizes) -> list[float]:
        attend = self._model_context.with_kernels(attention_tiles=sizes).attend
        return [seconds_a_call(attend, *case) for case in zip(self._batches, self._expected, strict=True)]

    def time_peer(self) -> list[float | None]:
        """None for a case that JAX's TPU kernel refuses, as it does some head sizes and counts."""
        from jaxserve.tools.tune import tpu_peer

        write: Attend = jax.jit(self._model_context.with_kernels(attention="xla", attention_tiles=()).attend)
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
        works = (least_work(spans, self._model_context) for spans in self.cases.values())
        return [max((moved / limits.bytes, "memory"), (done / limits.operations, "compute")) for moved, done in works]
