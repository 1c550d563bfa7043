"""Ragged paged attention for Hopper GPUs.

`gpu_work.py` cuts the batch into work items, `gpu_kernel.py` computes them, and `gpu_merge.py` joins the results.

    rows      | decode | decode | a few tokens | a prompt chunk                        |
    launch    | narrow: 64 query rows a tile   | wide: 128 query rows a tile           |
    bound by  | memory, so long rows are split | arithmetic, once a block serves both  |

With `invariant`, every row takes the narrow launch, whole. A query then folds the same blocks in the same order
through the same instructions, wherever it stands.
"""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.hopper import unsupported_type
from pallas_kernels.paged_attention.gpu_kernel import Settings, launch
from pallas_kernels.paged_attention.gpu_merge import Launched, merge_log_sum_exp, merge_outputs, room_for
from pallas_kernels.paged_attention.gpu_parts import Q_ROWS
from pallas_kernels.paged_attention.gpu_work import FEW_Q_ROWS, Split, alignment, as_q_rows, cut_work_items
from pallas_kernels.paged_attention.layout import Tiles, View, cut_tiles, most_tiles
from pallas_kernels.paged_attention.pool import Pool, compute_dtype, kv_vectors
from pallas_kernels.ragged import Rows

FEW_SCALES = 32  # 128 bytes, to which a copy into shared memory is aligned
MOST_FOR_TWO_STAGES = 256  # with wider heads, the queries and one block of KV fill shared memory


@dataclass(frozen=True)
class Tuning:
    """Sizes that change the speed, and the result only by rounding.

    The names are keys of saved tile files. A `_cells` size counts KV positions, in multiples of 64.
    """

    narrow_cells: int = 64  # KV positions in a block
    narrow_stages: int = 2  # with heads of 128 that is 80 KB of shared memory
    wide_cells: int = 128  # heads of 256 leave room for `narrow_cells` only
    wide_stages: int = 2
    wide_from: int = 64  # tokens in a row
    resident: int = 264  # narrow thread blocks that run at once: two on each of 132 multiprocessors
    least_blocks: int = 2  # in a work item of a split tile
    split_tokens: int = 16  # the most in all the split tiles of a batch; 0 splits none


CHOICES = {
    "narrow_cells": (128,),
    "narrow_stages": (3, 4),
    "wide_cells": (64,),
    "wide_stages": (3, 4),
    "resident": (132, 528),
    "least_blocks": (4,),
}


def unsupported(
    group: int, page_size: int, dtype: DTypeLike, *, interpret: bool, kv_dtype: DTypeLike | None = None
) -> str | None:
    """Returns why the kernel cannot take this shape, or None."""
    if group > Q_ROWS:
        return f"needs at most {Q_ROWS} query heads for each KV head, not {group}"
    if page_size % FEW_Q_ROWS:
        return f"needs a page size that is a multiple of {FEW_Q_ROWS}, not {page_size}"
    if kv_dtype is not None and jnp.dtype(kv_dtype) == jnp.int8 and page_size % FEW_SCALES and not interpret:
        return f"needs a page size that is a multiple of {FEW_SCALES} for a pool of int8, not {page_size}"
    return unsupported_type(dtype, interpret)


# Under its own jit, the kernel is traced and lowered once for all of a model's layers.
@functools.partial(jax.jit, static_argnames=("scale", "interpret", "invariant", "tuning"))
def attend(
    queries: Array,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
    *,
    interpret: bool,
    invariant: bool = False,
    sinks: Array | None = None,
    tuning: Tuning = Tuning(),
) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of `paged_attention`, from a pool that already holds the batch's KV."""
    if scale <= 0:
        raise ValueError(f"gpu attention needs a positive scale, not {scale}")
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = kv_vectors(pool).shape
    group = heads // kv_heads
    height = 1 << (group - 1).bit_length()  # a power of two, so that every tile starts where a copy can
    grouped = queries.astype(compute_dtype(queries, pool)).reshape(tokens, kv_heads, group, head_dim)
    q_rows, align = as_q_rows(grouped, height, 2 * Q_ROWS), alignment(height)

    def run(settings: Settings, chosen: Array | bool, most_rows: int, split: Split | None) -> Launched:
        """Attends for the `chosen` rows."""
        tiles, location = cut_tiles(rows, view, tokens, settings.size, chosen, align)
        most = most_tiles(most_rows, tokens, settings.size, align)
        # Counting positions from the first key's keeps the offset, which may be traced, out of the kernel.
        tiles = Tiles(*(values[:most] for values in tiles._replace(position=tiles.position - view.offset)))
        items, locations = cut_work_items(tiles, location, height, settings.size, settings.block_size, split)
        return Launched(launch(settings, items, rows.page_table, q_rows, pool, room_for(split), sinks), locations)

    whole_head = head_dim * view.parts
    if whole_head > MOST_FOR_TWO_STAGES:
        tuning = replace(tuning, narrow_cells=Q_ROWS, narrow_stages=1, wide_stages=1)
    # Such heads leave no room for both a second consumer's queries and the decoded block of an 8-bit pool.
    wide_fits = whole_head <= MOST_FOR_TWO_STAGES or kv_vectors(pool).dtype.itemsize > 1
    narrow = Settings(
        False, tuning.narrow_cells, tuning.narrow_stages, height, view.stride, view.window, scale, interpret, view.parts
    )
    split = None if invariant else _split(tuning, tokens, kv_heads, rows.page_table.shape[1] * page_size)
    # A batch with room for a row a token is likely all decodes, and is spared a second launch.
    if invariant or not wide_fits or tokens <= len(rows.count) or tokens < tuning.wide_from:
        launches = [run(narrow, True, tokens, split)]
    else:
        block_size = tuning.wide_cells if whole_head <= 128 else tuning.narrow_cells
        wide = narrow._replace(wide=True, block_size=block_size, stages=tuning.wide_stages)
        long = rows.count >= tuning.wide_from
        launches = [run(narrow, ~long, tokens, split), run(wide, long, tokens // tuning.wide_from, None)]
    output = merge_outputs(launches, group, split, interpret=interpret)
    log_sum_exp = merge_log_sum_exp(launches, group, split)
    if sinks is not None:  # a query that sees no key may have had no work item
        log_sum_exp = jnp.maximum(log_sum_exp, sinks)
    return output.astype(queries.dtype), log_sum_exp


def _split(tuning: Tuning, tokens: int, kv_heads: int, context: int) -> Split | None:
    """Returns None where no tile could be cut. `context` is the most KV positions that a row can have."""
    items = tokens * (-(-context // tuning.narrow_cells) // tuning.least_blocks)
    shares = min(tuning.resident // kv_heads, items)
    return Split(shares, tuning.least_blocks, tuning.split_tokens) if shares > 1 and tuning.split_tokens else None
