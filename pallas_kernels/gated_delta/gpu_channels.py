"""The two GPU kernels that prepare a chunk for the scan where each channel has its own decay.

`solve` does what `gpu_solve.py` does, by the levels of `channels.py`. `decay` gives the scan its `Decayed`. To stay
within the registers they are two, take the channels a half at a time, and make one matrix at a time. The log decays
are summed by matmuls with matrices of ones and zeros.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.gated_delta import channels
from pallas_kernels.gated_delta import gpu_parts as parts
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, Blocks, Decayed, publish, span
from pallas_kernels.gated_delta.layout import Runs
from pallas_kernels.hopper import iota, matmul, store, swizzled, unknown_zero

SQUARE = CHUNK, CHUNK
HALVES = DIM // CHUNK


class Scratch(NamedTuple):
    """72 KiB of shared memory, in squares."""

    queries: Ref  # [HALVES, ...], as are the next two
    keys: Ref
    log_decay: Ref
    left: Ref  # [1, ...], as are the next two; the factors of a product
    right: Ref
    outbox: Ref  # not in tiles of 8 tokens, so that a copy may start at any token
    arrived: Ref


def scratch(dtype: DTypeLike) -> Scratch:
    halves = swizzled(dtype, HALVES, *SQUARE)
    log_decay = swizzled(parts.factor_dtype(dtype), HALVES, *SQUARE)
    factor = swizzled(parts.factor_dtype(dtype), 1, *SQUARE)
    outbox = plgpu.SMEM((1, *SQUARE), dtype)
    return Scratch(halves, halves, log_decay, factor, factor, outbox, plgpu.Barrier(num_arrivals=3 * HALVES))


def decay(number: Array, run: Runs, head: Array, blocks: Blocks, decayed: Decayed, scratch: Scratch) -> None:
    scratch = _fetch(blocks, run, head, scratch)

    @pl.loop(unknown_zero(run.count), HALVES)
    def _(half: Array) -> None:
        send = partial(_send, scratch, run, span(HALVES * head + half, CHUNK))
        matrix_row, column = _indices(run.count + half)
        totals = scratch.log_decay[half].astype(jnp.float32).sum(axis=0)
        store(decayed.totals.at[run.token, head, span(half, CHUNK)], totals)
        so_far = _decay_over(scratch, half, jnp.where(column <= matrix_row, 1.0, 0.0))
        send(decayed.queries, so_far * scratch.queries[half].astype(jnp.float32))
        send(decayed.keys, so_far * scratch.keys[half].astype(jnp.float32))
        to_end = _decay_over(scratch, half, jnp.where(column > matrix_row, 1.0, 0.0))
        send(decayed.ending_keys, to_end * scratch.keys[half].astype(jnp.float32))

    plgpu.wait_smem_to_gmem(0)


def solve(number: Array, run: Runs, head: Array, blocks: Blocks, solved: Ref, scratch: Scratch) -> None:
    def own(matrix: Array) -> Array:
        """Other rows may hold NaN, so what they reach is replaced, never multiplied by zero."""
        first = lax.rem(run.token, CHUNK)
        return jnp.where(iota(SQUARE, 1) >= first, parts.only((first, first + run.count), matrix), 0.0)

    def add_diagonal(half: Array, scores: Array) -> Array:
        undecayed = matmul(scratch.queries.at[half], scratch.keys.at[half].transpose((1, 0)))
        return scores + jnp.where(matrix_row == column, undecayed, 0.0)

    scratch = _fetch(blocks, run, head, scratch)
    matrix_row, column = _indices(run.count)
    zero = unknown_zero(run.count)
    zeros = plgpu.layout_cast(jnp.zeros(SQUARE, jnp.float32), plgpu.Layout.WGMMA)
    scores = _decayed_product(scratch, scratch.queries, lax.fori_loop(zero, HALVES, add_diagonal, zeros), zero)
    _send(scratch, run, span(2 * head + 1, CHUNK), solved, own(scores))
    overlap = _decayed_product(scratch, scratch.keys, zeros, zero)
    beta = parts.load_gate(0, blocks.beta, head, span(lax.div(run.token, CHUNK), CHUNK))
    inverse = _invert(scratch, own(beta * overlap), zero)
    _send(scratch, run, span(2 * head, CHUNK), solved, inverse)
    plgpu.wait_smem_to_gmem(0)


def _fetch(blocks: Blocks, run: Runs, head: Array, scratch: Scratch) -> Scratch:
    """Fetches the chunk's block, and zeroes other rows' log decays. Returns the scratch without its axes of 1."""
    tokens = span(lax.div(run.token, CHUNK), CHUNK)
    first = lax.rem(run.token, CHUNK)
    key_head = lax.div(head, blocks.values.shape[1] // blocks.keys.shape[1])
    sources = (blocks.queries, key_head), (blocks.keys, key_head), (blocks.log_decay, head)
    for (source, index), buffer in zip(sources, scratch[:3], strict=True):
        for half in range(HALVES):
            lanes = span(HALVES * index + half, CHUNK)
            plgpu.copy_gmem_to_smem(source.at[tokens, lanes], buffer.at[half], scratch.arrived)
    plgpu.barrier_wait(scratch.arrived)
    zero = unknown_zero(run.count)

    @pl.loop(zero, HALVES)
    def _(half: Array) -> None:
        publish(scratch.log_decay.at[half], parts.only((first, first + run.count), scratch.log_decay[half]))

    return scratch._replace(left=scratch.left.at[zero], right=scratch.right.at[zero], outbox=scratch.outbox.at[zero])


def _send(scratch: Scratch, run: Runs, lanes: pl.Slice, target: Ref, matrix: Array) -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    parts.send_tokens(publish(scratch.outbox, matrix), target, lanes, run.token, run.count)


def _indices(count: Array) -> tuple[Array, Array]:
    """Returns each entry's matrix row and column. The unknown zero keeps masks from being hoisted out of loops."""
    return iota(SQUARE, 0) + unknown_zero(count), iota(SQUARE, 1)


