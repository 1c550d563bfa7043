"""The GPU kernel that takes a run's tokens one at a time, through half of a head's state held in registers.

             64 values
key, query   [ state ]    128 matrix rows, dealt among the warps, so a sum over them crosses warps
             [ value ]

    the run    | kept tokens | drafts |
    the state  ^ read        ^ written, unless no token is kept

Every token goes through the one body of one loop, so its bits do not depend on where its run began.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.gated_delta.gpu_parts import DIM, HALF, publish, span, spread, starting_state
from pallas_kernels.gated_delta.layout import DeltaInputs, Runs
from pallas_kernels.hopper import load_along, store, swizzled

SHAPE = DIM, HALF
# Room for all of a thread's partial sums, so that the warps exchange them in one round and not in four.
PARAMS = plgpu.CompilerParams(reduction_scratch_bytes=8192)


class Scratch(NamedTuple):
    state: Ref
    arrived: Ref


def scratch() -> Scratch:
    return Scratch(swizzled(jnp.float32, *SHAPE), plgpu.Barrier())


def kernel(
    number: Array,
    run: Runs,
    head: Array,
    half: Array,
    batch: DeltaInputs,
    kept: Ref,
    states: Ref,
    output: Ref,
    scratch: Scratch,
) -> None:
    lanes = span(half, HALF)
    own_state = states.at[run.slot, head, :, lanes]
    key_head = lax.div(head, batch.values.shape[1] // batch.keys.shape[1])
    end = run.token + run.count
    last_kept = run.token + kept[number] - 1

    def fetch(token: Array) -> DeltaInputs:
        return DeltaInputs(
            load_along(0, batch.queries.at[token, key_head]),
            load_along(0, batch.keys.at[token, key_head]),
            load_along(1, batch.values.at[token, head, lanes]),
            load_along(0, batch.log_decay.at[token, head]) if batch.by_channel else batch.log_decay[token, head],
            batch.beta[token, head],
        )

    def step(token: Array, carry: tuple[Array, DeltaInputs]) -> tuple[Array, DeltaInputs]:
        state, own = carry
        state = _update(state, own)
        following = fetch(jnp.minimum(token + 1, end - 1))  # it arrives while the query is answered

        @pl.when(token == last_kept)
        def _() -> None:
            plgpu.copy_smem_to_gmem(publish(scratch.state, state), own_state)

        query = spread(0, own.queries.astype(jnp.float32), SHAPE)
        store(output.at[token, head, lanes], (query * state).sum(axis=0).astype(output.dtype))
        return state, following

    plgpu.copy_gmem_to_smem(own_state, scratch.state, scratch.arrived)
    first = fetch(run.token)
    plgpu.barrier_wait(scratch.arrived)
    state = starting_state(plgpu.load(scratch.state, layout=plgpu.Layout.WGMMA), run.position)
    lax.fori_loop(run.token, end, step, (state, first))
    # The next run's copy overwrites the buffer, so it must follow the threads' reads as well as the copy out.
    plgpu.commit_smem()
    plgpu.wait_smem_to_gmem(0)


def _update(state: Array, own: DeltaInputs) -> Array:
    key = spread(0, own.keys.astype(jnp.float32), SHAPE)
    decay = jnp.exp(own.log_decay)
    state = (spread(0, decay, SHAPE) if own.by_channel else decay) * state
    error = own.values.astype(jnp.float32) - (key * state).sum(axis=0)
    return state + key * spread(1, own.beta * error, SHAPE)
