"""The gated delta rule for Hopper GPUs, in Pallas Mosaic GPU. `reference.py` has the equations.

    launch      a thread block takes                 and is bound by
    solve       (chunk, head)                        the inverse, which needs no state      `gpu_solve.py`
    scan        (prompt, head, half of the values)   three dependent matmuls a chunk        `gpu_scan.py`
    recurrent   (run, head, half of the values)      memory, where the run is short         `gpu_recurrent.py`

With a decay for each channel, two launches from `gpu_channels.py` stand for the solve.

The last launch takes all that is no prompt: decodes, drafts, and for batch invariance every token. So no step has a
loop in XLA, where each turn would wait for the host.

A grid does not grow with the most runs that a batch could have. Each thread block takes every n-th real run.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.gated_delta import gpu_channels, gpu_recurrent, gpu_scan, gpu_solve
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, HALF, Blocks, Decayed, factor_dtype
from pallas_kernels.gated_delta.layout import DeltaInputs, Drafts, Runs, compact, fill_blocks, list_chunks, list_prompts
from pallas_kernels.hopper import INTERPRETER

THREAD_BLOCKS = 4096  # the most in a grid: ten times as many as run at once, so that the last wave is a small part
CHUNK_THREAD_BLOCKS = 264  # two for each multiprocessor; a step of decodes alone pays for launching these idle
LEAST_LOG_DECAY = -30.0  # leaves 1e-13 of a state, and keeps running sums small enough to subtract in float32
CAN_BE_INVARIANT = True


def dtypes(*, interpret: bool) -> tuple[str, ...]:
    return ("bfloat16", "float32") if interpret else ("bfloat16",)


@partial(jax.jit, static_argnames=("invariant", "interpret"))  # so that a model's layers share one trace
def advance(
    batch: DeltaInputs, state: Array, rows: Runs, drafts: Drafts | None, invariant: bool, *, interpret: bool
) -> tuple[Array, Array]:
    """Returns the results of `gated_delta`. What a kernel gives for a token that is not its own is undefined."""
    tokens = len(batch.values)
    output = jnp.zeros_like(batch.values)
    done = jnp.zeros_like(rows.count)  # of each row's tokens, in chunks
    if tokens > 1 and not invariant:
        done = jnp.where(rows.count > 1, rows.count, 0)
        chunked, state = _chunked(fill_blocks(batch, CHUNK), state, rows, interpret=interpret)
        in_chunk = rows._replace(count=done).locate(tokens)[2]
        output = jnp.where(in_chunk[:, None, None], chunked[:tokens].reshape(output.shape), output)

    if tokens == 1:  # XLA would fuse the slice that gives its values with the launch, and so hide the state's aliasing
        batch = lax.optimization_barrier(batch)
    kept = rows.count - done
    rest = Runs(rows.slot, rows.token + done, kept if drafts is None else kept + drafts.count, rows.position + done)
    stepped, state = _recurrent(batch, state, *compact(rest.count > 0, (rest, kept)), interpret=interpret)
    return jnp.where(rest.locate(tokens)[2][:, None, None], stepped, output), state


@partial(jax.jit, static_argnames=("most", "invariant", "interpret"))
def fold(batch: DeltaInputs, state: Array, runs: Runs, most: int, invariant: bool, *, interpret: bool) -> Array:
    """Returns the state after some runs. It uses the decodes' kernel, so an accepted draft rounds as a decode does."""
    return _recurrent(batch, state, runs, runs.count, interpret=interpret)[1]


