"""Times the cases on one device, and holds every timed call to the XLA version's outputs."""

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
        self._model_context = model_context
        self._xla: Attend = jax.jit(model_context.with_kernels(attention="xla", attention_tiles=()).attend)
        self.cases = cases(model_context.kernels.on_cpu)
        self._batches = [make_batch(spans, model_context, page_size, slots) for spans in self.cases.values()]
        self._expected = [self._xla(*batch)[0] for batch in self._batches]

    def time(self, sizes: Sizes) -> list[float]:
        attend = self._model_context.with_kernels(attention_tiles=sizes).attend
        return [seconds_a_call(attend, *case) for case in zip(self._batches, self._expected, strict=True)]

    def time_peer(self) -> list[float | None]:
        """Times JAX's TPU kernel. A case gets None if the kernel refuses it, as it does some head sizes and counts."""
        from jaxserve.tools.tune import tpu_peer

        times: list[float | None] = []
        for name, batch, expected in zip(self.cases, self._batches, self._expected, strict=True):
            try:
                written = tpu_peer.convert(batch._replace(pool=self._xla(*batch)[2]))
                times.append(seconds_a_call(tpu_peer.attend, written, expected))
            except Exception as error:
                logger.warning("JAX's kernel failed on %s: %s", name, brief(error))
                times.append(None)
        return times

    def floors(self, limits: Limits) -> list[tuple[float, str]]:
        """Returns for each case the least seconds that the limits allow, and which of them binds."""
        works = (least_work(spans, self._model_context) for spans in self.cases.values())
        return [max((moved / limits.bytes, "memory"), (done / limits.operations, "compute")) for moved, done in works]
