"""The gated delta rule in plain XLA. It defines the op, and serves CPUs and GPUs other than Hopper.

One loop takes the decodes, another the chunks of prompts and a third the drafts. Each stops at the real end of its
list, and moves one row's state at a time, so the cost follows the batch and not the number of slots.

In a chunk, let `U` hold what each token writes, `beta * (value - key @ S)`. With `S` the state before the chunk,
`D[i, j]` the decay from after token j to after token i, and `d` the decay from the start:

    (I + beta * tril(K K' * D, -1)) U = beta * (V - d * K S)
    output = d * Q S + tril(Q K' * D) U
    new S  = d[-1] * S + (D[-1] * K)' U

With a decay for each channel, `D` and `d` move inside the sums over channels. `channels.py` says how.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.gated_delta import channels
from pallas_kernels.gated_delta.layout import DeltaInputs, Drafts, Runs, compact, list_chunks, list_decodes, list_tokens

CHUNK = 32

type Form = Callable[[DeltaInputs, Array], tuple[Array, Array]]

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_matmul = partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@partial(jax.jit, static_argnames="invariant")  # so that a model's layers share one trace
def advance(
    batch: DeltaInputs, state: Array, rows: Runs, drafts: Drafts | None, invariant: bool
) -> tuple[Array, Array]:
    """Returns the results of `gated_delta`, given each row's certain tokens."""
    tokens, results = len(batch.values), (jnp.zeros(batch.values.shape), state)
    if invariant:
        results = _sweep(_stepwise, 1, list_tokens(rows, tokens), batch, results)
    else:
        results = _sweep(_recurrent, 1, list_decodes(rows, tokens), batch, results)
        if (size := min(CHUNK, tokens)) > 1:
            results = _sweep(_chunked, size, list_chunks(rows, tokens, size, aligned=False), batch, results)
    return preview(batch, results[0].astype(batch.values.dtype), results[1], rows, drafts, invariant)


def preview(
    batch: DeltaInputs, output: Array, state: Array, rows: Runs, drafts: Drafts | None, invariant: bool
) -> tuple[Array, Array]:
    """Adds the drafts' outputs to `output`, reading on from `state`. Also returns the same state."""
    if drafts is None:
        return output, state

    def read_only(own: DeltaInputs, before: Array) -> tuple[Array, Array]:
        return (_stepwise if invariant else _chunked)(own, before)[0].astype(output.dtype), before

    runs = Runs(rows.slot, rows.token + rows.count, drafts.count, rows.position + rows.count)
    return _sweep(read_only, drafts.most, compact(drafts.count > 0, runs), batch, (output, state))


@partial(jax.jit, static_argnames=("most", "invariant"))
def fold(batch: DeltaInputs, state: Array, runs: Runs, most: int, invariant: bool) -> Array:
    """Returns the state after a list of runs, each of at `most` so many tokens."""
    form = _stepwise if invariant else _chunked
    return _sweep(form, most, runs, batch, (jnp.zeros(batch.values.shape), state))[1]


