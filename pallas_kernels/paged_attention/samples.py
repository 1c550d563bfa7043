"""Random inputs for checking one backend against another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.paged_attention.layout import View
from pallas_kernels.paged_attention.pool import Pool, encode, pool_shapes
from pallas_kernels.ragged import Rows


class Sample(NamedTuple):
    """The positional arguments of `paged_attention`."""

    queries: Array
    keys: Array
    values: Array
    pool: Pool
    rows: Rows
    view: View


def sample_batch(
    spans: Sequence[tuple[int, int]],
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    page_size: int,
    dtype: DTypeLike,
    view: View = View(),  # noqa: B008 - frozen
    padding: int = 3,
    kv_dtype: DTypeLike | None = None,
    rank: int = 0,
) -> Sample:
    """Returns a batch with a row for each (position, count), in shuffled slots and pages.

    Every KV position that no query may see holds NaN, or for int8 has it as its scales, as a reused page might.
    With a `rank`, the batch is one of latent attention.
    """
    random = np.random.default_rng(0)
    position, count = np.array(spans, np.int32).T
    starts: Any = position  # `View` computes with NumPy's arrays too
    first, written, end = (
        np.asarray(positions)
        for positions in (view.kv_start(starts), view.kv_length_before(starts), view.kv_length_before(starts + count))
    )
    needs = -(-end // page_size)
    pool = np.full((needs.sum() + 1, kv_heads, page_size, head_dim + (rank or head_dim)), np.nan, np.float32)
    spare, *pages = random.permutation(len(pool))
    slots = random.permutation(len(spans) + 1)[1:].astype(np.int32)
    table = np.full((len(spans) + 1, needs.max() + 1), spare, np.int32)
    for row, slot in enumerate(slots):
        table[slot, : needs[row]] = [pages.pop() for _ in range(needs[row])]
        positions = np.arange(first[row], written[row])
        pool[table[slot, positions // page_size], :, positions % page_size] = random.normal(
            size=(len(positions), *pool.shape[1::2])
        )

    def fresh(heads: int, width: int) -> Array:
        return jnp.asarray(random.normal(size=(count.sum() + padding, heads, width)).astype(dtype))

    rows = Rows(*map(jnp.asarray, (count, position, slots, table)))
    stored = _stored(pool, dtype if kv_dtype is None else kv_dtype, head_dim)
    new = fresh(heads, head_dim + rank), fresh(kv_heads, head_dim), fresh(kv_heads, rank or head_dim)
    return Sample(*new, stored, rows, view)


def _stored(vectors: np.ndarray, dtype: DTypeLike, head_dim: int) -> Pool:
    if jnp.dtype(dtype).itemsize > 1:
        return jnp.asarray(vectors.astype(dtype))
    pages, kv_heads, page_size, width = vectors.shape
    encoded = jax.jit(encode, static_argnums=2)(*np.split(vectors, [head_dim], axis=-1), dtype)
    shapes = pool_shapes(pages, kv_heads, page_size, head_dim, dtype, width - head_dim)
    return jax.tree.map(lambda leaf, like: leaf.reshape(like.shape), encoded, shapes)
