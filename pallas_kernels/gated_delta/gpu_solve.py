from collections.abc import Callable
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
HALVES = DIM // CHUNK  # the channels are taken a square at a time, to stay within the registers


class Scratch(NamedTuple):
    """64 KiB of shared memory, or 72 with the log decay."""

    queries: Ref
    keys: Ref
    log_decay: Ref  # only with a decay for each channel
    left: Ref  # the factors of a product
    right: Ref
    outboxes: list[Ref]  # not in tiles of 8 tokens, so that a copy may start at any token
    arrived: Ref


def scratch(dtype: DTypeLike, by_channel: bool) -> Scratch:
    factor = swizzled(parts.factor_dtype(dtype), *SQUARE)
    block = swizzled(dtype, CHUNK, DIM)
    log_decay = swizzled(parts.factor_dtype(dtype), CHUNK, DIM) if by_channel else None
    outboxes = [plgpu.SMEM(SQUARE, dtype)] * (1 if by_channel else 2)
    return Scratch(block, block, log_decay, factor, factor, outboxes, plgpu.Barrier(num_arrivals=2 + by_channel))


def kernel(number: Array, run: Runs, head: Array, blocks: Blocks, solved: Solved, scratch: Scratch) -> None:
    by_channel = blocks.log_decay is not None
    pieces = CHANNEL_PIECES if by_channel else 2

    def product(left: Array, right: Array) -> Array:
        scratch.left[...] = left.astype(scratch.left.dtype)
        return matmul(scratch.left, publish(scratch.right, right))

    def send(piece: Array | int, matrix: Array) -> None:
        if by_channel:  # the outbox is used again and again
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        outbox = publish(scratch.outboxes[0 if by_channel else piece], matrix)
        parts.send_tokens(outbox, solved.vectors, span(pieces * head + piece, CHUNK), run.token, run.count)

    def fetch() -> None:
        for source, buffer in (blocks.queries, scratch.queries), (blocks.keys, scratch.keys):
            plgpu.copy_gmem_to_smem(source.at[tokens, blocks.key_lanes(head)], buffer, scratch.arrived)

    tokens = span(lax.div(run.token, CHUNK), CHUNK)
    matrix_row, column, first = iota(SQUARE, 0), iota(SQUARE, 1), lax.rem(run.token, CHUNK)
    # Other rows may hold NaN, so what they reach is replaced, never multiplied by zero.
    own = (column >= first) & (column <= matrix_row) & (matrix_row < first + run.count)
    turned = scratch.keys.transpose((1, 0))
    if by_channel:
        fetch()
        plgpu.copy_gmem_to_smem(blocks.log_decay.at[tokens, span(head, DIM)], scratch.log_decay, scratch.arrived)
        plgpu.barrier_wait(scratch.arrived)
        log_decay = parts.only((first, first + run.count), plgpu.load(scratch.log_decay, layout=plgpu.Layout.WGMMA))
        publish(scratch.log_decay, log_decay)
        solved.totals[run.token, head] = log_decay.astype(jnp.float32).sum(axis=0)
        _send_decayed_vectors(scratch, send)
        scores, overlap = _decayed_products(scratch)
        send(1, jnp.where(own, scores, 0.0))
    else:
        # The copies stand between two loads of the sums, or Mosaic makes them one, which cannot have both layouts.
        by_row = parts.load_gate(0, blocks.sums, head, tokens)
        fetch()
        between = jnp.exp(by_row - parts.load_gate(1, blocks.sums, head, tokens))
        plgpu.barrier_wait(scratch.arrived)
        send(1, jnp.where(own, between * matmul(scratch.queries, turned), 0.0))
        overlap = between * matmul(scratch.keys, turned)
    overlap = jnp.where(own, parts.load_gate(0, blocks.beta, head, tokens) * overlap, 0.0)
    send(0, jnp.where(own, invert(overlap, matrix_row, column, product), 0.0))
    plgpu.wait_smem_to_gmem(0)


def _decay(scratch: Scratch, spans: Array, lanes: pl.Slice) -> Array:
    """Returns the decay of some channels over each token's span, whose tokens are the ones in its row of `spans`."""
    return jnp.exp(matmul(publish(scratch.left, spans), scratch.log_decay.at[:, lanes]))


def _send_decayed_vectors(scratch: Scratch, send: Callable[[Array, Array], None]) -> None:
    @pl.loop(0, HALVES)
    def _(half: Array) -> None:
        # The compiler cannot tell that this adds 0. It would hoist the fixed spans out of the loops, and spill them.
        matrix_row, column = iota(SQUARE, 0) + jnp.minimum(half, 0), iota(SQUARE, 1)
        lanes = span(half, CHUNK)
        so_far = _decay(scratch, jnp.where(column <= matrix_row, 1.0, 0.0), lanes)
        send(2 + half, so_far * scratch.queries[:, lanes].astype(jnp.float32))
        send(4 + half, so_far * scratch.keys[:, lanes].astype(jnp.float32))
        to_end = _decay(scratch, jnp.where(column > matrix_row, 1.0, 0.0), lanes)
        send(6 + half, to_end * scratch.keys[:, lanes].astype(jnp.float32))


def _decayed_products(scratch: Scratch) -> tuple[Array, Array]:
    """Returns what `channels.decayed_products` does."""

    def add_level(turn: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix_row, column = iota(SQUARE, 0), iota(SQUARE, 1)
        size = 1 << lax.div(turn, HALVES)
        lanes = span(lax.rem(turn, HALVES), CHUNK)
        factor = _decay(scratch, channels.spans_to_pivot(matrix_row, column, size), lanes)
        queries = publish(scratch.left, factor * scratch.queries[:, lanes].astype(jnp.float32))
        keys = publish(scratch.right, factor * scratch.keys[:, lanes].astype(jnp.float32))
        pairs = channels.pairs_of_level(matrix_row, column, size)
        scores = sums[0] + jnp.where(pairs, matmul(queries, keys.transpose((1, 0))), 0.0)
        return scores, sums[1] + jnp.where(pairs, matmul(keys, keys.transpose((1, 0))), 0.0)

    undecayed = matmul(scratch.queries, scratch.keys.transpose((1, 0)))
    diagonal = jnp.where(iota(SQUARE, 0) == iota(SQUARE, 1), undecayed, 0.0)
    zeros = plgpu.layout_cast(jnp.zeros(SQUARE, jnp.float32), plgpu.Layout.WGMMA)
    return lax.fori_loop(0, HALVES * channels.levels(CHUNK), add_level, (diagonal, zeros))