def _recurrent(batch: DeltaInputs, state: Array, runs: Runs, kept: Array, *, interpret: bool) -> tuple[Array, Array]:
    """Takes each run's tokens one at a time, and stores its state after the first `kept` of them."""
    states, shape = jax.new_ref(state), (state.shape[1], DIM // HALF)
    launch = partial(
        _launch, runs=runs, shape=shape, most=THREAD_BLOCKS, params=gpu_recurrent.PARAMS, interpret=interpret
    )
    output = launch("recurrent", gpu_recurrent.kernel, gpu_recurrent.scratch(), batch.values, batch, kept, states)
    return output, jax.freeze(states)


def _chunked(batch: DeltaInputs, state: Array, rows: Runs, *, interpret: bool) -> tuple[Array, Array]:
    """Takes the rows of several tokens, in a batch of whole blocks. The output is `[tokens, heads * 128]`."""
    tokens, heads, _ = batch.values.shape
    queries, keys, values = (array.reshape(tokens, -1) for array in batch[:3])
    dtype, states = batch.values.dtype, jax.new_ref(state)
    blocks = Blocks(queries, keys, values, batch.beta.T)
    chunks, prompts = list_chunks(rows, tokens, CHUNK, aligned=True), list_prompts(rows, tokens)
    by_chunk = partial(_launch, runs=chunks, shape=(heads,), most=CHUNK_THREAD_BLOCKS, interpret=interpret)
    scan = partial(_launch, runs=prompts, shape=(heads, DIM // HALF), most=CHUNK_THREAD_BLOCKS, interpret=interpret)
    # A token's two solved vectors are together as long as its values.
    if batch.by_channel:
        # A span's terms have one sign, so rounding them changes its decay by less than bfloat16's rounding does.
        log_decay = jnp.maximum(batch.log_decay, LEAST_LOG_DECAY).astype(factor_dtype(dtype))
        blocks = blocks._replace(log_decay=log_decay.reshape(tokens, -1))
        scratch = gpu_channels.scratch(dtype)
        solved = by_chunk("solve", gpu_channels.solve, scratch, values, blocks)
        decayed = by_chunk(
            "decay", gpu_channels.decay, scratch, Decayed(values, values, values, batch.log_decay), blocks
        )
    else:
        blocks = blocks._replace(sums=_running_sums(batch.log_decay, rows).T)
        solved = by_chunk("solve", gpu_solve.kernel, gpu_solve.scratch(dtype), values, blocks)
        decayed = None
    output = scan(
        "scan", gpu_scan.kernel, gpu_scan.scratch(dtype, batch.by_channel), values, blocks, solved, decayed, states
    )
    return output, jax.freeze(states)


def _running_sums(log_decay: Array, rows: Runs) -> Array:
    """Sums the log decay within each chunk. A mask keeps a block's rows apart, where subtraction would spread NaN."""
    tokens, heads = log_decay.shape
    index = rows.locate(tokens)[1].reshape(-1, CHUNK, 1, 1)
    back = (jnp.arange(CHUNK)[:, None] - jnp.arange(CHUNK))[..., None]
    terms = jnp.maximum(log_decay, LEAST_LOG_DECAY).reshape(-1, 1, CHUNK, heads)
    return jnp.where((back >= 0) & (back <= index), terms, 0).sum(axis=2).reshape(tokens, heads)


def _launch(
    name: str,
    kernel: Callable[..., None],
    scratch: tuple[Ref, ...],
    like: Any,
    *arguments: object,
    runs: Runs,
    shape: tuple[int, ...],
    most: int,
    params: plgpu.CompilerParams | None = None,
    interpret: bool,
) -> Any:
    """Calls `kernel(run's number, run, *index in shape, *arguments, output, scratch)`, with an output `like` this."""
    stride = min(max(most // math.prod(shape), 1), len(runs.count))
    axes = ("head", "half")[: len(shape)]
    outputs, structure = jax.tree.flatten(like)

    def body(used: Ref, runs: Runs, *references: Ref) -> None:
        first = lax.axis_index("run")
        index = [lax.axis_index(axis) for axis in axes]
        end = used[0]
        inputs = references[: -len(outputs)]
        output = jax.tree.unflatten(structure, references[-len(outputs) :])

        def take_runs(scratch: tuple[Ref, ...]) -> None:
            @pl.loop(first, end, step=stride)
            def _(number: Array) -> None:
                kernel(number, Runs(*(values[number] for values in runs)), *index, *inputs, output, scratch)

        # Allocating under the condition makes an idle thread block cheap in the interpreter too.
        pl.when(first < end)(lambda: pl.run_scoped(take_runs, scratch))

    results = plgpu.kernel(
        body,
        out_type=tuple(jax.ShapeDtypeStruct(output.shape, output.dtype) for output in outputs),
        grid=(stride, *shape),
        grid_names=("run", *axes),
        compiler_params=params,
        kernel_name=f"gated_delta_{name}",
        interpret=INTERPRETER if interpret else None,
    )(runs.used[None], runs, *arguments)
    return jax.tree.unflatten(structure, results)
