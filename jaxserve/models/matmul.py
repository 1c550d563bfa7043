"""`[tokens, inputs]` times a weight `[outputs, inputs]`, in the form that is fast on the device."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

FEW_TOKENS = 32
LANES = 16  # float32 values in the widest vector
MOST_SLICES = 128  # of `_by_lanes`, which bounds its time to compile


def matmul(x: Array, weight: Array, dtype: DTypeLike | None, *, on_cpu: bool, invariant: bool = False) -> Array:
    """With `invariant`, a CPU has one form for any number of tokens, since each form sums in its own order."""
    if not on_cpu:
        return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)
    # XLA's CPU backend widens a bfloat16 weight, at every step, unless it has several tokens and sums in float32.
    if weight.dtype == jnp.bfloat16 and len(x) == 1 and not invariant:
        y = _by_lanes(x, weight)
    elif weight.dtype == jnp.float32 and 1 < len(x) <= FEW_TOKENS and not invariant:
        y = _weight_on_the_left(x, weight)
    else:
        y = jnp.einsum("ti,oi->to", x, weight, preferred_element_type=jnp.float32)
    return y.astype(dtype or x.dtype)


def _weight_on_the_left(x: Array, weight: Array) -> Array:
    """Up to twice as fast for few tokens. Without the barriers, XLA would fold this back into the usual form."""
    return lax.optimization_barrier(weight @ lax.optimization_barrier(x.T)).T


def _by_lanes(x: Array, weight: Array) -> Array:
    """A sum of slices a vector wide, which fuses into one loop that reads the weight once, at the memory's speed."""
    inputs = weight.shape[1]
    lanes = next((n for n in range(max(LANES, inputs // MOST_SLICES), inputs) if inputs % n == 0), inputs)
    x = lax.optimization_barrier(x.astype(jnp.float32))  # or whatever made it is computed again for each output
    sums = sum(x[:, None, at : at + lanes] * weight[:, at : at + lanes] for at in range(0, inputs, lanes))
    return lax.optimization_barrier(sums).sum(axis=-1)
