"""The grouped matmul for TPUs: JAX's megablox, and two kernels on its grid for quantized weights, which it refuses.

The grid is (block of outputs, visit, block of inputs). A visit is one group's part of one tile of rows:

    tiles     | 0               | 1               | 2               |
    groups    | A     | C                 | D             | padding |
    visits    | 0     | 1       | 2       | 3     | 4     |

A tile's results stay in VMEM between its visits, and each visit changes only its own group's rows. With 4-bit
weights, one block has all the inputs.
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

from pallas_kernels import Ref, round_up
from pallas_kernels.four_bit import Packed
from pallas_kernels.four_bit import tpu as four_bit
from pallas_kernels.grouped_matmul.layout import Form, GroupedWeights, finish_rows, pad_rows, quantize_rows
from pallas_kernels.tpu import INTERPRETER, LANES, unsupported_type

FEWEST_ROWS, USUAL_ROWS, MOST_ROWS = 32, 128, 256  # in a tile; 8-bit values are stored 32 rows together
MOST_INPUTS, MOST_OUTPUTS = 2048, 1024  # in a block
MOST_UNDIVIDED_INPUTS = 3072  # in one that takes them all, since no number of whole lanes divides them
# Of a block of weights. With these sizes, megablox's buffers fit the 16 MiB of VMEM that a kernel gets by default.
BLOCK_BYTES = 2 << 20
WIDENING_VMEM_BYTES = 32 << 20


class Tiling(NamedTuple):
    """The sizes of a step of the grid, in megablox's order."""

    rows: int
    inputs: int
    outputs: int


def unsupported(inputs: int, outputs: int, dtype: DTypeLike, interpret: bool) -> str | None:
    if reason := unsupported_type(dtype):
        return reason
    if inputs % LANES and inputs > MOST_UNDIVIDED_INPUTS:
        return f"needs at most {MOST_UNDIVIDED_INPUTS} inputs or a multiple of {LANES}, not {inputs}"
    return None


@partial(jax.jit, static_argnames="form")  # so that a model's layers share one trace
def multiply(
    x: Array, matrices: GroupedWeights, offsets: Array, peaks: Array | None, bias: Array | None, form: Form
) -> Array:
    weights, scales = matrices
    # A row of padding is added if need be, so that the grid is not empty.
    sizes = jnp.diff(offsets).at[0].add(offsets[-1] == 0)
    interpret: Any = INTERPRETER if form.interpret else False
    if isinstance(weights, Packed):
        tile = four_bit.choose_tile(x, _tile_rows(len(x), form))
        return finish_rows(_packed_gmm(x, weights, sizes, tile, interpret)[: len(x)], bias, offsets, form)

    tiling = choose_tiling(len(x), weights, form)
    length = round_up(len(x), tiling.rows)
    rows, row_scales = jax.tree.map(partial(pad_rows, length=length), quantize_rows(x, weights, peaks, form.method))
    # XLA stores an array with its last two axes swapped if that spares it padding. Following suit spares a copy.
    inputs_last = weights.shape[2] % LANES == 0 or weights.shape[1] % LANES != 0
    weights = weights if inputs_last else weights.swapaxes(1, 2)
    with jax.named_scope("grouped_matmul"):
        if scales is None:
            y = gmm(rows, weights, sizes, x.dtype, tiling, transpose_rhs=inputs_last, interpret=interpret)
        else:
            y = _quantized_gmm(rows, row_scales, weights, scales, sizes, x.dtype, tiling, inputs_last, interpret)
    return finish_rows(y[: len(x)], bias, offsets, form)


def choose_tiling(rows: int, weights: Array, form: Form) -> Tiling:
    """A block takes all the inputs if it can, since a group's next visit then needs no new weights."""
    _, outputs, inputs = weights.shape
    depth = _block_size(inputs, MOST_INPUTS) or inputs
    most = min(BLOCK_BYTES // (depth * weights.itemsize * LANES) * LANES, MOST_OUTPUTS)
    return Tiling(_tile_rows(rows, form), depth, _block_size(outputs, most) or min(outputs, most))


def _tile_rows(rows: int, form: Form) -> int:
    fitting = min(MOST_ROWS if form.usual > USUAL_ROWS else USUAL_ROWS, round_up(rows, FEWEST_ROWS))
    return USUAL_ROWS if form.method.invariant else fitting


def _block_size(size: int, most: int) -> int | None:
    """Returns the largest divisor of `size` that is whole lanes and at most `most`, if it has one."""
    return max((block for block in range(LANES, most + 1, LANES) if size % block == 0), default=None)


def _schedule(sizes: Array, length: int, tile: int) -> tuple[Any, Any]:
    """Returns the groups' offsets with each visit's group and tile, and the number of visits."""
    return make_group_metadata(
        group_sizes=sizes,
        m=length,
        tm=tile,
        start_group=jnp.int32(0),
        num_nonzero_groups=len(sizes),
        visit_empty_groups=False,
    )


def _store_own_rows(results: Array, visit: Array, schedule: tuple[Ref, Ref, Ref], output: Ref) -> None:
    offsets, group_of, tile_of = schedule
    group = group_of[visit]
    row = tile_of[visit] * len(results) + lax.broadcasted_iota(jnp.int32, results.shape, 0)
    own = (row >= offsets[group]) & (row < offsets[group + 1])
    output[...] = jnp.where(own, results, output[...].astype(jnp.float32)).astype(output.dtype)


def _packed_gmm(x: Array, matrices: Packed, sizes: Array, tile: int, interpret: Any) -> Array:
    slabs, weights = four_bit.as_the_kernel_reads(x, matrices, tile)
    count, length, words = slabs.shape
    outputs = matrices.layout.outputs
    width = four_bit.choose_width(matrices.layout)
    schedule, visits = _schedule(sizes, length, tile)

    def kernel(offsets: Ref, group_of: Ref, tile_of: Ref, slabs: Ref, weights: Packed, output: Ref) -> None:
        _store_own_rows(four_bit.block_product(slabs, weights), pl.program_id(1), (offsets, group_of, tile_of), output)

    def of_slabs(column: Array, visit: Array, _: Ref, group_of: Ref, tile_of: Ref) -> tuple[Any, ...]:
        return 0, tile_of[visit], 0

    def of_weights(column: Array, visit: Array, _: Ref, group_of: Ref, tile_of: Ref) -> tuple[Any, ...]:
        return group_of[visit], 0, column

    def of_output(column: Array, visit: Array, _: Ref, group_of: Ref, tile_of: Ref) -> tuple[Any, ...]:
        return tile_of[visit], column

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((length, outputs), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(schedule),
            grid=(pl.cdiv(outputs, width), visits),
            in_specs=[
                pl.BlockSpec((count, tile, words), of_slabs),
                jax.tree.map(lambda array: pl.BlockSpec((None, array.shape[1], width), of_weights), weights),
            ],
            out_specs=pl.BlockSpec((tile, width), of_output),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=four_bit.VMEM_BYTES
        ),
        cost_estimate=four_bit.estimate_cost(slabs, matrices, reads=min(len(sizes), length)),
        name="grouped_matmul",
        interpret=interpret,
    )(*schedule, slabs, weights)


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
    schedule, visits = _schedule(sizes, length, tile)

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
            grid=(pl.cdiv(outputs, width), visits, inputs // depth),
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
        scaled = sums[...] if row_scales is None else sums[...] * row_scales[...]
        scaled = scaled if has_blocks else scaled * scales[...]
        _store_own_rows(scaled, visit, (offsets, group_of, tile_of), output)
