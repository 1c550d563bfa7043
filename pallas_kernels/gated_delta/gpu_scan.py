"""The GPU kernel that takes half of a head's state through a prompt's chunks. The state stays in float32 registers.

    chunk n + 1   Q, K, V, and `gpu_solve.py`'s inverse and scores  ->   the other stage of shared memory
    chunk n       U = inverse (beta * (V - d * K S))
                  output = d * Q S + scores U
                  S = d[-1] * S + K' (D[-1] * U)
    chunk n - 1   its output                                        ->   global memory

A block's other tokens belong to other rows and may hold NaN. They are zeroed wherever a matmul sums over tokens.

With a decay for each channel, `gpu_channels.py` gives `d * Q`, `d * K`, `D[-1] * K` and `d[-1]` ready-made.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.gated_delta import gpu_parts as parts
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, HALF, Blocks, Decayed, only, publish, span
from pallas_kernels.gated_delta.layout import Runs
from pallas_kernels.hopper import load_along, matmul, store, swizzled, unknown_zero

STAGES = 2


class Stage(NamedTuple):
    """What is fetched for a chunk."""

    queries: Ref
    keys: Ref
    values: Ref
    inverse: Ref
    scores: Ref
    ending_keys: Ref = None  # with a decay for each channel, the keys as decayed to the chunk's end

    @property
    def writing_keys(self) -> Ref:
        return self.keys if self.ending_keys is None else self.ending_keys


class Gates(NamedTuple):
    """A chunk's gates. The first three are spread along each token's matrix row."""

    beta: Array
    so_far: Array | float  # the decay from the chunk's start, unless the queries and keys have had it
    to_end: Array | float
    whole: Array  # the chunk's decay: one number, or spread along each matrix row of the state


class Scratch(NamedTuple):
    """144 KiB of shared memory, or 176 with a decay for each channel."""

    stages: Stage  # [STAGES, CHUNK, ...] each
    state: Ref  # [1, DIM, HALF], rounded, as a matmul's factor
    factor: Ref  # [1, CHUNK, HALF], each of the others in turn
    output: Ref  # not in tiles of 8 tokens, so that a copy may start at any token
    arrived: Ref  # [STAGES] barriers


def scratch(dtype: DTypeLike, by_channel: bool) -> Scratch:
    widths = [DIM, DIM, HALF, CHUNK, CHUNK] + [DIM] * by_channel
    return Scratch(
        Stage(*(swizzled(dtype, STAGES, CHUNK, width) for width in widths)),
        swizzled(dtype, 1, DIM, HALF),
        swizzled(dtype, 1, CHUNK, HALF),
        plgpu.SMEM((CHUNK, HALF), dtype),
        plgpu.Barrier(num_arrivals=len(widths), num_barriers=STAGES),
    )


def kernel(
    number: Array,
    row: Runs,
    head: Array,
    half: Array,
    blocks: Blocks,
    solved: Ref,
    decayed: Decayed | None,
    states: Ref,
    output: Ref,
    scratch: Scratch,
) -> None:
    first_block, end_block = lax.div(row.token, CHUNK), lax.div(row.token + row.count - 1, CHUNK) + 1
    own_state = states.at[row.slot, head, :, span(half, HALF)]
    lanes = span(head * (DIM // HALF) + half, HALF)
    sources = _sources(blocks, solved, decayed, head, lanes)

    def step(block: Array, state: Array) -> Array:
        pl.when(block + 1 < end_block)(lambda: _fetch(sources, block + 1, scratch))
        token, end = jnp.maximum(row.token, block * CHUNK), jnp.minimum(row.token + row.count, (block + 1) * CHUNK)
        beta = parts.load_gate(0, blocks.beta, head, span(block, CHUNK))
        if decayed is None:
            sums = parts.load_gate(0, blocks.sums, head, span(block, CHUNK))
            total = blocks.sums[head, end - 1]
            gates = Gates(beta, jnp.exp(sums), jnp.exp(total - sums), jnp.exp(total))
        else:
            whole = jnp.exp(load_along(0, decayed.totals.at[token, head]))
            gates = Gates(beta, 1.0, 1.0, parts.spread(0, whole, (DIM, HALF)))
        bounds = token - block * CHUNK, end - block * CHUNK
        zero = 0 if decayed is None else unknown_zero(block)
        factors = scratch._replace(state=scratch.state.at[zero], factor=scratch.factor.at[zero])
        result, state = _advance(_await(block, bounds, scratch), bounds, gates, state, factors)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        parts.send_tokens(publish(scratch.output, result), output, lanes, token, end - token)
        return state

    _fetch(sources, first_block, scratch)
    stored = plgpu.load(own_state, layout=plgpu.Layout.WGMMA, optimized=False)
    store(own_state, lax.fori_loop(first_block, end_block, step, parts.starting_state(stored, row.position)))
    plgpu.wait_smem_to_gmem(0)


def _sources(blocks: Blocks, solved: Ref, decayed: Decayed | None, head: Array, lanes: pl.Slice) -> Stage:
    """Returns the array and the lanes that each part of a stage comes from."""
    rest = (blocks.values, lanes), (solved, span(2 * head, CHUNK)), (solved, span(2 * head + 1, CHUNK))
    if decayed is None:
        return Stage((blocks.queries, blocks.key_lanes(head)), (blocks.keys, blocks.key_lanes(head)), *rest)
    queries, keys, ending_keys = ((array, span(head, DIM)) for array in decayed[:3])
    return Stage(queries, keys, *rest, ending_keys)


def _fetch(sources: Stage, block: Array, scratch: Scratch) -> None:
    """The stage is free, since publishing a chunk's output is a fence after all that the chunk read."""
    side = lax.rem(block, STAGES)
    for source, ring in zip(sources, scratch.stages, strict=True):
        if source is not None:
            array, lanes = source
            plgpu.copy_gmem_to_smem(array.at[span(block, CHUNK), lanes], ring.at[side], scratch.arrived.at[side])


def _await(block: Array, bounds: tuple[Array, Array], scratch: Scratch) -> Stage:
    side = lax.rem(block, STAGES)
    plgpu.barrier_wait(scratch.arrived.at[side])
    stage = Stage(*(None if ring is None else ring.at[side] for ring in scratch.stages))

    @pl.when(bounds[1] - bounds[0] < CHUNK)
    def _() -> None:
        publish(stage.writing_keys, only(bounds, stage.writing_keys[...]))

    return stage


def _advance(
    stage: Stage, bounds: tuple[Array, Array], gates: Gates, state: Array, scratch: Scratch
) -> tuple[Array, Array]:
    """Returns a chunk's output and the state after it."""

    def times(left: Ref, right: Array) -> Array:
        return matmul(left, publish(scratch.factor, only(bounds, right)))

    beta, so_far, to_end, whole = gates
    rounded = publish(scratch.state, state)
    error = stage.values[...].astype(jnp.float32) - so_far * matmul(stage.keys, rounded)
    written = times(stage.inverse, beta * error)
    state = whole * state + times(stage.writing_keys.transpose((1, 0)), to_end * written)
    return so_far * matmul(stage.queries, rounded) + times(stage.scores, written), state
