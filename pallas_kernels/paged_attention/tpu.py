"""Ragged paged attention for TPUs, with the KV write in the same launch. `tpu_kernel.py` draws the layout.

Each core has every other row, whole, so it needs nothing that the other wrote.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.paged_attention import tpu_write
from pallas_kernels.paged_attention.layout import View
from pallas_kernels.paged_attention.pool import Pool, compute_dtype, kv_vectors
from pallas_kernels.paged_attention.tpu_kernel import launch, list_tiles
from pallas_kernels.paged_attention.tpu_pipeline import CORES, LANES, Sweep
from pallas_kernels.ragged import Rows

PROMPT_BLOCK_BYTES = 8 << 20
PROMPT_TILE_VALUES = 1 << 19  # of queries, over all heads


@dataclass(frozen=True)
class Tuning:
    """Limits that change the speed, and the result only by rounding. These have not been timed on a TPU.

    The names are keys of saved tile files.
    """

    decode_block_kib: int = 1024
    prompt_cells: int = 512  # KV positions in a block
    prompt_queries: int = 128  # in a tile
    turn_lines: int = 512  # query rows in a turn of the innermost loop


CHOICES = {
    "decode_block_kib": (512, 2048, 4096),
    "prompt_cells": (256, 1024),
    "prompt_queries": (32, 64),
    "turn_lines": (256, 1024),
}


def size_sweeps(queries: Array, pool: Array, drafts: int, tuning: Tuning, parts: int = 1) -> list[Sweep]:
    """Returns sizes for decodes, which wait on memory and want large blocks, and for prompts, which want large tiles.

    A decode's tile holds a token and its drafts. A batch that fits in one has no sweep for prompts. The `parts` of
    a head are always in one turn.
    """
    tokens, heads, head_dim = queries.shape
    _, kv_heads, page_size, width = pool.shape

    def sweep(size: int, block_size: int) -> Sweep:
        pages = 1 << (min(max(block_size // page_size, 1), LANES).bit_length() - 1)
        fitting = max(tuning.turn_lines // (size * heads // kv_heads), parts)
        return Sweep(size, pages, max(n for n in range(parts, fitting + 1, parts) if kv_heads % n == 0))

    position_bytes = kv_heads * width * pool.dtype.itemsize
    tile = min(PROMPT_TILE_VALUES // (heads * max(head_dim, LANES)), tuning.turn_lines * kv_heads // heads)
    # A tile fills whole registers of 16 query rows. With latent attention's tall groups, few tokens do.
    unit = 16 // math.gcd(heads, 16) if head_dim == width else 16
    tile = min(max(min(tile, tuning.prompt_queries) // unit * unit, unit), tokens)
    decodes = sweep(min(1 + drafts, tile), min(max((tuning.decode_block_kib << 10) // position_bytes, LANES), 1024))
    prompts = sweep(tile, min(PROMPT_BLOCK_BYTES // position_bytes, tuning.prompt_cells))
    return [decodes, prompts] if tokens > decodes.queries else [decodes]


def unsupported(
    group: int, page_size: int, dtype: DTypeLike, *, interpret: bool, kv_dtype: DTypeLike | None = None
) -> str | None:
    """Returns why the kernel cannot take this shape, or None. It takes any group size."""
    dtype, kv_dtype = jnp.dtype(dtype), jnp.dtype(dtype if kv_dtype is None else kv_dtype)
    if dtype not in (jnp.bfloat16, jnp.float32):
        return f"needs bfloat16 or float32, not {dtype}"
    # A page is copied into whole vector registers, of 8 sublanes of 32 bits, and its scales into whole sublanes.
    # The interpreter has no registers.
    multiple = 4 if interpret else LANES if kv_dtype == jnp.int8 else 32 // kv_dtype.itemsize
    if page_size % multiple:
        cause = f" for a pool of {kv_dtype}" if kv_dtype != dtype else ""
        return f"needs a page size that is a multiple of {multiple}{cause}, not {page_size}"
    if page_size > 256:
        return f"needs a page size of at most 256, not {page_size}"
    return None


def latent_unsupported(head_dim: int, rank: int, *, interpret: bool) -> str | None:
    """Returns why the kernel cannot take keys and latents of these widths, or None."""
    if (head_dim % LANES or rank % LANES) and not interpret:
        return f"needs a rope key and a latent that are multiples of {LANES}, not {head_dim} and {rank}"
    return None


# Jitted so that a model's layers share one trace.
@partial(jax.jit, static_argnames=("scale", "rank", "drafts", "check_bounds", "interpret", "tuning"))
def write_and_attend(
    queries: Array,
    keys: Array | None,
    values: Array | None,
    pool: Pool,
    rows: Rows,
    view: View,
    scale: float,
    *,
    rank: int = 0,
    drafts: int,
    check_bounds: bool,
    interpret: bool,
    tuning: Tuning,
) -> tuple[Array, Array, Pool]:
    """Returns the results of `paged_attention`."""
    tokens, heads, head_dim = queries.shape
    vectors = kv_vectors(pool)
    kv_heads = vectors.shape[1]
    group = heads // kv_heads
    # Two 16-bit heads share a word. Merging a tile's queries with an odd group would split words, which is Mosaic's
    # slowest reshape. A lone head is left alone, since a second would double the matmuls.
    packed = min(queries.dtype.itemsize, compute_dtype(queries, pool).itemsize) == 2
    spare = group % 2 if packed and group > 1 else 0
    queries = jnp.pad(queries.reshape(tokens, kv_heads, group, head_dim), ((0, 0), (0, 0), (0, spare), (0, 0)))
    queries = queries.reshape(tokens, -1, head_dim)

    sweeps = size_sweeps(queries, vectors, drafts, tuning, view.parts)
    short = rows.count <= sweeps[0].queries
    decodes = _deal(short & (rows.count > 0))
    prompts = _deal(~short)
    tile_lists = [_list_by_core(rows, view, min(tokens, len(rows.count)), sweeps[0], decodes)]
    tile_lists += [_list_by_core(rows, view, tokens, sweep, prompts) for sweep in sweeps[1:]]
    write = None
    if keys is not None and values is not None:
        patches, used = jax.vmap(partial(tpu_write.list_patches, rows, view, tokens, vectors))(decodes | prompts)
        write = tpu_write.Write(tpu_write.lay_out(keys, values, pool), patches, used)
    run = partial(launch, rank=rank, check_bounds=check_bounds, interpret=interpret)
    output, log_sum_exp, pool = run(queries, pool, rows, view, scale, sweeps, tile_lists, write)

    def real_heads(result: Array) -> Array:
        rest = result.shape[2:]
        return result.reshape(tokens, kv_heads, -1, *rest)[:, :, :group].reshape(tokens, heads, *rest)

    return real_heads(output), real_heads(log_sum_exp), pool


def _deal(chosen: Array) -> Array:
    """Deals the `chosen` rows to each core in turn, and returns `[cores, rows]`."""
    return chosen & ((jnp.cumsum(chosen) - 1) % CORES == jnp.arange(CORES)[:, None])


def _list_by_core(rows: Rows, view: View, tokens: int, sweep: Sweep, dealt: Array) -> Array:
    """Returns `[fields of Tiles, tiles]`, in which every other tile is of one core's rows."""
    lists = jax.vmap(partial(list_tiles, rows, view, tokens, sweep.queries), out_axes=2)(dealt)
    return lists.reshape(len(lists), -1)
