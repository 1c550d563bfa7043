"""The form of the TPU kernel that the real compiler has accepted on v5e, v5p, v6e and TPU7x.

It only reads the pool, after XLA has written it. To stay what was accepted, it has fixed sizes, keeps its bounds
checks, pads no group, and takes a row with drafts as a prompt chunk. A test holds it to the accepted Mosaic code.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.paged_attention import tpu
from pallas_kernels.paged_attention.layout import View
from pallas_kernels.paged_attention.pool import Pool, kv_vectors
from pallas_kernels.paged_attention.tpu_kernel import launch, list_tiles
from pallas_kernels.ragged import Rows

ACCEPTED_SIZES = tpu.Tuning(decode_block_kib=1024, prompt_cells=512, prompt_queries=128, turn_lines=512)
CHOICES: dict[str, tuple[int, ...]] = {}
latent_unsupported = tpu.latent_unsupported


def unsupported(group: int, page_size: int, dtype: DTypeLike, *, interpret: bool, kv_dtype: DTypeLike) -> str | None:
    """Returns why this form cannot take this shape, or None."""
    if jnp.dtype(kv_dtype).itemsize == 1:
        return f"needs a pool of bfloat16 or float32, not {jnp.dtype(kv_dtype)}"
    if page_size.bit_count() != 1:
        return f"needs a page size that is a power of two, not {page_size}"
    return tpu.unsupported(group, page_size, dtype, interpret=interpret)


@partial(jax.jit, static_argnames=("scale", "rank", "interpret"))  # so that a model's layers share one trace
def attend(
    queries: Array, pool: Pool, rows: Rows, view: View, scale: float, *, rank: int = 0, interpret: bool
) -> tuple[Array, Array]:
    """Returns the output and log-sum-exp of `paged_attention`, from a pool that already holds the batch's KV."""
    tokens = len(queries)
    sweeps = tpu.size_sweeps(queries, kv_vectors(pool), 0, ACCEPTED_SIZES, view.parts)
    tile_lists = [list_tiles(rows, view, min(tokens, len(rows.count)), 1, rows.count == 1)]
    tile_lists += [list_tiles(rows, view, tokens, sweep.queries, rows.count > 1) for sweep in sweeps[1:]]
    run = partial(launch, rank=rank, check_bounds=True, interpret=interpret)
    return run(queries, pool, rows, view, scale, sweeps, tile_lists)[:2]
