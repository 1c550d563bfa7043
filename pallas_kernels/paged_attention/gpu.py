"""Ragged paged attention for Hopper GPUs.

`gpu_work.py` shares out the batch, `gpu_kernel.py` computes the pieces, and `gpu_merge.py` puts them together.

    rows      | decode | decode | a few tokens | a prompt chunk                        |
    launch    | narrow: tiles of 64 lines      | wide: tiles of 128 lines              |
    bound by  | memory, so long rows are split | arithmetic, once a block serves both  |

With `invariant`, every row takes the narrow launch, whole. A query then folds the same blocks in the same order
through the same instructions, wherever it stands.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.gpu_kernel import LINES, Settings, launch
from pallas_kernels.paged_attention.gpu_merge import Launched, merge_log_sum_exp, merge_outputs, room_for
from pallas_kernels.paged_attention.gpu_work import FEW_LINES, Split, alignment, as_lines, cut_pieces
from pallas_kernels.paged_attention.layout import Rows, Tiles, View, cut_tiles, most_tiles
from pallas_kernels.paged_attention.pool import Pool, compute_dtype, lines_of

FEW_SCALES = 32  # 128 bytes, to which a copy into shared memory is aligned


@dataclass(frozen=True)
class Tuning:
    """Sizes that change the speed, and the result only by rounding. Cells come in multiples of 64."""

    narrow_cells: int = 64  # a block
    narrow_stages: int = 2  # with heads of 128 that is 80 KB of shared memory
    wide_cells: int = 128  # heads of 256 leave room for `narrow_cells` only
    wide_stages: int = 2
    wide_from: int = 64  # tokens in a row
    resident: int = 264  # narrow thread blocks that run at once: two on each of 132 multiprocessors
    least_blocks: int = 2  # in a piece of a split tile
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
    """Why the kernel cannot take this shape, or None."""
    if group > LINES:
        return f"needs at most {LINES} query heads for each KV head, not {group}"
    if page_size % FEW_LINES:
        return f"needs a page size that is a multiple of {FEW_LINES}, not {page_size}"
    if kv_dtype is not None and jnp.dtype(kv_dtype) == jnp.int8 and page_size % FEW_SCALES and not interpret:
        return f"needs a page size that is a multiple of {FEW_SCALES} for a pool of int8, not {page_size}"
    names = ["bfloat16", "float16", "float32"] if interpret else ["bfloat16", "float16"]
    if (name := jnp.dtype(dtype).name) not in names:
        return f"needs {' or '.join(names)}, not {name}"
    return None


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
    tuning: Tuning = Tuning(),
) -> tuple[Array, Array]:
    """The output and log-sum-exp of `paged_attention`, over a pool that already holds the batch's keys and values."""
    if scale <= 0:
        raise ValueError(f"gpu attention needs a positive scale, not {scale}")
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, _ = lines_of(pool).shape
    group = heads // kv_heads
    height = 1 << (group - 1).bit_length()  # a power of two, so that every tile starts where a copy can
    grouped = queries.astype(compute_dtype(queries, pool)).reshape(tokens, kv_heads, group, head_dim)
    lines, align = as_lines(grouped, height, 2 * LINES), alignment(height)

    def run(settings: Settings, chosen: Array | bool, most_rows: int, split: Split | None) -> Launched:
        """Attend for the `chosen` rows."""
        tiles, place = cut_tiles(rows, view, tokens, settings.size, chosen, align)
        most = most_tiles(most_rows, tokens, settings.size, align)
        # Counting positions from cell 0's keeps the offset, which may be traced, out of the kernel.
        tiles = Tiles(*(values[:most] for values in tiles._replace(position=tiles.position - view.offset)))
        pieces, places = cut_pieces(tiles, place, height, settings.size, settings.cells, split)
        return Launched(launch(settings, pieces, rows.page_table, lines, pool, room_for(split)), places)

    narrow = Settings(
        False, tuning.narrow_cells, tuning.narrow_stages, height, view.stride, view.window, scale, interpret
    )
    split = None if invariant else _split(tuning, tokens, kv_heads, rows.page_table.shape[1] * page_size)
    # A batch with room for a row a token is likely all decodes, and is spared a second launch.
    if invariant or tokens <= len(rows.count) or tokens < tuning.wide_from:
        launches = [run(narrow, True, tokens, split)]
    else:
        cells = tuning.wide_cells if head_dim <= 128 else tuning.narrow_cells
        wide, long = narrow._replace(wide=True, cells=cells, stages=tuning.wide_stages), rows.count >= tuning.wide_from
        launches = [run(narrow, ~long, tokens, split), run(wide, long, tokens // tuning.wide_from, None)]
    output = merge_outputs(launches, group, split, interpret=interpret)
    return output.astype(queries.dtype), merge_log_sum_exp(launches, group, split)


def _split(tuning: Tuning, tokens: int, kv_heads: int, context: int) -> Split | None:
    """None where no tile could be cut. `context` is the most cells that a row can have."""
    pieces = tokens * (-(-context // tuning.narrow_cells) // tuning.least_blocks)
    shares = min(tuning.resident // kv_heads, pieces)
    return Split(shares, tuning.least_blocks, tuning.split_tokens) if shares > 1 and tuning.split_tokens else None
