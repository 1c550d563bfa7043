"""The rule over tokens that may turn out to be wrong, in XLA on every platform.

A state cannot be wound back. So `preview` gives the drafts' outputs and leaves it alone, and `fold` later takes it
through those that were accepted. Both cost nothing for a row that has none.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gated_delta.layout import Runs, Tokens
from pallas_kernels.gated_delta.reference import chunked, stepwise, sweep


@partial(jax.jit, static_argnames=("most", "invariant"))
def preview(
    batch: Tokens, output: Array, state: Array, slot: Array, first: Array, count: Array, most: int, invariant: bool
) -> tuple[Array, Array]:
    """Write into `output` that of each row's `count` tokens from `first`, at `most`. Also returns the same state."""

    def read_only(own: Tokens, before: Array) -> tuple[Array, Array]:
        return (stepwise if invariant else chunked)(own, before)[0].astype(output.dtype), before

    return sweep(read_only, most, _runs(slot, first, count), batch, (output, state))


@partial(jax.jit, static_argnames="invariant")
def fold(aside: Tokens, state: Array, slot: Array, count: Array, invariant: bool) -> Array:
    """Take each row's state through the first `count` of its slot's tokens in `aside`, `[places, drafts, ...]`."""
    most, form = aside.beta.shape[1], stepwise if invariant else chunked
    batch = Tokens(*(array.reshape(-1, *array.shape[2:]) for array in aside))
    return sweep(form, most, _runs(slot, slot * most, count), batch, (jnp.zeros(batch.values.shape), state))[1]


def _runs(slot: Array, first: Array, count: Array) -> Runs:
    order = jnp.argsort(count == 0, stable=True)
    return Runs(slot[order], first[order], count[order], position=jnp.ones_like(count))
