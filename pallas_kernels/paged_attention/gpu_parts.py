"""What the GPU kernels of plain and latent attention share: finding pages, decoding 8 bits and the online softmax."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.hopper import load_along
from pallas_kernels.paged_attention.gpu_work import WorkItems
from pallas_kernels.paged_attention.layout import MASKED
from pallas_kernels.paged_attention.pool import kv_dtype_of

Q_ROWS = 64  # query rows for each warpgroup, which is the height of a wgmma
PATCH_COLUMNS = 128  # the fewest that 8-bit KV vectors can be cut into, in swizzled memory


class Arrays(NamedTuple):
    """The kernel's arguments, in global memory."""

    items: Ref  # [items, the fields of WorkItems]
    page_table: Ref  # [slots, pages]
    queries: Ref  # [kv_heads, q_rows, head_dim]
    pool: Ref  # [pages, kv_heads, page_size, 2 * head_dim]
    scales: Ref | None  # [pages, kv_heads, 1, page_size], for int8
    sinks: Ref | None  # [kv_heads, group]
    output: Ref  # [items, kv_heads, consumers, Q_ROWS, head_dim]
    log_sum_exp: Ref  # [items, kv_heads, consumers, Q_ROWS]


class Softmax(NamedTuple):
    """A running softmax for each query row, in float32 registers. The peak is scaled, and in base 2."""

    peak: Array  # [Q_ROWS]
    total: Array  # [Q_ROWS]
    weighted: Array  # [Q_ROWS, head_dim]


def copy_size(pool: Ref, block_size: int) -> int:
    """Returns the length of the longest run of KV positions that crosses the edge of neither a page nor a block."""
    return math.gcd(pool.shape[2], block_size)


def find_pages(arrays: Arrays, item: WorkItems, block_size: int, block: Array) -> list[tuple[Array, Array]]:
    """Returns, for each copy of a block, its page and which run of that page it is."""
    size = copy_size(arrays.pool, block_size)
    per_block, per_page = block_size // size, arrays.pool.shape[2] // size
    # The barrier counts on a whole block, so runs past the end repeat the last one, which is in the page table.
    last = lax.div(item.kv_end - 1, size)
    runs = [jnp.minimum(block * per_block + i, last) for i in range(per_block)]
    return [(arrays.page_table[item.slot, lax.div(run, per_page)], lax.rem(run, per_page)) for run in runs]


def for_each_patch(block: Ref, rewrite: Callable[[pl.Slice, pl.Slice], None]) -> None:
    """Calls `rewrite(positions, columns)` over a block. The whole would not fit beside the softmax's state."""
    columns = min(block.shape[1], PATCH_COLUMNS)
    across = block.shape[1] // columns

    @pl.loop(0, block.shape[0] // Q_ROWS * across)
    def _(patch: Array) -> None:
        rewrite(pl.ds(lax.div(patch, across) * Q_ROWS, Q_ROWS), pl.ds(lax.rem(patch, across) * columns, columns))


def decode(patch: Ref, words: Ref | None, scale_of: Callable[[Array], Array], dtype: jnp.dtype) -> Array:
    """Returns a patch of 8-bit vectors in `dtype`. For int8, `words` has their scales."""
    vectors = plgpu.load(patch, layout=plgpu.Layout.WGMMA)
    if words is None:  # Hopper has no instruction from fp8 to bfloat16
        return vectors.view(kv_dtype_of(patch)).astype(jnp.float32).astype(dtype)
    # Both factors are exact in bfloat16, which has a fast conversion from int8. A scale may not fit float16.
    exact = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    return (vectors.astype(exact) * across(scale_of(load_along(0, words)).astype(exact), vectors)).astype(dtype)


def empty_softmax(head_dim: int) -> Softmax:
    """The peak starts finite, so a hidden key always weighs exactly 0, and a block of them changes no bit."""

    def per_q_row(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(Q_ROWS, value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))

    weighted = plgpu.layout_cast(jnp.zeros((Q_ROWS, head_dim), jnp.float32), plgpu.Layout.WGMMA)
    return Softmax(per_q_row(2 * MASKED), per_q_row(0), weighted)


def weigh(state: Softmax, scores: Array, scale: float) -> tuple[Array, Array, Array, Array]:
    """Returns the peak and the total with a block in them, the decay of the sums so far, and the block's weights.

    Scaling a score where the peak is taken from it makes the two one instruction.
    """
    factor = scale / math.log(2)
    peak = jnp.maximum(state.peak, scores.max(axis=1) * factor)
    decay = jnp.exp2(state.peak - peak)
    weights = jnp.exp2(scores * factor - across(peak, scores))
    return peak, state.total * decay + weights.sum(axis=1), decay, weights


def across(per_q_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_q_row, like.shape, [0])
