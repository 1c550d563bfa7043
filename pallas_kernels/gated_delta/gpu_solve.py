"""The GPU kernel for the part of a chunk that needs no state, so that all chunks can do it at once.

It gives each token one matrix row of two matrices, whose columns are the tokens of its block:

                 inverse of I + beta * tril(K K' * D, -1)              scores = tril(Q K' * D)
    other row    not stored
    token 0      . . x . . . .                                         . . x . . . .
    token 1      . . x x . . .                                         . . x x . . .
    token 2      . . x x x . .                                         . . x x x . .
    other row    not stored
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.gated_delta import gpu_parts as parts
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, Blocks
from pallas_kernels.gated_delta.layout import Runs
from pallas_kernels.gated_delta.reference import invert
from pallas_kernels.hopper import iota, matmul, swizzled


class Scratch(NamedTuple):
    """64 KiB of shared memory."""

    queries: Ref
    keys: Ref
    left: Ref  # the factors of the inverse's products
    right: Ref
    inverse: Ref  # these two are not in tiles of 8 tokens, so that a copy may start at any token
    scores: Ref
    arrived: Ref


def scratch(dtype: DTypeLike) -> Scratch:
    factor = swizzled(parts.factor_dtype(dtype), CHUNK, CHUNK)
    block, result = swizzled(dtype, CHUNK, DIM), plgpu.SMEM((CHUNK, CHUNK), dtype)
    return Scratch(block, block, factor, factor, result, result, plgpu.Barrier(num_arrivals=2))


def kernel(number: Array, run: Runs, head: Array, blocks: Blocks, solved: Ref, scratch: Scratch) -> None:
    def send(buffer: Ref, side: int, matrix: Array) -> None:
        parts.publish(buffer, jnp.where(own, matrix, 0.0))
        parts.send_tokens(buffer, solved, parts.span(2 * head + side, CHUNK), run.token, run.count)

    tokens = parts.span(lax.div(run.token, CHUNK), CHUNK)
    # The copies stand between two loads of the sums. Otherwise Mosaic makes them one, which cannot have both layouts.
    by_row, beta = (parts.load_gate(0, gate, head, tokens) for gate in (blocks.sums, blocks.beta))
    for source, buffer in (blocks.queries, scratch.queries), (blocks.keys, scratch.keys):
        plgpu.copy_gmem_to_smem(source.at[tokens, blocks.key_lanes(head)], buffer, scratch.arrived)
    by_column = parts.load_gate(1, blocks.sums, head, tokens)
    matrix_row, column, first = iota((CHUNK, CHUNK), 0), iota((CHUNK, CHUNK), 1), lax.rem(run.token, CHUNK)
    # Other rows may hold NaN, so what they reach is replaced, never multiplied by zero.
    own = (column >= first) & (column <= matrix_row) & (matrix_row < first + run.count)
    between, turned = jnp.exp(by_row - by_column), scratch.keys.transpose((1, 0))

    plgpu.barrier_wait(scratch.arrived)
    send(scratch.scores, 1, between * matmul(scratch.queries, turned))
    overlap = jnp.where(own, beta * between * matmul(scratch.keys, turned), 0.0)
    send(scratch.inverse, 0, invert(overlap, matrix_row, column, partial(parts.product, scratch.left, scratch.right)))
    plgpu.wait_smem_to_gmem(0)
