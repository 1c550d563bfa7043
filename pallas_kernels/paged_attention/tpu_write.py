"""The TPU kernel's first stage, which stores the batch's keys and values. XLA's scatter would move a line at a time.

A copy cannot split a vector register, and one holds 16 cells of a page. So the pool changes by patches of that many:

    a page    | . . . . . . . . | . . . . . n n n | n n n n n n n n | n n . . . . . . |    n: a new cell
    patch                       |        0        |        1        |        2        |

A batch of patches is fetched at once. Each goes back as soon as its new cells are in it.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.paged_attention.layout import Rows, View, expand
from pallas_kernels.paged_attention.tpu_pipeline import Copy, Ref

PATCH_CELLS = 16
BATCH_BYTES = 1 << 20
MOST_IN_A_BATCH = 32  # each has two semaphores


class Patches(NamedTuple):
    """`[patches]` a field."""

    page: Array
    cell: Array  # of the page, where the patch starts
    first: Array  # of the patch's new cells, counted from there
    count: Array  # type: ignore[assignment]
    token: Array  # index in the batch of the first one's token


def lay_out(keys: Array, values: Array, pool: Array) -> Array:
    """`[kv_heads, tokens, 1, 2 * head_dim]`. Tokens lie on an untiled axis, in 32 bits so that no two share a line."""
    return jnp.concatenate([keys, values], axis=-1).astype(pool.dtype).astype(jnp.float32).swapaxes(0, 1)[:, :, None]


def list_patches(rows: Rows, view: View, tokens: int, page_size: int, chosen: Array) -> tuple[Array, Array]:
    """`[fields of Patches, patches]` for the `chosen` rows, and how many of them are used."""
    size = math.gcd(page_size, PATCH_CELLS)
    begin, end = view.cells_before(rows.position), view.cells_before(rows.position + rows.count)
    per_row = jnp.where(chosen & (begin < end), -(-end // size) - begin // size, 0)
    row, index, _ = expand(per_row, jnp.arange(min(tokens, 2 * len(rows.count) + tokens // size)))
    start = (begin[row] // size + index) * size
    first, last = jnp.maximum(begin[row], start), jnp.minimum(end[row], start + size)
    token = (jnp.cumsum(rows.count) - rows.count - rows.position)[row] + view.offset + first * view.stride
    page = rows.page_table[rows.slot[row], start // page_size]
    return jnp.stack(Patches(page, start % page_size, first - start, last - first, token)), per_row.sum()


def write(patches: Ref, used: Array, core: Array, fresh: Ref, pool: Ref, stride: int) -> None:
    """Store a core's patches, and wait until they are in HBM."""
    _, kv_heads, page_size, width = pool.shape
    size = math.gcd(page_size, PATCH_CELLS)
    batch = min(max(BATCH_BYTES // (kv_heads * size * stride * width * pool.dtype.itemsize), 1), MOST_IN_A_BATCH)

    def run(old: Ref, new: Ref, old_done: Ref, new_done: Ref) -> None:
        def copies(place: Array, patch: Patches) -> tuple[Copy, Copy, Copy]:
            """The patch in, its tokens in, and the patch out."""
            cells = pool.at[patch.page, :, pl.ds(pl.multiple_of(patch.cell, size), size)]
            span = (patch.count - 1) * stride + 1
            tokens, target = fresh.at[:, pl.ds(patch.token, span)], new.at[place, :, pl.ds(0, span)]
            return (
                pltpu.make_async_copy(cells, old.at[place], old_done.at[place]),
                pltpu.make_async_copy(tokens, target, new_done.at[place]),
                pltpu.make_async_copy(old.at[place], cells, old_done.at[place]),
            )

        def fetch(place: Array, patch: Patches) -> None:
            for copy in copies(place, patch)[:2]:
                copy.start()

        def change(place: Array, patch: Patches) -> None:
            *fetches, store = copies(place, patch)
            for copy in fetches:
                copy.wait()
            old[place] = _with_new_cells(old[place], new.at[place], patch, stride)
            store.start()

        def visit(stage: Callable[[Array, Patches], None], first: Array, place: Array) -> None:
            stage(place, Patches(*(patches[core, field, first + place] for field in range(len(Patches._fields)))))

        @pl.loop(0, pl.cdiv(used, batch))
        def _(turn: Array) -> None:
            for stage in fetch, change, lambda place, patch: copies(place, patch)[2].wait():
                pl.loop(0, jnp.minimum(used - turn * batch, batch))(partial(visit, stage, turn * batch))

    old = pltpu.VMEM((batch, kv_heads, size, width), pool.dtype)
    new = pltpu.VMEM((batch, kv_heads, size * stride, 1, width), fresh.dtype)
    pl.run_scoped(run, old, new, *[pltpu.SemaphoreType.DMA((batch,))] * 2)


def _with_new_cells(cells: Array, tokens: Ref, patch: Patches, stride: int) -> Array:
    line = lax.broadcasted_iota(jnp.int32, cells.shape, 1)

    def place(index: Array, lines: Array) -> Array:
        return jnp.where(line == patch.first + index, tokens[:, index * stride], lines)

    changed: Array = lax.fori_loop(0, patch.count, place, cells.astype(tokens.dtype))
    return changed.astype(cells.dtype)
