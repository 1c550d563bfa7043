"""The grouped matmul for TPUs: JAX's megablox kernel, and one on the same grid for the 8-bit weights that it refuses.

The grid is (block of outputs, visit, block of inputs). A visit is one group's part of one tile of rows:

    tiles     | 0               | 1               | 2               |
    groups    | A     | C                 | D             | padding |
    visits    | 0     | 1       | 2       | 3     | 4     |

A tile's results stay in VMEM between its visits, and each visit changes only its own group's rows.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, make_group_metadata
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.grouped_matmul.layout import Form, GroupedWeights, finish_rows, pad_rows, quantize_rows, round_up

LANES = 128
FEWEST_ROWS, USUAL_ROWS, MOST_ROWS = 32, 128, 256  # in a tile; 8-bit values are stored 32 rows together
MOST_INPUTS, MOST_OUTPUTS = 2048, 1024  # in a block
# Of a block of weights. With these sizes, megablox's buffers fit the 16 MiB of VMEM that a kernel gets by default.
BLOCK_BYTES = 2 << 20
WIDENING_VMEM_BYTES = 32 << 20
INTERPRETER = pltpu.InterpretParams(detect_races=True)


class Tiling(NamedTuple):
    """The sizes of a step of the grid, in megablox's order."""

    rows: int
    inputs: int
    outputs: int


def unsupported(inputs: int, outputs: int, dtype: DTypeLike, interpret: bool) -> str | None:
    if (name := jnp.dtype(dtype).name) not in ("bfloat16", "float32"):
        return f"needs bfloat16 or float32, not {name}"
    for axis, size, most in ("inputs", inputs, MOST_INPUTS), ("outputs", outputs, MOST_OUTPUTS):
        if size % LANES and size > most:
            return f"needs at most {most} {axis} or a multiple of {LANES}, not {size}"
    return None


@partial(jax.jit, static_argnames="form")  # so that a model's layers share one trace
def multiply(
    x: Array, matrices: GroupedWeights, offsets: Array, peaks: Array | None, bias: Array | None, form: Form
) -> Array:
    weights, scales = matrices
    tiling = choose_tiling(len(x), weights, form)
    length = round_up(len(x), tiling.rows)
    rows, row_scales = jax.tree.map(partial(pad_rows, length=length), quantize_rows(x, weights, peaks, form.method))
    # A row of padding is added if need be, so that the grid is not empty.
    sizes = jnp.diff(offsets).at[0].add(offsets[-1] == 0)

    # XLA stores an array with its last two axes swapped if that spares it padding. Following suit spares a copy.
    inputs_last = weights.shape[2] % LANES == 0 or weights.shape[1] % LANES != 0
    weights = weights if inputs_last else weights.swapaxes(1, 2)
    interpret: Any = INTERPRETER if form.interpret else False
    with jax.named_scope("grouped_matmul"):
        if scales is None:
            y = gmm(rows, weights, sizes, x.dtype, tiling, transpose_rhs=inputs_last, interpret=interpret)
        else:
            y = _quantized_gmm(rows, row_scales, weights, scales, sizes, x.dtype, tiling, inputs_last, interpret)
    return finish_rows(y[: len(x)], bias, offsets, form)


