"""Times attention as a step calls it, and the device's own limits."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.context import ModelContext
from jaxserve.runtime.startup.ops import TOLERANCE, output_error
from jaxserve.tools.tune.cases import Batch
from jaxserve.utils.errors import Error
from pallas_kernels import cpu

ROUNDS = 5
ROUND_SECONDS = 0.05

type Attend = Callable[..., tuple[Any, ...]]  # a batch to its output, anything, and its pool


class Limits(NamedTuple):
    """The most that the device can do in a second."""

    bytes: float
    operations: float


def seconds_a_call(attend: Attend, batch: Batch, expected: Array, calls: int = 8) -> float:
    """Times a call, and raises if its output is wrong. One program makes all `calls`, so that dispatch counts little.

    As with a step's layers, each call needs the last, and the pool is donated.
    """
    once = jax.jit(attend)  # traced once for all its calls

    def chain(pool: Array, batch: Batch) -> tuple[Array, Array, Array]:
        outputs = [batch.queries]
        for _ in range(calls):
            output, _, pool = once(*batch._replace(queries=outputs[-1], pool=pool))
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
