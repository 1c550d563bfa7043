"""Does what `gpu_solve.py` does where each channel has its own decay, by the levels of `channels.py`.

It also decays each token's query and key for the scan, as `Solved` lists. The log decays are summed by matmuls with
matrices of ones and zeros. The channels are taken a half at a time, to stay within the registers.
"""

from collections.abc import Callable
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
from pallas_kernels.gated_delta.gpu_parts import CHANNEL_PIECES, CHUNK, DIM, Blocks, Solved, publish, span
from pallas_kernels.gated_delta.layout import Runs
from pallas_kernels.gated_delta.reference import invert
from pallas_kernels.hopper import iota, matmul, swizzled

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


def kernel(number: Array, run: Runs, head: Array, blocks: Blocks, solved: Solved, scratch: Scratch) -> None:
    def send(piece: Array | int, matrix: Array) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        lanes = span(CHANNEL_PIECES * head + piece, CHUNK)
        parts.send_tokens(publish(scratch.outbox, matrix), solved.vectors, lanes, run.token, run.count)

    def own(matrix: Array) -> Array:
        """Other rows may hold NaN, so what they reach is replaced, never multiplied by zero."""
        return jnp.where((column >= first) & (column <= matrix_row) & (matrix_row < first + run.count), matrix, 0.0)

    zero = parts.unknown_zero(run.count)
    scratch = scratch._replace(left=scratch.left.at[zero], right=scratch.right.at[zero], outbox=scratch.outbox.at[zero])
    tokens = span(lax.div(run.token, CHUNK), CHUNK)
    first = lax.rem(run.token, CHUNK)
    _fetch(blocks, tokens, head, scratch)

    @pl.loop(zero, HALVES)
    def _(half: Array) -> None:
        log_decay = parts.only((first, first + run.count), scratch.log_decay[half])
        publish(scratch.log_decay.at[half], log_decay)
        solved.totals[run.token, head, span(half, CHUNK)] = log_decay.astype(jnp.float32).sum(axis=0)
        _send_decayed_vectors(scratch, half, parts.unknown_zero(run.count + half), send)

    scores, overlap = _decayed_products(scratch, zero)
    matrix_row, column = _indices(zero)
    send(1, own(scores))
    overlap = own(parts.load_gate(0, blocks.beta, head, tokens) * overlap)
    send(0, invert(overlap, matrix_row, column, partial(parts.product, scratch.left, scratch.right)))
    plgpu.wait_smem_to_gmem(0)


def _fetch(blocks: Blocks, tokens: pl.Slice, head: Array, scratch: Scratch) -> None:
    key_head = lax.div(head, blocks.values.shape[1] // blocks.keys.shape[1])
    sources = (blocks.queries, key_head), (blocks.keys, key_head), (blocks.log_decay, head)
    for (source, index), buffer in zip(sources, scratch[:3], strict=True):
        for half in range(HALVES):
            lanes = span(HALVES * index + half, CHUNK)
            plgpu.copy_gmem_to_smem(source.at[tokens, lanes], buffer.at[half], scratch.arrived)
    plgpu.barrier_wait(scratch.arrived)


def _indices(zero: Array) -> tuple[Array, Array]:
    """Returns each entry's matrix row and column. The unknown zero keeps the masks made of them out of registers."""
    return iota(SQUARE, 0) + zero, iota(SQUARE, 1)


def _decay(scratch: Scratch, half: Array, spans: Array) -> Array:
    """Returns half of the channels' decay over each token's span, whose tokens are the ones in its row of `spans`."""
    return jnp.exp(matmul(publish(scratch.left, spans), scratch.log_decay.at[half]))


def _send_decayed_vectors(scratch: Scratch, half: Array, zero: Array, send: Callable[[Array, Array], None]) -> None:
    matrix_row, column = _indices(zero)
    so_far = _decay(scratch, half, jnp.where(column <= matrix_row, 1.0, 0.0))
    send(2 + half, so_far * scratch.queries[half].astype(jnp.float32))
    send(4 + half, so_far * scratch.keys[half].astype(jnp.float32))
    to_end = _decay(scratch, half, jnp.where(column > matrix_row, 1.0, 0.0))
    send(6 + half, to_end * scratch.keys[half].astype(jnp.float32))


def _decayed_products(scratch: Scratch, zero: Array) -> tuple[Array, Array]:
    """Returns what `channels.decayed_products` does."""

    def add_level(turn: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        size = 1 << lax.div(turn, HALVES)
        half = lax.rem(turn, HALVES)
        factor = _decay(scratch, half, channels.spans_to_pivot(matrix_row, column, size))
        queries = publish(scratch.left, factor * scratch.queries[half].astype(jnp.float32))
        keys = publish(scratch.right, factor * scratch.keys[half].astype(jnp.float32))
        pairs = channels.pairs_of_level(matrix_row, column, size)
        scores = sums[0] + jnp.where(pairs, matmul(queries, keys.transpose((1, 0))), 0.0)
        return scores, sums[1] + jnp.where(pairs, matmul(keys, keys.transpose((1, 0))), 0.0)

    matrix_row, column = _indices(zero)
    first, second = (
        matmul(scratch.queries.at[half], scratch.keys.at[half].transpose((1, 0))) for half in (zero, 1 + zero)
    )
    diagonal = jnp.where(matrix_row == column, first + second, 0.0)
    zeros = plgpu.layout_cast(jnp.zeros(SQUARE, jnp.float32), plgpu.Layout.WGMMA)
    return lax.fori_loop(0, HALVES * channels.levels(CHUNK), add_level, (diagonal, zeros))
