"""The TPU kernel's first stage, which stores the batch's keys and values. XLA's scatter would move a line at a time.

A copy cannot split a vector register, and one holds 16 cells of a page, or 32 of 8 bits. So the pool changes by patches
of that many:

    a page    | . . . . . . . . | . . . . . n n n | n n n n n n n n | n n . . . . . . |    n: a new cell
    patch                       |        0        |        1        |        2        |

A batch of patches is fetched at once. Each goes back as soon as its new cells are in it.

The scales of an int8 page are one line, which its patches share. They follow one another, so each takes the line over
from the one before, and the last in the batch stores it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.paged_attention.layout import Rows, View, expand
from pallas_kernels.paged_attention.pool import Pool, Scaled, encode, kv_dtype_of, lines_of
from pallas_kernels.paged_attention.tpu_pipeline import Copy, Ref

BATCH_BYTES = 1 << 20
MOST_IN_A_BATCH = 32  # patches of lines and of scales together; each has two semaphores


class Patches(NamedTuple):
    """`[patches]` a field."""

    page: Array
    cell: Array  # of the page, where the patch starts
    first: Array  # of the patch's new cells, counted from there
    count: Array  # type: ignore[assignment]
    token: Array  # index in the batch of the first one's token


class Write(NamedTuple):
    """What a launch stores."""

    fresh: Ref  # from `lay_out`
    patches: Ref  # `[cores, fields of Patches, patches]`
    used: Ref  # `[cores]`: how many of each core's patches


class Leaf(NamedTuple):
    """The lines or the scales: where they are in HBM, and a batch's buffers with their semaphores."""

    pool: Ref
    fresh: Ref
    old: Ref  # [batch, kv_heads, ...] patches
    new: Ref  # [batch, kv_heads, tokens, 1, lanes]
    old_done: Ref
    new_done: Ref


def lay_out(keys: Array, values: Array, pool: Pool) -> Pool:
    """`[kv_heads, tokens, 1, lanes]`. Tokens lie on an untiled axis, in 32 bits so that no two share a line.

    A token's scales fill their line, so that they are in the right lane wherever their cell is.
    """
    cells = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[:, :, None], encode(keys, values, kv_dtype_of(pool)))
    if isinstance(pool, Scaled):
        return Scaled(_widen(cells.lines), cells.scales[..., None].repeat(pool.scales.shape[3], axis=3))
    return _widen(cells)


