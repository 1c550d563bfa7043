"""JAX's own ragged paged attention for TPUs, on our batches. It does not write the new keys and values."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from jaxserve.tools.tune.cases import Batch
from pallas_kernels.ragged import Rows


def convert(batch: Batch) -> Batch:
    """Turns the pool into `[pages, page_size, 2 * kv_heads, head_dim]`, and cuts the page table to fit SMEM."""
    pages, kv_heads, page_size, width = batch.pool.shape
    rows = batch.rows
    widest = -(-int((rows.position + rows.count).max()) // page_size)
    pool = batch.pool.swapaxes(1, 2).reshape(pages, page_size, 2 * kv_heads, width // 2)
    return batch._replace(pool=pool, rows=rows._replace(page_table=rows.page_table[rows.slot, :widest]))


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    pool: Array,
    rows: Rows,
    kernel: Callable[..., Array] = ragged_paged_attention,
) -> tuple[Array, None, Array]:
    """Runs the kernel on a batch that has been through `convert`, and whose empty rows come last."""
    starts = jnp.append(0, jnp.cumsum(rows.count))
    used = (rows.count > 0).sum()[None]
    lengths = rows.position + rows.count
    scale = queries.shape[2] ** -0.5
    return kernel(queries, pool, lengths, rows.page_table, starts, used, sm_scale=scale), None, pool
