"""The gated delta rule for TPUs, in Pallas Mosaic. `reference.py` has the equations.

Each form is one launch over a grid of (a few heads, run), which ends at the last real run. Pallas's pipeline makes the
copies, and moves a block only when its index changes:

    run        0       1       2       3       4
    tokens   | block 0       | block 1               |    [128, heads * 128]; a chunk changes only its own outputs
    state    | row A | row B         | row C | row D |    [heads, 128, 128]; it stays in VMEM between a row's chunks

A decode is vector arithmetic in float32, and waits on memory. A chunk is matmuls of 128 by 128 in the model's dtype,
with float32 sums. Its block's other tokens belong to other rows, and are zeroed as they are read. Drafts take the
XLA version, since a TPU runs its loops without the host.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.gated_delta import channels, reference
from pallas_kernels.gated_delta.layout import DeltaInputs, Drafts, Runs, fill_blocks, list_chunks, list_decodes

CHUNK = DIM = 128  # the stages count on every matrix being this square
DECODE_HEADS, CHUNK_HEADS = 16, 4  # the most in a step; their buffers take about 4 and 3 MiB of VMEM
VMEM_BYTES = 32 << 20
CAN_BE_INVARIANT = False


class Step(NamedTuple):
    """The heads that one step of the grid takes."""

    heads: int
    key_heads: int
    shared_by: int  # steps that have the same key heads
    by_channel: bool  # whether the log decay is laid out as the values are, and not as beta is

    def heads_of(self, key_head: int) -> range:
        group = self.heads // self.key_heads
        return range(key_head * group, (key_head + 1) * group)


class Decays(NamedTuple):
    """How much of the state is left across parts of a chunk."""

    between: Array  # [i, j] from after token j to after token i; 0 where j is later
    so_far: Array  # [i, 1] from the start to after token i
    to_end: Array  # [j, 1] from after token j


def dtypes(*, interpret: bool) -> tuple[str, ...]:
    return "bfloat16", "float32"


@partial(jax.jit, static_argnames=("invariant", "interpret"))  # so that a model's layers share one trace
def advance(
    batch: DeltaInputs, state: Array, rows: Runs, drafts: Drafts | None, invariant: bool, *, interpret: bool
) -> tuple[Array, Array]:
    """Returns the results of `gated_delta`. What a kernel gives for a token that is not its own is undefined."""
    tokens = len(batch.values)
    decodes = list_decodes(rows, tokens)
    own = DeltaInputs(*(array[decodes.token].astype(jnp.float32) for array in batch))
    decoded, state = _recurrent(own, state, decodes, interpret=interpret)
    number, _, is_decode = decodes.locate(tokens)
    output = jnp.where(is_decode[:, None, None], decoded[number].astype(batch.values.dtype), 0)
    if tokens > 1:
        chunked, state = _chunked(fill_blocks(batch, CHUNK), state, rows, interpret=interpret)
        in_chunk = rows.locate(tokens)[2] & ~is_decode
        output = jnp.where(in_chunk[:, None, None], chunked[:tokens].reshape(output.shape), output)
    return reference.preview(batch, output, state, rows, drafts, invariant)


def fold(batch: DeltaInputs, state: Array, runs: Runs, most: int, invariant: bool, *, interpret: bool) -> Array:
    return reference.fold(batch, state, runs, most, invariant)


def _recurrent(own: DeltaInputs, state: Array, runs: Runs, *, interpret: bool) -> tuple[Array, Array]:
    """Takes one token for each run. Runs lie on an untiled axis, and a head's gates are spread over the lanes."""
    step, shape = _step(own, DECODE_HEADS), own.values.shape
    gates = [jnp.broadcast_to(gate.reshape(*shape[:2], -1), shape) for gate in (own.log_decay, own.beta)]
    by_key_head = pl.BlockSpec((None, None, step.key_heads, DIM), lambda part, run, _: (run, _key(step, part), 0, 0))
    by_head = pl.BlockSpec((None, None, step.heads, DIM), lambda part, run, _: (run, part, 0, 0))
    specs = [by_key_head] * 2 + [by_head] * 3
    arrays = [
        array.reshape(len(array), -1, *spec.block_shape[2:])  # type: ignore[index]
        for array, spec in zip([*own[:3], *gates], specs, strict=True)
    ]
    cost = _estimate_cost(own, len(runs.count), flops=7 * DIM * DIM, transcendentals=DIM)
    output, state = _launch(_recurrent_kernel, step, runs, DeltaInputs(*arrays), specs, state, cost, interpret)
    return output.reshape(shape), state


