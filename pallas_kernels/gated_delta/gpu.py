"""The gated delta rule for Hopper GPUs, in Pallas Mosaic GPU. `reference.py` has the equations.

    launch   a thread block takes                 and is bound by
    decode   (decode, head, half of the values)   memory                                    `gpu_decode.py`
    solve    (chunk, head)                        the inverse, which needs no state         `gpu_solve.py`
    scan     (prompt, head, half of the values)   three dependent matmuls a chunk           `gpu_scan.py`

A grid does not grow with the most runs that a batch could have. Each thread block takes every n-th real run.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gated_delta import gpu_decode, gpu_scan, gpu_solve
from pallas_kernels.gated_delta.gpu_parts import CHUNK, DIM, HALF, Blocks, Ref
from pallas_kernels.gated_delta.layout import Runs, Tokens, list_chunks, list_prompts
from pallas_kernels.paged_attention.layout import Rows, expand

THREAD_BLOCKS = 2048  # the most in a grid: a few times as many as run at once
SCAN_THREAD_BLOCKS = 264  # one of these fills a multiprocessor's shared memory
LEAST_LOG_DECAY = -30.0  # leaves 1e-13 of a state, and keeps running sums small enough to subtract in float32
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)


def dtypes(*, interpret: bool) -> tuple[str, ...]:
    return ("bfloat16", "float32") if interpret else ("bfloat16",)


def recurrent(own: Tokens, state: Array, runs: Runs, *, interpret: bool) -> tuple[Array, Array]:
    """Take one token for each run."""
    places, shape = jax.new_ref(state), (state.shape[1], DIM // HALF)
    launch = partial(_launch, runs=runs, shape=shape, most=THREAD_BLOCKS, interpret=interpret)
    output = launch("decode", gpu_decode.kernel, gpu_decode.scratch(), own.values, own, places)
    return output, jax.freeze(places)


def chunked(batch: Tokens, state: Array, rows: Rows, *, interpret: bool) -> tuple[Array, Array]:
    """Take the rows of several tokens, in a batch of whole blocks. The output is `[tokens, heads * 128]`."""
    tokens, heads, _ = batch.values.shape
    queries, keys, values = (array.reshape(tokens, -1) for array in batch[:3])
    blocks = Blocks(queries, keys, values, _running_sums(batch.log_decay, rows).T, batch.beta.T)
    dtype, places = batch.values.dtype, jax.new_ref(state)
    chunks, prompts = list_chunks(rows, tokens, CHUNK, aligned=True), list_prompts(rows, tokens)
    solve = partial(_launch, runs=chunks, shape=(heads,), most=THREAD_BLOCKS, interpret=interpret)
    scan = partial(_launch, runs=prompts, shape=(heads, DIM // HALF), most=SCAN_THREAD_BLOCKS, interpret=interpret)
    # A token's two solved lines are as long as its values.
    solved = solve("solve", gpu_solve.kernel, gpu_solve.scratch(dtype), blocks.values, blocks)
    output = scan("scan", gpu_scan.kernel, gpu_scan.scratch(dtype), blocks.values, blocks, solved, places)
    return output, jax.freeze(places)


def _running_sums(log_decay: Array, rows: Rows) -> Array:
    """Each chunk's own. A mask keeps the rows of a block apart, where a subtraction would spread NaN."""
    tokens, heads = log_decay.shape
    index = expand(rows.count, jnp.arange(tokens))[1].reshape(-1, CHUNK, 1, 1)
    back = (jnp.arange(CHUNK)[:, None] - jnp.arange(CHUNK))[..., None]
    terms = jnp.maximum(log_decay, LEAST_LOG_DECAY).reshape(-1, 1, CHUNK, heads)
    return jnp.where((back >= 0) & (back <= index), terms, 0).sum(axis=2).reshape(tokens, heads)


def _launch(
    name: str,
    kernel: Callable[..., None],
    scratch: tuple[Ref, ...],
    like: Array,
    *arguments: object,
    runs: Runs,
    shape: tuple[int, ...],
    most: int,
    interpret: bool,
) -> Array:
    """Call `kernel(run's number, run, *index in shape, *arguments, output, scratch)`. The output is `like` an array."""
    stride = min(max(most // math.prod(shape), 1), len(runs.count))
    axes = ("head", "half")[: len(shape)]

    def body(used: Ref, runs: Runs, *references: Ref) -> None:
        first, index, end = lax.axis_index("run"), [lax.axis_index(axis) for axis in axes], used[0]

        def take_runs(scratch: tuple[Ref, ...]) -> None:
            @pl.loop(first, end, step=stride)
            def _(number: Array) -> None:
                kernel(number, Runs(*(values[number] for values in runs)), *index, *references, scratch)

        # Allocating under the condition makes an idle thread block cheap in the interpreter too.
        pl.when(first < end)(lambda: pl.run_scoped(take_runs, scratch))

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(like.shape, like.dtype),
        grid=(stride, *shape),
        grid_names=("run", *axes),
        kernel_name=f"gated_delta_{name}",
        interpret=INTERPRETER if interpret else None,
    )(runs.used[None], runs, *arguments)