def choose_tiling(rows: int, weights: Array, form: Form) -> Tiling:
    """A block takes all the inputs if it can, since a group's next visit then needs no new weights."""
    _, outputs, inputs = weights.shape
    fitting = min(MOST_ROWS if form.usual > USUAL_ROWS else USUAL_ROWS, round_up(rows, FEWEST_ROWS))
    depth = _block_size(inputs, MOST_INPUTS)
    width = _block_size(outputs, min(BLOCK_BYTES // (depth * weights.itemsize), MOST_OUTPUTS))
    return Tiling(USUAL_ROWS if form.method.invariant else fitting, depth, width)


def _block_size(size: int, most: int) -> int:
    """Returns the largest divisor of `size` that is whole lanes and at most `most`, or else all of it."""
    return max((block for block in range(LANES, most + 1, LANES) if size % block == 0), default=size)


def _quantized_gmm(
    rows: Array,
    row_scales: Array | None,
    weights: Array,
    scales: Array,
    sizes: Array,
    dtype: DTypeLike,
    tiling: Tiling,
    inputs_last: bool,
    interpret: Any,
) -> Array:
    """Does what megablox's `gmm` does, with scales for the weights and, if they have 8 bits too, for the rows."""
    length, inputs = rows.shape
    groups, *_, outputs = scales.shape
    tile, depth, width = tiling
    has_blocks = scales.ndim == 3
    scales = scales.reshape(groups, inputs // depth, -1, outputs) if has_blocks else scales[:, None]
    schedule, visits = make_group_metadata(
        group_sizes=sizes,
        m=length,
        tm=tile,
        start_group=jnp.int32(0),
        num_nonzero_groups=groups,
        visit_empty_groups=False,
    )

    def spec(**axes: int | None) -> pl.BlockSpec:
        """Returns a block with these sizes, whose index on each axis follows from the axis's name."""

        def index_map(column: Array, visit: Array, step: Array, _: Ref, group_of: Ref, tile_of: Ref) -> tuple[Any, ...]:
            indices = {"group": group_of[visit], "rows": tile_of[visit], "inputs": step, "outputs": column, "one": 0}
            return tuple(indices[axis] for axis in axes)

        return pl.BlockSpec(tuple(axes.values()), index_map)

    in_specs = [
        spec(rows=tile, inputs=depth),
        None if row_scales is None else spec(rows=tile, one=1),
        spec(group=None, outputs=width, inputs=depth) if inputs_last else spec(group=None, inputs=depth, outputs=width),
        spec(group=None, **({"inputs": None} if has_blocks else {}), one=scales.shape[-2], outputs=width),
    ]
    moved = (rows.nbytes * outputs // width) + min(groups, length) * inputs * outputs
    return pl.pallas_call(
        partial(_quantized_kernel, inputs_last, has_blocks),
        out_shape=jax.ShapeDtypeStruct((length, outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(schedule),
            grid=(outputs // width, visits, inputs // depth),
            in_specs=in_specs,
            out_specs=spec(rows=tile, outputs=width),
            scratch_shapes=[pltpu.VMEM((tile, width), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary"), vmem_limit_bytes=WIDENING_VMEM_BYTES
        ),
        cost_estimate=pl.CostEstimate(flops=2 * length * inputs * outputs, transcendentals=0, bytes_accessed=moved),
        name="grouped_matmul",
        interpret=interpret,
    )(*schedule, rows, row_scales, weights, scales)


def _quantized_kernel(
    inputs_last: bool, has_blocks: bool, offsets: Ref, group_of: Ref, tile_of: Ref, *blocks: Ref
) -> None:
    """8-bit values are widened, which is exact, since no 8-bit matmul is common to all TPUs."""
    rows, row_scales, weights, scales, output, sums = blocks
    visit, step = pl.program_id(1), pl.program_id(2)

    def widened(values: Array) -> Array:
        return values if values.dtype == output.dtype else values.astype(jnp.float32).astype(output.dtype)

    @pl.when(step == 0)
    def _() -> None:
        sums[...] = jnp.zeros(sums.shape, jnp.float32)

    contracted = (((1,), (int(inputs_last),)), ((), ()))
    side = rows.shape[1] // scales.shape[0]
    for block in range(scales.shape[0]):
        inputs = slice(block * side, (block + 1) * side)
        operands = widened(rows[:, inputs]), widened(weights[:, inputs] if inputs_last else weights[inputs])
        part = lax.dot_general(*operands, contracted, preferred_element_type=jnp.float32)
        sums[...] += part * scales[block : block + 1] if has_blocks else part

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        group = group_of[visit]
        row = tile_of[visit] * sums.shape[0] + lax.broadcasted_iota(jnp.int32, sums.shape, 0)
        own = (row >= offsets[group]) & (row < offsets[group + 1])
        scaled = sums[...] if row_scales is None else sums[...] * row_scales[...]
        scaled = scaled if has_blocks else scaled * scales[...]
        output[...] = jnp.where(own, scaled, output[...].astype(jnp.float32)).astype(output.dtype)
