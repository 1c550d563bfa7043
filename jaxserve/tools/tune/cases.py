"""The batches that attention is timed on, and the least that each must move and compute."""

import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.models.context import ModelContext
from pallas_kernels.ragged import Rows

type Spans = list[tuple[int, int]]  # (position, count) of each row


class Batch(NamedTuple):
    """The leading arguments of `paged_attention`."""

    queries: Array
    keys: Array
    values: Array
    pool: Array
    rows: Rows


def cases(on_cpu: bool) -> dict[str, Spans]:
    rows, context, long, chunk = (32, 256, 2048, 256) if on_cpu else (128, 1024, 32768, 2048)
    ragged = random.Random(0).choices(range(64, 4 * context + 1), k=rows)
    return {
        f"{rows} decodes of {context:,}": [(context - 1, 1)] * rows,
        f"{rows} decodes of 64 to {4 * context:,}": [(length - 1, 1) for length in ragged],
        f"1 decode of {long:,}": [(long - 1, 1)],
        f"{chunk:,} tokens at {2 * chunk:,}": [(chunk, chunk)],
    }


def make_batch(spans: Spans, model_context: ModelContext, page_size: int, slots: int) -> Batch:
    """Returns random values in shuffled pages. As in the engine, rows are padded and the page table is full size."""
    heads, kv_heads, head_dim, _, rank = model_context.head_shapes[0]
    value_dim = rank or head_dim
    position, count = np.array(spans, np.int32).T
    needs = -(-(position + count) // page_size)
    tokens = int(count.sum())
    slots = max(slots, len(spans))
    table = np.zeros((slots, max(model_context.spec.context // page_size, int(needs.max()))), np.int32)
    for slot, pages in enumerate(np.split(np.random.default_rng(0).permutation(needs.sum()), np.cumsum(needs)[:-1])):
        table[slot, : len(pages)] = pages
    padding = 0, min(tokens, slots) - len(spans)
    fields = (np.pad(values, padding) for values in (count, position, np.arange(len(spans), dtype=np.int32)))
    new = (tokens, heads, head_dim + rank), (tokens, kv_heads, head_dim), (tokens, kv_heads, value_dim)
    shapes = *new, (int(needs.sum()), kv_heads, page_size, head_dim + value_dim)
    queries, keys, values, pool = (
        jax.random.normal(jax.random.key(seed), shape, model_context.dtype) for seed, shape in enumerate(shapes)
    )
    return Batch(queries, keys, values, pool, Rows(*map(jnp.asarray, (*fields, table))))


def least_work(spans: Spans, model_context: ModelContext) -> tuple[int, int]:
    """Returns the bytes of KV, each moved once, and the operations on each query and the keys that it sees."""
    heads, kv_heads, head_dim, _, rank = model_context.head_shapes[0]
    width = head_dim + (rank or head_dim)
    kv_tokens = sum(position + count for position, count in spans)
    pairs = sum(count * position + count * (count + 1) // 2 for position, count in spans)
    return kv_tokens * kv_heads * width * jnp.dtype(model_context.dtype).itemsize, 2 * pairs * heads * (width + rank)
