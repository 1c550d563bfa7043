"""The GPU kernel that takes half of a head's state through a prompt's chunks. The state stays in float32 registers.

    chunk n + 1   Q, K, V, and `gpu_solve.py`'s inverse and scores  ->   the other stage of shared memory
    chunk n       U = inverse (beta * (V - d * K S))
                  output = d * Q S + scores U
                  S = d[-1] * S + K' (D[-1] * U)
    chunk n - 1   its output                                        ->   global memory

A block's other tokens belong to other rows and may hold NaN. They are zeroed wherever a matmul sums over tokens.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.gated_delta import gpu_parts as parts
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, HALF, Blocks, publish, span
from pallas_kernels.gated_delta.layout import Runs
from pallas_kernels.hopper import iota, matmul, swizzled

STAGES = 2


class Stage(NamedTuple):
    """What is fetched for a chunk."""

    queries: Ref
    keys: Ref
    values: Ref
    inverse: Ref
    scores: Ref


class Gates(NamedTuple):
    """A chunk's gates. The first two are spread along each token's matrix row."""

    sums: Array  # of the log decay so far
    beta: Array
    total: Array  # the last of the sums


class Scratch(NamedTuple):
    """144 KiB of shared memory."""

    stages: Stage  # [STAGES, CHUNK, ...] each
    state: Ref  # rounded, as a matmul's factor
    factor: Ref  # each of the others in turn
    output: Ref  # not in tiles of 8 tokens, so that a copy may start at any token
    arrived: Ref  # [STAGES] barriers


def scratch(dtype: DTypeLike) -> Scratch:
    return Scratch(
        Stage(*(swizzled(dtype, STAGES, CHUNK, width) for width in (DIM, DIM, HALF, CHUNK, CHUNK))),
        swizzled(dtype, DIM, HALF),
        swizzled(dtype, CHUNK, HALF),
        plgpu.SMEM((CHUNK, HALF), dtype),
        plgpu.Barrier(num_arrivals=len(Stage._fields), num_barriers=STAGES),
    )


def kernel(
    number: Array,
    row: Runs,
    head: Array,
    half: Array,
    blocks: Blocks,
    solved: Ref,
    states: Ref,
    output: Ref,
    scratch: Scratch,
) -> None:
    first_block, end_block = lax.div(row.token, CHUNK), lax.div(row.token + row.count - 1, CHUNK) + 1
    own_state = states.at[row.slot, head, :, span(half, HALF)]
    lanes = span(head * (DIM // HALF) + half, HALF)
    sources = Stage(
        (blocks.queries, blocks.key_lanes(head)),
        (blocks.keys, blocks.key_lanes(head)),
        (blocks.values, lanes),
        (solved, span(2 * head, CHUNK)),
        (solved, span(2 * head + 1, CHUNK)),
    )

    def step(block: Array, state: Array) -> Array:
        pl.when(block + 1 < end_block)(lambda: _fetch(sources, block + 1, scratch))
        token, end = jnp.maximum(row.token, block * CHUNK), jnp.minimum(row.token + row.count, (block + 1) * CHUNK)
        sums, beta = (parts.load_gate(0, gate, head, span(block, CHUNK)) for gate in (blocks.sums, blocks.beta))
        gates = Gates(sums, beta, blocks.sums[head, end - 1])
        bounds = token - block * CHUNK, end - block * CHUNK
        result, state = _advance(_await(block, bounds, scratch), bounds, gates, state, scratch)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        parts.send_tokens(publish(scratch.output, result), output, lanes, token, end - token)
        return state

    _fetch(sources, first_block, scratch)
    stored = plgpu.load(own_state, layout=plgpu.Layout.WGMMA, optimized=False)
    own_state[...] = lax.fori_loop(first_block, end_block, step, parts.starting_state(stored, row.position))
    plgpu.wait_smem_to_gmem(0)


def _fetch(sources: Stage, block: Array, scratch: Scratch) -> None:
    """The stage is free, since publishing a chunk's output is a fence after all that the chunk read."""
    side = lax.rem(block, STAGES)
    for (array, lanes), ring in zip(sources, scratch.stages, strict=True):
        plgpu.copy_gmem_to_smem(array.at[span(block, CHUNK), lanes], ring.at[side], scratch.arrived.at[side])


def _await(block: Array, bounds: tuple[Array, Array], scratch: Scratch) -> Stage:
    side = lax.rem(block, STAGES)
    plgpu.barrier_wait(scratch.arrived.at[side])
    stage = Stage(*(ring.at[side] for ring in scratch.stages))

    @pl.when(bounds[1] - bounds[0] < CHUNK)
    def _() -> None:
        publish(stage.keys, _only(bounds, stage.keys[...]))

    return stage


def _advance(
    stage: Stage, bounds: tuple[Array, Array], gates: Gates, state: Array, scratch: Scratch
) -> tuple[Array, Array]:
    """Returns a chunk's output and the state after it."""

    def times(left: Ref, right: Array) -> Array:
        return matmul(left, publish(scratch.factor, _only(bounds, right)))

    so_far, to_end = jnp.exp(gates.sums), jnp.exp(gates.total - gates.sums)
    rounded = publish(scratch.state, state)
    error = stage.values[...].astype(jnp.float32) - so_far * matmul(stage.keys, rounded)
    written = times(stage.inverse, gates.beta * error)
    state = jnp.exp(gates.total) * state + times(stage.keys.transpose((1, 0)), to_end * written)
    return so_far * matmul(stage.queries, rounded) + times(stage.scores, written), state


def _only(bounds: tuple[Array, Array], matrix: Array) -> Array:
    matrix_row = iota(matrix.shape, 0)
    return jnp.where((matrix_row >= bounds[0]) & (matrix_row < bounds[1]), matrix, 0)