def _sweep(form: Form, size: int, runs: Runs, batch: DeltaInputs, results: tuple[Array, Array]) -> tuple[Array, Array]:
    tokens, index = len(batch.values), jnp.arange(size)
    group = batch.values.shape[1] // batch.keys.shape[1]
    batch = DeltaInputs(*(array.astype(jnp.float32) for array in batch))

    def turn(number: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        output, state = results
        run = Runs(*(values[number] for values in runs))
        # Past the end, a token reads as zeros, which change no state, and its output is dropped.
        token = jnp.where(index < run.count, run.token + index, tokens)
        own = DeltaInputs(*(array.at[token].get(mode="fill", fill_value=0).swapaxes(0, 1) for array in batch))
        own = own._replace(queries=own.queries.repeat(group, axis=0), keys=own.keys.repeat(group, axis=0))
        new, after = form(own, jnp.where(run.position == 0, 0, state[run.slot]))
        output = output.at[token].set(new.swapaxes(0, 1), mode="drop")
        return output, lax.dynamic_update_index_in_dim(state, after, run.slot, 0)

    return lax.fori_loop(0, runs.used, turn, results)


def _recurrent(own: DeltaInputs, state: Array) -> tuple[Array, Array]:
    """Takes one token, `[heads, 1, ...]`. The key and the query read the state in one pass."""
    decay = jnp.exp(own.log_decay if own.by_channel else own.log_decay[..., None])
    recalled, read = _read(own, decay, state)
    written = own.beta[..., None] * (own.values - recalled)
    output = read + (own.queries * own.keys).sum(axis=-1, keepdims=True) * written
    return output, decay.swapaxes(1, 2) * state + own.keys.swapaxes(1, 2) * written


def _stepwise(own: DeltaInputs, state: Array) -> tuple[Array, Array]:
    """Takes several tokens, each rounded as if alone. The barriers keep XLA from fusing a token with its neighbours."""

    def turn(state: Array, token: DeltaInputs) -> tuple[Array, Array]:
        output, state = lax.optimization_barrier(_recurrent(*lax.optimization_barrier((token, state))))
        return state, output[:, 0]

    state, outputs = lax.scan(turn, state, DeltaInputs(*(array.swapaxes(0, 1)[:, :, None] for array in own)))
    return outputs.swapaxes(0, 1), state


def _chunked(own: DeltaInputs, state: Array) -> tuple[Array, Array]:
    """Takes several tokens at once, as `[heads, tokens, ...]`."""
    matrix_row, column = jnp.indices(own.beta.shape[1:] * 2)
    if own.by_channel:
        scores, overlap = channels.decayed_products(*own[:2], own.log_decay, matrix_row, column, _matmul, _matmul)
        so_far, to_end = channels.decays_to_the_ends(own.log_decay, matrix_row, column, _matmul)
    else:
        lower = (matrix_row >= column).astype(jnp.float32)
        # Each span is summed by itself. A difference of running sums would lose small decays that follow a large one.
        between = jnp.exp(_einsum("it,htj->hij", lower, jnp.tril(own.log_decay[..., None] * lower, -1))) * lower
        scores, overlap = (between * _einsum("hik,hjk->hij", left, own.keys) for left in (own.queries, own.keys))
        so_far = jnp.exp(jnp.cumsum(own.log_decay, axis=1))[..., None]
        to_end = between[:, -1, :, None]
    beta = own.beta[..., None]
    recalled, read = _read(own, so_far, state)
    written = _matmul(invert(beta * overlap, matrix_row, column, _matmul), beta * (own.values - recalled))
    after = so_far[:, -1, :, None] * state + _matmul((own.keys * to_end).swapaxes(1, 2), written)
    return read + _matmul(scores, written), after


def _read(own: DeltaInputs, decay: Array, state: Array) -> list[Array]:
    """Returns what the keys, and what the queries, find in the decayed state."""
    if own.by_channel:
        return jnp.split(_matmul(jnp.concatenate([decay * own.keys, decay * own.queries], axis=1), state), 2, axis=1)
    both = _matmul(jnp.concatenate([own.keys, own.queries], axis=1), state)
    return [decay * half for half in jnp.split(both, 2, axis=1)]


def invert(overlap: Array, matrix_row: Array, column: Array, matmul: Callable[[Array, Array], Array]) -> Array:
    """Returns the inverse of `I + tril(overlap, -1)`, given each entry's `matrix_row` and `column`.

    It grows from the inverses of diagonal blocks, which double in size at each level. A series in powers of `overlap`
    takes as many products, but where keys repeat its terms grow huge and cancel. Here none is much above 1.
    The kernels use it too, so it keeps to operations that both of their compilers take.
    """

    def corners(size: int) -> Array:
        """Returns the entries that join pairs of blocks of this size."""
        return jnp.where(channels.pairs_of_level(matrix_row, column, size), overlap, 0.0)

    inverse = jnp.where(matrix_row == column, 1.0, -corners(1))
    for level in range(1, channels.levels(overlap.shape[-1])):
        inverse -= matmul(matmul(inverse, corners(1 << level)), inverse)
    return inverse
