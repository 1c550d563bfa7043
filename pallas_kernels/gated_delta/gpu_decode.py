"""The GPU kernel for decodes. Half of a head's state passes through shared memory to registers, and back.

             64 values
key, query   [ state ]    128 lines, dealt among the warps, so a sum over them crosses warps
             [ value ]
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gated_delta.gpu_parts import (
    DIM,
    HALF,
    Ref,
    load_along,
    publish,
    span,
    spread,
    starting_state,
    swizzled,
)
from pallas_kernels.gated_delta.layout import Runs, Tokens

SHAPE = DIM, HALF


class Scratch(NamedTuple):
    state: Ref
    arrived: Ref


def scratch() -> Scratch:
    return Scratch(swizzled(jnp.float32, *SHAPE), plgpu.Barrier())


def kernel(
    number: Array, run: Runs, head: Array, half: Array, own: Tokens, places: Ref, output: Ref, scratch: Scratch
) -> None:
    place, lanes = places.at[run.slot, head, :, span(half, HALF)], (number, head, span(half, HALF))
    plgpu.copy_gmem_to_smem(place, scratch.state, scratch.arrived)
    key_head = lax.div(head, own.values.shape[1] // own.keys.shape[1])
    query, key = (spread(0, load_along(0, ref.at[number, key_head]), SHAPE) for ref in (own.queries, own.keys))
    value = load_along(1, own.values.at[lanes])
    decay, beta = jnp.exp(own.log_decay[number, head]), own.beta[number, head]

    plgpu.barrier_wait(scratch.arrived)
    state = decay * starting_state(plgpu.load(scratch.state, layout=plgpu.Layout.WGMMA), run.position)
    state += key * spread(1, beta * (value - (key * state).sum(axis=0)), SHAPE)
    plgpu.copy_smem_to_gmem(publish(scratch.state, state), place)
    output[lanes] = (query * state).sum(axis=0)
    plgpu.wait_smem_to_gmem(0)
