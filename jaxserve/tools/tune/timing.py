"""Times attention as a step calls it, and the device's own limits."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.context import ModelContext
from jaxserve.runtime.startup.ops import TOLERANCE, output_error
from jaxserve.tools.tune.cases import Batch, cases, least_work, make_batch
from jaxserve.utils.errors import Error, brief
from pallas_kernels import cpu
from pallas_kernels.paged_attention import Sizes

logger = logging.getLogger(__name__)

ROUNDS = 5
ROUND_SECONDS = 0.05

type Attend = Callable[..., tuple[Any, ...]]  # takes a batch; returns its output first and its pool third


class Limits(NamedTuple):
    """The most that the device can do in a second."""

    bytes: float
    operations: float


class Bench:
    """Times the cases on one device, and holds every timed call to the XLA version's outputs."""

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


def seconds_a_call(attend: Attend, batch: Batch, expected: Array, calls: int = 8) -> float:
    """Times a call, and raises if its output is wrong. One program makes all `calls`, so that dispatch counts little.

    As with a step's layers, each call needs the last, and the pool is donated.
    """
    once = jax.jit(attend)  # traced once for all its calls

    def chain(pool: Array, batch: Batch) -> tuple[Array, Array, Array]:
        outputs = [batch.queries]
        for _ in range(calls):
            lacking = batch.queries.shape[2] - outputs[-1].shape[2]  # a latent query is wider than its output
            queries = jnp.concatenate([batch.queries[..., :lacking], outputs[-1]], axis=2) if lacking else outputs[-1]
            output, _, pool = once(*batch._replace(queries=queries, pool=pool))
            outputs.append(lax.optimization_barrier(output))  # or its end would fuse with the next call's start
        return pool, outputs[1], outputs[-1]

    program = jax.jit(chain, donate_argnums=0, compiler_options=cpu.FUSED_SUMS if cpu.is_target() else None)
    pool, output, _ = program(batch.pool.copy(), batch)
    if not (error := output_error(output, expected)) <= TOLERANCE:
        raise Error(f"it differs from the XLA version by {error:.3g}")
    return _least_seconds(lambda pool: program(pool, batch)[0], pool) / calls


def measure_limits(model_context: ModelContext) -> Limits:
    """Measures the speed of reading a matrix that outgrows any cache, and of multiplying two."""
    # A call must dwarf the gap before the next.
    rows, side = (2**18, 1024) if model_context.kernels.on_cpu else (2**21, 8192)
    large = jnp.ones((rows, 512))
    square = jnp.full((side, side), 1 / side, model_context.dtype)
    read = jax.jit(lambda vector, matrix: (matrix @ vector)[: len(vector)] + (matrix @ vector).min())
    multiply = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32).astype(x.dtype))
    reading = _least_seconds(lambda vector: read(vector, large), jnp.zeros(large.shape[1]))
    return Limits(large.nbytes / reading, 2 * side**3 / _least_seconds(multiply, square))


def _least_seconds(step: Callable[[Array], Array], state: Array) -> float:
    """Returns a call's time in the best round. The first round is one call, which may compile, and the others grow."""
    least = float("inf")
    count = 1
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        for _ in range(count):
            state = step(state)
        state.block_until_ready()
        least = min(least, (time.perf_counter() - began) / count)
        count = int(ROUND_SECONDS / least) + 1
    return least
