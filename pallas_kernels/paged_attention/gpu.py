"""Ragged paged attention for Hopper GPUs, in Pallas Mosaic GPU.

One warpgroup takes one (tile of queries, KV head). The query heads that share the KV head lie under one another,
so that a decode and a prompt chunk are the same matmul. With a group of 2 and pages of 32:

                                      block 3           block 4           block 5
                                  | page | page |   | page | page |   | page | page |
    line 0    token 0, head 0      . . x x x x x     x x x x x x x     x x . . . . .
    line 1    token 0, head 1      . . x x x x x     x x x x x x x     x x . . . . .
    line 2    token 1, head 0      . . . x x x x     x x x x x x x     x x x . . . .
    line 3    token 1, head 1      . . . x x x x     x x x x x x x     x x x . . . .
    ... 63    not the tile's           ^ first_cell                        ^ end_cell

Blocks pass through a ring of stages in shared memory, so the next is in flight while this one is folded into an
online softmax. Lines never mix: those past the tile's hold the batch's next queries, and nobody reads their results.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.layout import MASKED, Rows, Tiles, View, cut_tiles

LINES = 64  # a tile; the height of a wgmma
BLOCK = 64  # cells
STAGES = 2  # with heads of 128 a tile takes 80 KB of shared memory, so two share a multiprocessor
SWIZZLE_LINES, SWIZZLE_BYTES = 8, 128  # the unit of swizzled shared memory, which a copy cannot split
INTERPRETER = plgpu.InterpretGPUParams(detect_races=True)

type Ref = Any  # Pallas has no public type that covers a sliced or swizzled reference


class Settings(NamedTuple):
    """What the kernel is specialised for, besides its shapes."""

    group: int
    stride: int
    window: int | None
    scale: float
    interpret: bool


class Scratch(NamedTuple):
    """A warpgroup's shared memory."""

    queries: Ref  # [LINES, head_dim]; the output leaves through it too
    keys: Ref  # [STAGES, BLOCK, head_dim]
    values: Ref  # [STAGES, BLOCK, head_dim]
    arrived: Ref  # [STAGES] barriers; a phase ends when every copy of one block has landed
    log_sum_exp: Ref  # [LINES]
    weights: Ref | None  # [LINES, BLOCK], in the interpreter only


class Softmax(NamedTuple):
    """A running softmax for each line, in float32 registers. Scores are in base 2."""

    peak: Array  # [LINES]
    total: Array  # [LINES]
    weighted: Array  # [LINES, head_dim]


def unsupported(group: int, page_size: int, dtype: DTypeLike, *, interpret: bool) -> str | None:
    """Why the kernel cannot take this shape, or None."""
    if group > LINES:
        return f"needs at most {LINES} query heads for each KV head, not {group}"
    if page_size % SWIZZLE_LINES:
        return f"needs a page size that is a multiple of {SWIZZLE_LINES}, not {page_size}"
    names = ["bfloat16", "float16", "float32"] if interpret else ["bfloat16", "float16"]
    if (name := jnp.dtype(dtype).name) not in names:
        return f"needs {' or '.join(names)}, not {name}"
    return None