def _chunked(batch: DeltaInputs, state: Array, rows: Runs, *, interpret: bool) -> tuple[Array, Array]:
    """Takes the rows of several tokens, in a batch of whole blocks. The output is `[tokens, heads * 128]`."""
    step, tokens = _step(batch, CHUNK_HEADS), len(batch.values)

    def block(run: Array, runs: Runs) -> Array:
        return lax.div(runs.token[run], CHUNK)

    by_key_head = pl.BlockSpec((CHUNK, step.key_heads * DIM), lambda part, *run: (block(*run), _key(step, part)))
    by_head = pl.BlockSpec((CHUNK, step.heads * DIM), lambda part, *run: (block(*run), part))
    by_gate = pl.BlockSpec((None, step.heads, CHUNK), lambda part, *run: (part, 0, block(*run)))
    arrays = DeltaInputs(
        *(array.reshape(tokens, -1) if array.ndim == 3 else array.T.reshape(-1, step.heads, tokens) for array in batch)
    )
    runs = list_chunks(rows, tokens, CHUNK, aligned=True)
    specs = [by_key_head, by_key_head, by_head, by_head if step.by_channel else by_gate, by_gate]
    matmuls, decays = (40, 9) if step.by_channel else (20, 1)
    cost = _estimate_cost(batch, tokens // CHUNK, flops=matmuls * 2 * DIM**3, transcendentals=decays * CHUNK * CHUNK)
    return _launch(
        _channels_kernel if step.by_channel else _chunked_kernel, step, runs, arrays, specs, state, cost, interpret
    )


def _step(batch: DeltaInputs, most: int) -> Step:
    """Chooses the heads of a step: whole groups of them, or else an even part of one."""
    heads = batch.values.shape[1]
    group = heads // batch.keys.shape[1]
    size = max(n for n in range(1, most + 1) if heads % n == 0 and (n % group == 0 or group % n == 0))
    return Step(size, max(size // group, 1), max(group // size, 1), batch.by_channel)


def _key(step: Step, part: Array) -> Array:
    return lax.div(part, step.shared_by)


def _estimate_cost(batch: DeltaInputs, runs: int, *, flops: int, transcendentals: int) -> pl.CostEstimate:
    """Prices a full batch from the counts for one head of one run, since rows are not known at compile time."""
    turns = runs * batch.values.shape[1]
    moved = sum(array.nbytes for array in (*batch, batch.values)) + turns * 2 * DIM * DIM * 4
    return pl.CostEstimate(flops=turns * flops, transcendentals=turns * transcendentals, bytes_accessed=moved)


def _launch(
    body: Callable[[Step, Runs, DeltaInputs, Ref, Ref], None],
    step: Step,
    runs: Runs,
    arrays: DeltaInputs,
    specs: list[pl.BlockSpec],
    state: Array,
    cost: pl.CostEstimate,
    interpret: bool,
) -> tuple[Array, Array]:
    """The output is laid out as the values are. With no run at all, one unused run puts slot 0 back as it was."""
    state_spec = pl.BlockSpec((None, step.heads, DIM, DIM), lambda part, run, runs: (runs.slot[run], part, 0, 0))
    output, state = pl.pallas_call(
        partial(_kernel, body, step),
        out_shape=[jax.ShapeDtypeStruct(result.shape, result.dtype) for result in (arrays.values, state)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(state.shape[1] // step.heads, jnp.maximum(runs.used, 1)),
            in_specs=[DeltaInputs(*specs), state_spec],  # type: ignore[arg-type]
            out_specs=[specs[2], state_spec],
        ),
        input_output_aliases={len(runs) + len(arrays): 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_BYTES
        ),
        cost_estimate=cost,
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name=f"gated_delta{body.__name__.removesuffix('_kernel')}",
    )(runs, arrays, state)
    return output, state


def _kernel(
    body: Callable[[Step, Runs, DeltaInputs, Ref, Ref], None],
    step: Step,
    runs: Runs,
    own: DeltaInputs,
    stored: Ref,
    output: Ref,
    state: Ref,
) -> None:
    """Brings a row's state to the buffer that goes back to HBM, where `body` updates it."""
    number = pl.program_id(1)
    run = Runs(*(values[number] for values in runs))
    new_row = (number == 0) | (runs.slot[jnp.maximum(number - 1, 0)] != run.slot)
    from_zeros = (run.position == 0) & (run.count > 0)

    @pl.when(from_zeros)
    def _() -> None:
        state[...] = jnp.zeros(state.shape, state.dtype)

    @pl.when(new_row & jnp.logical_not(from_zeros))
    def _() -> None:
        state[...] = stored[...]

    pl.when(run.count > 0)(lambda: body(step, run, own, output, state))


def _recurrent_kernel(step: Step, run: Runs, own: DeltaInputs, output: Ref, state: Ref) -> None:
    for key_head in range(step.key_heads):
        query, key = (_upright(ref[pl.ds(key_head, 1), :]) for ref in own[:2])
        for head in step.heads_of(key_head):
            value, log_decay, beta = (ref[pl.ds(head, 1), :] for ref in own[2:])
            decay = jnp.exp(log_decay)
            decayed = state[head] * (_upright(decay) if step.by_channel else decay)
            after = decayed + key * (beta * (value - (key * decayed).sum(axis=0, keepdims=True)))
            state[head] = after
            output[pl.ds(head, 1), :] = (query * after).sum(axis=0, keepdims=True)


def _chunked_kernel(step: Step, run: Runs, own: DeltaInputs, output: Ref, state: Ref) -> None:
    matmul = partial(_matmul, output.dtype)
    inside, inside_lanes = _inside(run)
    read = partial(_read, inside)
    for key_head in range(step.key_heads):
        queries, keys = read(own.queries, key_head), read(own.keys, key_head)
        turned = keys.T
        scores, overlap = matmul(queries, turned), matmul(keys, turned)
        for head in step.heads_of(key_head):
            log_decay, beta = (jnp.where(inside_lanes, ref[pl.ds(head, 1), :], 0.0) for ref in own[3:])
            decays, beta, before = _decays(log_decay), _upright(beta), state[head]
            inverse = reference.invert(beta * decays.between * overlap, _iota(0), _iota(1), matmul)
            written = matmul(inverse, beta * (read(own.values, head) - decays.so_far * matmul(keys, before)))
            # For every token, the decays up to it and after it multiply to the whole chunk's.
            state[head] = decays.so_far * decays.to_end * before + matmul(turned, decays.to_end * written)
            _store(
                output, head, inside, decays.so_far * matmul(queries, before) + matmul(decays.between * scores, written)
            )


def _channels_kernel(step: Step, run: Runs, own: DeltaInputs, output: Ref, state: Ref) -> None:
    """Takes a chunk that has a decay for each channel. The queries and keys are decayed before every product."""
    matmul = partial(_matmul, output.dtype)
    exact = partial(_matmul, jnp.float32)
    inside, inside_lanes = _inside(run)
    read = partial(_read, inside)
    for key_head in range(step.key_heads):
        queries, keys = read(own.queries, key_head), read(own.keys, key_head)
        for head in step.heads_of(key_head):
            log_decay = read(own.log_decay, head)
            beta = _upright(jnp.where(inside_lanes, own.beta[pl.ds(head, 1), :], 0.0))
            before = state[head]
            scores, overlap = channels.decayed_products(queries, keys, log_decay, _iota(0), _iota(1), exact, matmul)
            so_far, to_end = channels.decays_to_the_ends(log_decay, _iota(0), _iota(1), exact)
            inverse = reference.invert(beta * overlap, _iota(0), _iota(1), matmul)
            written = matmul(inverse, beta * (read(own.values, head) - matmul(so_far * keys, before)))
            whole = _upright(jnp.exp(log_decay.sum(axis=0, keepdims=True)))
            state[head] = whole * before + matmul((to_end * keys).T, written)
            _store(output, head, inside, matmul(so_far * queries, before) + matmul(scores, written))


def _inside(run: Runs) -> list[Array]:
    """Returns which of a block's tokens are the chunk's, as `[128, 128]` by matrix row and as `[1, 128]`."""
    first = lax.rem(run.token, CHUNK)
    return [(token >= first) & (token < first + run.count) for token in (_iota(0), _iota(1, height=1))]


def _read(inside: Array, ref: Ref, head: int) -> Array:
    return jnp.where(inside, ref[:, pl.ds(head * DIM, DIM)].astype(jnp.float32), 0.0)


def _decays(log_decay: Array) -> Decays:
    """Each span is summed by itself. A difference of running sums would lose small decays that follow a large one."""
    matrix_row, column = _iota(0), _iota(1)
    so_far, to_end = jnp.where(column <= matrix_row, log_decay, 0.0), jnp.where(column > matrix_row, log_decay, 0.0)
    spans = _matmul(jnp.float32, so_far, jnp.where(matrix_row > column, 1.0, 0.0))
    return Decays(
        jnp.where(column <= matrix_row, jnp.exp(spans), 0.0),
        jnp.exp(so_far.sum(axis=1, keepdims=True)),
        jnp.exp(to_end.sum(axis=1, keepdims=True)),
    )


def _store(output: Ref, head: int, inside: Array, values: Array) -> None:
    lanes = pl.ds(head * DIM, DIM)
    output[:, lanes] = jnp.where(inside, values, output[:, lanes].astype(jnp.float32)).astype(output.dtype)


def _upright(vector: Array) -> Array:
    """Turns `[1, 128]` into `[128, 1]`."""
    return jnp.where(_iota(0) == _iota(1), vector, 0.0).sum(axis=1, keepdims=True)


def _matmul(dtype: DTypeLike, left: Array, right: Array) -> Array:
    # By default the matrix unit rounds float32 to bfloat16, and Mosaic refuses a higher precision for bfloat16.
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(left.astype(dtype), right.astype(dtype), precision=precision, preferred_element_type=jnp.float32)


def _iota(axis: int, height: int = DIM) -> Array:
    return lax.broadcasted_iota(jnp.int32, (height, DIM), axis)
