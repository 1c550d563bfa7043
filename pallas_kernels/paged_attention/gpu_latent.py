"""Latent attention for Hopper GPUs. `gpu_work.py` cuts the batch into work items, as for any attention.

All heads share the one KV head, so even a decode fills much of a tile's 64 query rows, and decodes and prompt chunks
take the same launch of `gpu_latent_kernel.py`. More than 64 heads are dealt to several parts, whose thread blocks run
side by side and meet in the L2 cache. A token has a query row for each head of a part, with no padding:

    20 heads     | token 0 | token 1 | token 2 | token 3 | token 4 | token 5 |
    query row    0         20        40        60        80        100
    copied       | tile 0: rows 0 to 63          |
                                             | tile 1: rows 56 to 119        |    since a copy starts at a multiple of 8
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import Ref
from pallas_kernels.hopper import INTERPRETER
from pallas_kernels.paged_attention import gpu
from pallas_kernels.paged_attention.gpu_latent_kernel import BLOCK_SIZE, Settings, launch
from pallas_kernels.paged_attention.gpu_merge import Launched, merge_log_sum_exp
from pallas_kernels.paged_attention.gpu_parts import Q_ROWS
from pallas_kernels.paged_attention.gpu_work import FEW_Q_ROWS, Locations, Results, Split, cut_work_items
from pallas_kernels.paged_attention.layout import MASKED, View, cut_tiles
from pallas_kernels.paged_attention.pool import Pool, compute_dtype, kv_vectors
from pallas_kernels.ragged import Rows, expand, running_sums

MERGED_AT_ONCE = 8  # work items, whose loads are then in flight together


@dataclass(frozen=True)
class Tuning:
    """Sizes that change the speed, and the result only by rounding. The names are keys of saved tile files."""

    resident: int = 132  # thread blocks that run at once: each takes all of a multiprocessor's shared memory
    least_blocks: int = 2  # in a work item of a split tile


CHOICES = {"resident": (264,), "least_blocks": (4, 8)}


def unsupported(
    group: int, page_size: int, dtype: DTypeLike, *, interpret: bool, kv_dtype: DTypeLike | None = None
) -> str | None:
    """Returns why the kernel cannot take this shape, or None. It takes any number of heads."""
    return gpu.unsupported(1, page_size, dtype, interpret=interpret, kv_dtype=kv_dtype)


def latent_unsupported(head_dim: int, rank: int, *, interpret: bool) -> str | None:
    """Returns why the kernel cannot take keys and latents of these widths, or None."""
    if head_dim != 64 or rank not in (128, 256, 512):
        return f"needs a rope key of 64 and a latent of 128, 256 or 512, not {head_dim} and {rank}"
    return None


# Under its own jit, the kernel is traced and lowered once for all of a model's layers.
@functools.partial(jax.jit, static_argnames=("scale", "rank", "interpret", "invariant", "tuning"))
def attend(
    queries: Array,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
    *,
    rank: int,
    interpret: bool,
    invariant: bool = False,
    tuning: Tuning = Tuning(),
) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of `paged_attention`, from a pool that already holds the batch's latents."""
    if scale <= 0:
        raise ValueError(f"gpu latent attention needs a positive scale, not {scale}")
    tokens, heads, width = queries.shape
    height, size = tile_shape(heads)
    parts = heads // height
    q_rows = queries.astype(compute_dtype(queries, pool)).reshape(tokens, parts, height, width)
    q_rows = q_rows.swapaxes(0, 1).reshape(parts, -1, width)
    q_rows = jnp.pad(q_rows, ((0, 0), (0, Q_ROWS + -tokens * height % FEW_Q_ROWS), (0, 0)))  # a copy may run past them

    tiles, location = cut_tiles(rows, view, tokens, size)
    lead = tiles.token * height % FEW_Q_ROWS  # query rows that are copied before a tile's own
    tiles = tiles._replace(position=(tiles.position - view.offset) * height - lead)
    context = rows.page_table.shape[1] * kv_vectors(pool).shape[2]
    shares = min(tuning.resident // parts, tokens * (-(-context // BLOCK_SIZE) // tuning.least_blocks))
    split = Split(shares, tuning.least_blocks, tuning.resident // parts // 2) if shares > 1 and not invariant else None
    items, locations = cut_work_items(tiles, location, height, size, BLOCK_SIZE, split)
    locations = locations._replace(q_row=locations.q_row + lead[jnp.maximum(location, 0) // size])

    settings = Settings(rank, height, view.stride, view.window, scale, interpret)
    results = launch(settings, items, rows.page_table, q_rows, pool)
    output = _in_batch_order(results, locations, height, split, interpret)
    return output.astype(queries.dtype), merge_log_sum_exp([Launched(results, locations)], height, split)


def tile_shape(heads: int) -> tuple[int, int]:
    """Returns the heads of a part, which are as many as fit, and the tokens of a tile."""

    def size(height: int) -> int:
        most_lead = FEW_Q_ROWS - math.gcd(height, FEW_Q_ROWS)
        return (Q_ROWS - most_lead) // height

    height = max(height for height in range(1, heads + 1) if heads % height == 0 and size(height))
    return height, size(height)


def _in_batch_order(results: Results, locations: Locations, height: int, split: Split | None, interpret: bool) -> Array:
    """Returns `[tokens, heads, rank]`. XLA gathers it, in the layout that the next matmul wants."""
    _, parts, _, rank = results.output.shape
    item, items, q_row = (field[:, None] for field in locations)
    head = jnp.arange(parts * height)
    own_rows = (item * parts + head // height) * Q_ROWS + q_row + head % height
    whole = results.output.reshape(-1, rank).take(own_rows, axis=0, mode="clip")
    output = jnp.where(items[..., None] > 0, whole, 0)
    if split is None:
        return output
    is_cut = (locations.items > 1).astype(jnp.int32)
    token, _, used = expand(is_cut, jnp.arange(min(len(is_cut), split.tokens)))
    merged = _merge(results, jnp.stack([field[token] * used for field in locations], axis=1), height, interpret)
    return jnp.where(items[..., None] > 1, merged.take(running_sums(is_cut) - 1, axis=0, mode="clip"), output)


def _merge(results: Results, cut: Array, height: int, interpret: bool) -> Array:
    """Weighs the work items of each cut token by their log-sum-exp, with a thread block for each of its heads.

    `cut` has the tokens' `Locations`. `gpu_merge.py` would take eight thread blocks for a head, of which there are
    up to 128, and with one KV head far more tokens must be cut to fill the chip.
    """
    _, parts, _, rank = results.output.shape

    def kernel(cut: Ref, outputs: Ref, log_sum_exps: Ref, merged: Ref) -> None:
        token = lax.axis_index("token")
        head = lax.axis_index("head")
        first, items, q_row = (cut[token, field] for field in range(cut.shape[1]))
        at = lax.div(head, height), q_row + lax.rem(head, height)

        def fold(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, weighted = state
            numbers = [turn * MERGED_AT_ONCE + offset for offset in range(MERGED_AT_ONCE)]
            sources = [first + jnp.minimum(number, items - 1) for number in numbers]  # repeats weigh nothing
            sums = [log_sum_exps[source, *at] for source in sources]
            peak = functools.reduce(jnp.maximum, sums, old_peak)
            decay = jnp.exp(old_peak - peak)
            total *= decay
            weighted *= decay
            for number, source, own in zip(numbers, sources, sums, strict=True):
                weight = jnp.where(number < items, jnp.exp(own - peak), 0)
                total += weight
                weighted += weight * outputs[source, *at].astype(jnp.float32)
            return peak, total, weighted

        @pl.when(items > 0)
        def _() -> None:
            zeros = plgpu.layout_cast(jnp.zeros(rank, jnp.float32), plgpu.Layout.WG_STRIDED((rank,), rank // 128))
            turns = lax.div(items + MERGED_AT_ONCE - 1, MERGED_AT_ONCE)
            _, total, weighted = lax.fori_loop(0, turns, fold, (jnp.float32(MASKED), jnp.float32(0), zeros))
            merged[token, head] = (weighted / total).astype(merged.dtype)

    merged: Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(cut), parts * height, rank), results.output.dtype),
        grid=(len(cut), parts * height),
        grid_names=("token", "head"),
        kernel_name="latent_attention_merge",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=INTERPRETER if interpret else None,
    )(cut, *results)
    return merged