def list_patches(rows: Rows, view: View, tokens: int, lines: Array, chosen: Array) -> tuple[Array, Array]:
    """`[fields of Patches, patches]` for the `chosen` rows of a pool of such `lines`, and how many of them are used."""
    page_size, size = lines.shape[2], _patch_cells(lines)
    begin, end = view.cells_before(rows.position), view.cells_before(rows.position + rows.count)
    per_row = jnp.where(chosen & (begin < end), -(-end // size) - begin // size, 0)
    row, index, _ = expand(per_row, jnp.arange(min(tokens, 2 * len(rows.count) + tokens // size)))
    start = (begin[row] // size + index) * size
    first, last = jnp.maximum(begin[row], start), jnp.minimum(end[row], start + size)
    token = (rows.first - rows.position)[row] + view.offset + first * view.stride
    page = rows.page_table[rows.slot[row], start // page_size]
    return jnp.stack(Patches(page, start % page_size, first - start, last - first, token)), per_row.sum()


def store(write: Write, core: Array, pool: Ref, stride: int) -> None:
    """Store a core's patches, and wait until they are in HBM."""
    lines = lines_of(pool)
    used = write.used[core]
    pairs = list(zip(jax.tree.leaves(pool), jax.tree.leaves(write.fresh), strict=True))
    (_, kv_heads, _, width), size = lines.shape, _patch_cells(lines)
    fitting = BATCH_BYTES // (kv_heads * size * stride * width * lines.dtype.itemsize)
    batch = min(max(fitting, 1), MOST_IN_A_BATCH // len(pairs))

    def run(*scratch: tuple[Ref, ...]) -> None:
        leaves = [Leaf(*pair, *own) for pair, own in zip(pairs, scratch, strict=True)]

        @pl.loop(0, pl.cdiv(used, batch))
        def _(turn: Array) -> None:
            own = Batch(write.patches, core, turn * batch, jnp.minimum(used - turn * batch, batch), stride, *leaves)
            for stage in own.fetch, own.change, own.finish:
                pl.loop(0, own.size)(stage)

    def allocate(leaf: Ref, fresh: Ref) -> tuple[Ref, ...]:
        old = pltpu.VMEM((batch, kv_heads, min(size, leaf.shape[2]), leaf.shape[3]), leaf.dtype)
        new = pltpu.VMEM((batch, kv_heads, size * stride, *fresh.shape[2:]), fresh.dtype)
        return old, new, *[pltpu.SemaphoreType.DMA((batch,))] * 2

    pl.run_scoped(run, *(allocate(*pair) for pair in pairs))


@dataclass(frozen=True)
class Batch:
    """A run of a core's patches. Each has a `place` in the buffers."""

    patches: Ref  # `[cores, fields of Patches, patches]`
    core: Array
    first: Array
    size: Array
    stride: int
    lines: Leaf
    scales: Leaf | None = None

    def fetch(self, place: Array) -> None:
        patch = self._patch(place)
        for leaf in filter(None, (self.lines, self.scales)):
            for copy in self._fetches(leaf, place, patch):
                copy.start()

    def change(self, place: Array) -> None:
        patch, lines, scales = self._patch(place), self.lines, self.scales
        for leaf in filter(None, (lines, scales)):
            for copy in self._fetches(leaf, place, patch):
                copy.wait()
        changed = self._with_new_cells(_widen(lines.old[place]), 1, patch.first, lines.new.at[place], patch.count)
        lines.old[place] = _narrow(changed, lines.old.dtype)
        self._store(lines, place, patch).start()
        if scales:
            line = scales.old[place - self._shares_page(patch, place - 1).astype(jnp.int32)]
            first = patch.cell + patch.first
            scales.old[place] = self._with_new_cells(line, 2, first, scales.new.at[place], patch.count)
            pl.when(~self._shares_page(patch, place + 1))(self._store(scales, place, patch).start)

    def finish(self, place: Array) -> None:
        patch = self._patch(place)
        self._store(self.lines, place, patch).wait()
        if self.scales:
            pl.when(~self._shares_page(patch, place + 1))(self._store(self.scales, place, patch).wait)

    def _patch(self, place: Array) -> Patches:
        return Patches(*(self.patches[self.core, field, self.first + place] for field in range(len(Patches._fields))))

    def _shares_page(self, patch: Patches, place: Array) -> Array:
        """Whether the batch has a patch of the same page at this place."""
        inside = jnp.clip(place, 0, self.size - 1)
        return (inside == place) & (self._patch(inside).page == patch.page)

    def _in_pool(self, leaf: Leaf, patch: Patches) -> Ref:
        if leaf is self.scales:
            return leaf.pool.at[patch.page]
        size = leaf.old.shape[2]
        return leaf.pool.at[patch.page, :, pl.ds(pl.multiple_of(patch.cell, size), size)]

    def _fetches(self, leaf: Leaf, place: Array, patch: Patches) -> tuple[Copy, Copy]:
        """Of the patch, and of its tokens."""
        span = (patch.count - 1) * self.stride + 1
        tokens, target = leaf.fresh.at[:, pl.ds(patch.token, span)], leaf.new.at[place, :, pl.ds(0, span)]
        return (
            pltpu.make_async_copy(self._in_pool(leaf, patch), leaf.old.at[place], leaf.old_done.at[place]),
            pltpu.make_async_copy(tokens, target, leaf.new_done.at[place]),
        )

    def _store(self, leaf: Leaf, place: Array, patch: Patches) -> Copy:
        return pltpu.make_async_copy(leaf.old.at[place], self._in_pool(leaf, patch), leaf.old_done.at[place])

    def _with_new_cells(self, cells: Array, axis: int, first: Array, tokens: Ref, count: Array) -> Array:
        cell = lax.broadcasted_iota(jnp.int32, cells.shape, axis)

        def put(index: Array, cells: Array) -> Array:
            return jnp.where(cell == first + index, tokens[:, index * self.stride], cells)

        changed: Array = lax.fori_loop(0, count, put, cells)
        return changed


def _patch_cells(lines: Ref) -> int:
    return math.gcd(lines.shape[2], 32 if lines.dtype.itemsize == 1 else 16)


def _widen(lines: Array) -> Array:
    """To 32 bits. Bytes go as signed integers, which every generation converts both ways, and which keep each bit."""
    return lines.view(jnp.int8).astype(jnp.int32) if lines.dtype.itemsize == 1 else lines.astype(jnp.float32)


def _narrow(lines: Array, dtype: jnp.dtype) -> Array:
    return lines.astype(jnp.int8).view(dtype) if dtype.itemsize == 1 else lines.astype(dtype)
