"""The XLA around either platform's kernels: it hands out the decodes and the prompts, and joins the results."""

from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.gated_delta.layout import Tokens, list_decodes
from pallas_kernels.paged_attention.layout import Rows, expand


@partial(jax.jit, static_argnames=("kernels", "interpret"))  # so that a model's layers share one trace
def advance(batch: Tokens, state: Array, rows: Rows, *, kernels: ModuleType, interpret: bool) -> tuple[Array, Array]:
    """The results of `gated_delta`. What a kernel gives for a token that is not its own is undefined."""
    tokens, dtype = len(batch.values), batch.values.dtype
    row, _, real = expand(rows.count, jnp.arange(tokens))
    count = jnp.where(real, rows.count[row], 0)[:, None, None]

    decodes = list_decodes(rows, tokens)
    own = Tokens(*(array[decodes.token].astype(jnp.float32) for array in batch))
    decoded, state = kernels.recurrent(own, state, decodes, interpret=interpret)
    output = jnp.where(count == 1, decoded[(jnp.cumsum(rows.count == 1) - 1)[row]].astype(dtype), 0)
    if tokens > 1:
        chunked, state = kernels.chunked(_fill_blocks(batch, kernels.CHUNK), state, rows, interpret=interpret)
        output = jnp.where(count > 1, chunked[:tokens].reshape(output.shape), output)
    return output, state


def _fill_blocks(batch: Tokens, size: int) -> Tokens:
    padding = 0, -len(batch.values) % size
    return Tokens(*(jnp.pad(array, [padding] + [(0, 0)] * (array.ndim - 1)) for array in batch))