def _decay_over(scratch: Scratch, half: Array, spans: Array) -> Array:
    """Returns half of the channels' decay over each token's span, whose tokens are the ones in its row of `spans`."""
    return jnp.exp(matmul(publish(scratch.left, spans), scratch.log_decay.at[half]))


def _invert(scratch: Scratch, overlap: Array, zero: Array) -> Array:
    """Does what `reference.invert` does, in a loop. Unrolled, it would hold every level's masks at once."""
    product = partial(parts.product, scratch.left, scratch.right)

    def corners(level: Array) -> Array:
        return jnp.where(channels.pairs_of_level(*_indices(level), 1 << level), overlap, 0.0)

    def grow(level: Array, inverse: Array) -> Array:
        return inverse - product(product(inverse, corners(level)), inverse)

    matrix_row, column = _indices(zero)
    return lax.fori_loop(zero + 1, channels.levels(CHUNK), grow, jnp.where(matrix_row == column, 1.0, -corners(zero)))


def _decayed_product(scratch: Scratch, left: Ref, start: Array, zero: Array) -> Array:
    """Adds the decayed `tril(left K', -1)` to `start`. Counting from an unknown `zero` keeps the loop rolled up."""

    def add_turn(turn: Array, sums: Array) -> Array:
        matrix_row, column = _indices(turn)
        size = 1 << lax.div(turn, HALVES)
        half = lax.rem(turn, HALVES)
        factor = _decay_over(scratch, half, channels.spans_to_pivot(matrix_row, column, size))
        scratch.left[...] = (factor * left[half].astype(jnp.float32)).astype(scratch.left.dtype)
        keys = publish(scratch.right, factor * scratch.keys[half].astype(jnp.float32))
        product = matmul(scratch.left, keys.transpose((1, 0)))
        return sums + jnp.where(channels.pairs_of_level(matrix_row, column, size), product, 0.0)

    return lax.fori_loop(zero, HALVES * channels.levels(CHUNK), add_turn, start)