# Under its own jit, the kernel is traced and lowered once for all of a model's layers.
@functools.partial(jax.jit, static_argnames=("scale", "interpret", "invariant"))
def attend(
    queries: Array, pool: Array, rows: Rows, view: View, scale: float, *, interpret: bool, invariant: bool = False
) -> tuple[Array, Array]:
    """The output and log-sum-exp of `paged_attention`, over a pool that already holds the batch's keys and values."""
    tokens, heads, head_dim = queries.shape
    kv_heads = pool.shape[1]
    group = heads // kv_heads
    size = LINES // group
    tiles, place = cut_tiles(rows, view, tokens, size)
    grid = len(tiles.slot), kv_heads

    lines = queries.astype(pool.dtype).reshape(tokens, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    lines = jnp.pad(lines, ((0, 0), (0, LINES), (0, 0)))  # the last token's tile loads LINES lines as well
    # Counting positions from cell 0's keeps the offset, which may be traced, out of the kernel.
    tile_table = jnp.stack(tiles._replace(position=tiles.position - view.offset), axis=1)
    output, log_sum_exp = plgpu.kernel(
        functools.partial(_kernel, Settings(group, view.stride, view.window, scale, interpret)),
        out_type=(
            jax.ShapeDtypeStruct((*grid, LINES, head_dim), pool.dtype),
            jax.ShapeDtypeStruct((*grid, LINES), jnp.float32),
        ),
        grid=grid,
        grid_names=("tile", "kv_head"),
        kernel_name="paged_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=INTERPRETER if interpret else None,
    )(tile_table, rows.page_table, lines, pool)

    tile, index = jnp.divmod(jnp.maximum(place, 0), size)
    position = tiles.position[tile] + index
    # The kernel leaves junk for padding and for a query that sees no cell.
    sees = ((place >= 0) & (view.first_cell(position) < view.cells_before(position + 1)))[:, None]
    head = jnp.arange(heads)
    line = (tile[:, None] * kv_heads + head // group) * LINES + index[:, None] * group + head % group
    return (
        jnp.where(sees[..., None], output.reshape(-1, head_dim)[line], 0).astype(queries.dtype),
        jnp.where(sees, log_sum_exp.ravel()[line], MASKED),
    )


def _kernel(
    settings: Settings,
    tile_table: Ref,  # [tiles, the fields of Tiles]
    page_table: Ref,  # [slots, pages]
    queries: Ref,  # [kv_heads, tokens * group + LINES, head_dim]
    pool: Ref,  # [pages, kv_heads, page_size, 2 * head_dim]
    output: Ref,  # [tiles, kv_heads, LINES, head_dim]
    log_sum_exp: Ref,  # [tiles, kv_heads, LINES]
) -> None:
    number, kv_head = lax.axis_index("tile"), lax.axis_index("kv_head")
    tile = Tiles(*(tile_table[number, field] for field in range(len(Tiles._fields))))
    first, end = lax.div(tile.first_cell, BLOCK), lax.div(tile.end_cell + BLOCK - 1, BLOCK)
    page_size, head_dim = pool.shape[2], queries.shape[2]

    def attend_tile(scratch: Scratch) -> None:
        fetch = functools.partial(_fetch, scratch, pool, page_table, tile, kv_head)

        def step(block: Array, state: Softmax) -> Softmax:
            stage = lax.rem(block, STAGES)
            plgpu.barrier_wait(scratch.arrived.at[stage])
            _zero_unseen_values(scratch.values.at[stage], tile, block)
            scores = _scores(scratch.queries, scratch.keys.at[stage], tile, block, settings)
            state = _update(state, scores, scratch.values.at[stage], scratch.weights)
            # Both matmuls have been awaited, so the stage is free. Every block fetched is awaited by a later step.
            pl.when(block + STAGES < end)(lambda: fetch(block + STAGES))
            return state

        pl.loop(first, jnp.minimum(first + STAGES, end))(fetch)
        _load_queries(scratch, queries.at[kv_head, pl.ds(tile.token * settings.group, LINES)])
        state = lax.fori_loop(first, end, step, _empty_softmax(head_dim))
        _store(scratch, state, output.at[number, kv_head], log_sum_exp.at[number, kv_head])

    # Allocating under the condition makes an unused tile cheap in the interpreter too.
    @pl.when(tile.first_cell < tile.end_cell)
    def _() -> None:
        pl.run_scoped(attend_tile, _scratch(head_dim, page_size, pool.dtype, settings.interpret))


def _scratch(head_dim: int, page_size: int, dtype: DTypeLike, interpret: bool) -> Scratch:
    unit = SWIZZLE_LINES, SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    tiling, swizzle = plgpu.TilingTransform(unit), plgpu.SwizzleTransform(SWIZZLE_BYTES)  # type: ignore[abstract]

    def swizzled(*shape: int) -> Ref:
        return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))

    return Scratch(
        queries=swizzled(LINES, head_dim),
        keys=swizzled(STAGES, BLOCK, head_dim),
        values=swizzled(STAGES, BLOCK, head_dim),
        arrived=plgpu.Barrier(num_arrivals=2 * BLOCK // _cells_per_copy(page_size), num_barriers=STAGES),
        log_sum_exp=plgpu.SMEM((LINES,), jnp.float32),
        weights=swizzled(LINES, BLOCK) if interpret else None,
    )


def _cells_per_copy(page_size: int) -> int:
    """The longest run that crosses the edge of neither a page nor a block."""
    return math.gcd(page_size, BLOCK)


def _fetch(scratch: Scratch, pool: Ref, page_table: Ref, tile: Tiles, kv_head: Array, block: Array) -> None:
    """Start copying a block's keys and values into its stage."""
    page_size, head_dim = pool.shape[2], scratch.keys.shape[2]
    cells = _cells_per_copy(page_size)
    copies_per_block, copies_per_page = BLOCK // cells, page_size // cells
    stage = lax.rem(block, STAGES)
    # The barrier counts on a whole block, so runs past the end repeat the last one, which is in the page table.
    last = lax.div(tile.end_cell - 1, cells)
    runs = [jnp.minimum(block * copies_per_block + i, last) for i in range(copies_per_block)]
    pages = [page_table[tile.slot, lax.div(run, copies_per_page)] for run in runs]
    for i, (run, page) in enumerate(zip(runs, pages, strict=True)):
        in_page = pl.ds(lax.rem(run, copies_per_page) * cells, cells)
        for half, ring in enumerate((scratch.keys, scratch.values)):
            plgpu.copy_gmem_to_smem(
                pool.at[page, kv_head, in_page, pl.ds(half * head_dim, head_dim)],
                ring.at[stage, pl.ds(i * cells, cells)],
                scratch.arrived.at[stage],
            )


def _load_queries(scratch: Scratch, queries: Ref) -> None:
    """Load through registers, since a tile starts at any line and a swizzled copy only at every eighth."""
    scratch.queries[...] = plgpu.load(queries, layout=plgpu.Layout.WGMMA, optimized=False)
    plgpu.commit_smem()


def _zero_unseen_values(values: Ref, tile: Tiles, block: Array) -> None:
    """Cells outside the tile's range may hold NaN, and a weight of 0 times NaN is NaN."""
    first, end = tile.first_cell - block * BLOCK, tile.end_cell - block * BLOCK

    @pl.when((first > 0) | (end < BLOCK))
    def _() -> None:
        cell = _iota(values.shape, 0)
        values[...] = jnp.where((cell >= first) & (cell < end), values[...], 0)
        plgpu.commit_smem()  # orders these accesses before the matmul, and before the copy that refills the stage


def _scores(queries: Ref, keys: Ref, tile: Tiles, block: Array, settings: Settings) -> Array:
    """`[LINES, BLOCK]` in base 2, `MASKED` where the line's query does not see the cell."""
    scores = _matmul(queries, keys.transpose((1, 0))) * (settings.scale / math.log(2))
    # Lines past the tile's last see what it sees, which keeps them off cells that may hold NaN.
    line, cell = jnp.minimum(_iota(scores.shape, 0), tile.count * settings.group - 1), _iota(scores.shape, 1)
    # A cell is seen from the first line of the query at its own position. Comparing lines saves a division.
    first_line = (cell * settings.stride + (block * BLOCK * settings.stride - tile.position)) * settings.group
    seen = line >= first_line
    if settings.window is not None:
        seen &= line - settings.window * settings.group < first_line
    return jnp.where(seen, scores, MASKED)


def _empty_softmax(head_dim: int) -> Softmax:
    def per_line(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(LINES, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

    weighted = plgpu.layout_cast(jnp.zeros((LINES, head_dim), jnp.float32), plgpu.Layout.WGMMA)
    return Softmax(per_line(MASKED), per_line(0), weighted)


def _update(state: Softmax, scores: Array, values: Ref, staging: Ref | None) -> Softmax:
    """Fold in a block. Until a line sees a cell its hidden cells weigh 1; the first real peak decays them to 0."""
    peak = jnp.maximum(state.peak, scores.max(axis=1))
    decay = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(scores - _across(peak, scores))
    total = state.total * decay + weights.sum(axis=1)
    weighted = state.weighted * _across(decay, state.weighted)
    return Softmax(peak, total, _add_product(weighted, weights.astype(values.dtype), values, staging))


def _add_product(weighted: Array, weights: Array, values: Ref, staging: Ref | None) -> Array:
    """`weighted + weights @ values`. It sums in place, since two accumulators of 256 columns outgrow the registers."""
    if staging is None:
        return pl.run_state(lambda sums: plgpu.wgmma(sums, weights, values))(plgpu.ACC.init(weighted))
    # The interpreter takes neither an operand in registers nor an accumulator with a starting value.
    staging[...] = weights
    plgpu.commit_smem()
    return weighted + _matmul(staging, values)


def _store(scratch: Scratch, state: Softmax, output: Ref, log_sum_exp: Ref) -> None:
    scratch.queries[...] = (state.weighted * _across(1 / state.total, state.weighted)).astype(output.dtype)
    scratch.log_sum_exp[...] = state.peak * math.log(2) + jnp.log(state.total)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(scratch.queries, output)
    plgpu.copy_smem_to_gmem(scratch.log_sum_exp, log_sum_exp)
    plgpu.wait_smem_to_gmem(0)


def _matmul(left: Ref, right: Ref) -> Array:
    def product(sums: Ref) -> Array:
        plgpu.wgmma(sums, left, right)
        return sums[...]  # reading the accumulator awaits the matmul

    return pl.run_scoped(product, plgpu.ACC((LINES, right.shape[1]), jnp.float32))


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _across(per_line: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_line, like.shape, [0])
