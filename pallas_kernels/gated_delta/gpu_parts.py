"""What the GPU kernels share: their sizes, their operands, and small stages. A thread block is one warpgroup."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.hopper import iota, load_along, matmul

DIM = 128
HALF = 64  # of a state's columns, which never mix; that is 64 registers a thread
CHUNK = 64  # the height of a wgmma


class Blocks(NamedTuple):
    """A batch of whole blocks, in global memory."""

    queries: Ref  # [tokens, key_heads * DIM]
    keys: Ref
    values: Ref  # [tokens, heads * DIM]
    beta: Ref  # [heads, tokens]
    sums: Ref = None  # [heads, tokens] of the log decay, from the start of a token's chunk to after the token
    log_decay: Ref = None  # [tokens, heads * DIM], in place of the sums where each channel has its own

    def key_lanes(self, head: Array) -> pl.Slice:
        return span(lax.div(head, self.values.shape[1] // self.keys.shape[1]), DIM)


class Decayed(NamedTuple):
    """What else the scan needs where each channel has its own decay, in global memory."""

    queries: Ref  # [tokens, heads * DIM], as decayed from the start of their chunk
    keys: Ref
    ending_keys: Ref  # as decayed to the end of their chunk
    totals: Ref  # float32 [tokens, heads, DIM]: at a chunk's first token, its whole log decay


def only(bounds: tuple[Array, Array], matrix: Array) -> Array:
    """Zeroes the matrix rows outside the bounds, which belong to other rows of the batch and may hold NaN."""
    matrix_row = iota(matrix.shape, 0)
    return jnp.where((matrix_row >= bounds[0]) & (matrix_row < bounds[1]), matrix, 0)


def factor_dtype(dtype: DTypeLike) -> DTypeLike:
    """No factor of the solve is large, so float16 has the range, and three more bits than bfloat16."""
    return jnp.float16 if dtype == jnp.bfloat16 else dtype


def span(index: Array | int, size: int) -> pl.Slice:
    return pl.Slice(index * size, size)


def spread(axis: int, vector: Array, shape: tuple[int, int] = (CHUNK, CHUNK)) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), plgpu.Layout.WGMMA)


def load_gate(axis: int, gate: Ref, head: Array, tokens: pl.Slice) -> Array:
    """Loads a block's part of a `[heads, tokens]` array, along one axis of a square matrix."""
    return spread(axis, load_along(axis, gate.at[head, tokens]))


def starting_state(stored: Array, position: Array) -> Array:
    """Mosaic cannot select between matrices by a scalar, so the position is spread over one."""
    return jnp.where(jnp.full(stored.shape, position) == 0, 0.0, stored)


def publish(buffer: Ref, matrix: Array) -> Ref:
    """Puts a matrix where matmuls and copies can read it."""
    buffer[...] = matrix.astype(buffer.dtype)
    plgpu.commit_smem()
    return buffer


def product(left_buffer: Ref, right_buffer: Ref, left: Array, right: Array) -> Array:
    """Multiplies two matrices in registers, by way of shared memory."""
    left_buffer[...] = left.astype(left_buffer.dtype)
    return matmul(left_buffer, publish(right_buffer, right))


def send_tokens(buffer: Ref, target: Ref, lanes: pl.Slice, token: Array, count: Array) -> None:
    """Starts copying a chunk's tokens of a block. The others belong to other thread blocks.

    A copy's size is fixed when it is compiled, so there is one for each bit of `count`.
    """

    def send(size: int) -> None:
        first = token + (count & -(2 * size))
        tokens = buffer.at[pl.ds(lax.rem(first, CHUNK), size)]
        plgpu.copy_smem_to_gmem(tokens, target.at[pl.ds(first, size), lanes])

    for bit in range(CHUNK.bit_length()):
        pl.when(count & (1 << bit) != 0)(partial(send, 1 << bit))
