"""The TPU kernel's first stage, which stores the batch's keys and values. XLA's scatter moves a vector at a time.

A copy cannot split a vector register, and one holds 16 KV positions of a page, or 32 of 8 bits. So the pool changes
by patches of that many:

    a page    | . . . . . . . . | . . . . . n n n | n n n n n n n n | n n . . . . . . |    n: a new position
    patch                       |        0        |        1        |        2        |

A batch of patches is fetched at once. Each goes back as soon as its new KV is in it.

The scales of an int8 page are one sublane, which its patches share. They follow one another, so each takes the scales
over from the one before, and the last in the batch stores them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import Ref
from pallas_kernels.paged_attention.layout import View
from pallas_kernels.paged_attention.pool import Pool, Scaled, encode, kv_dtype_of, kv_vectors
from pallas_kernels.paged_attention.tpu_pipeline import Copy
from pallas_kernels.ragged import Rows, expand

BATCH_BYTES = 1 << 20
MOST_IN_A_BATCH = 32  # patches of vectors and of scales together; each has two semaphores


class Patches(NamedTuple):
    """The patches to store. Each field is `[patches]`."""

    page: Array
    offset: Array  # in the page, where the patch starts
    first: Array  # of the patch's new positions, counted from there
    count: Array  # type: ignore[assignment]
    token: Array  # index in the batch of the first one's token


class Write(NamedTuple):
    """What a launch stores."""

    fresh: Ref  # from `lay_out`
    patches: Ref  # `[cores, fields of Patches, patches]`
    used: Ref  # `[cores]`: how many of each core's patches


class Leaf(NamedTuple):
    """The KV vectors or the scales: where they are in HBM, and a batch's buffers with their semaphores."""

    pool: Ref
    fresh: Ref
    old: Ref  # [batch, kv_heads, ...] patches
    new: Ref  # [batch, kv_heads, tokens, 1, lanes]
    old_done: Ref
    new_done: Ref


def lay_out(keys: Array, values: Array, pool: Pool) -> Pool:
    """Returns `[kv_heads, tokens, 1, lanes]`. Tokens lie on an untiled axis, in 32 bits so that none share a sublane.

    A token's scales fill their sublane, so that they are in the right lane at any KV position.
    """
    encoded = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[:, :, None], encode(keys, values, kv_dtype_of(pool)))
    if isinstance(pool, Scaled):
        return Scaled(_widen(encoded.vectors), encoded.scales[..., None].repeat(pool.scales.shape[3], axis=3))
    return _widen(encoded)


def list_patches(rows: Rows, view: View, tokens: int, vectors: Array, chosen: Array) -> tuple[Array, Array]:
    """Returns `[fields of Patches, patches]` for the `chosen` rows, and how many of them are used."""
    page_size, size = vectors.shape[2], _patch_size(vectors)
    begin, end = view.kv_length_before(rows.position), view.kv_length_before(rows.position + rows.count)
    per_row = jnp.where(chosen & (begin < end), -(-end // size) - begin // size, 0)
    row, index, _ = expand(per_row, jnp.arange(min(tokens, 2 * len(rows.count) + tokens // size)))
    start = (begin[row] // size + index) * size
    first, last = jnp.maximum(begin[row], start), jnp.minimum(end[row], start + size)
    token = (rows.first - rows.position)[row] + view.offset + first * view.stride
    page = rows.page_table[rows.slot[row], start // page_size]
    return jnp.stack(Patches(page, start % page_size, first - start, last - first, token)), per_row.sum()


def store(write: Write, core: Array, pool: Ref, stride: int) -> None:
    """Stores a core's patches, and waits until they are in HBM."""
    vectors = kv_vectors(pool)
    used = write.used[core]
    pairs = list(zip(jax.tree.leaves(pool), jax.tree.leaves(write.fresh), strict=True))
    (_, kv_heads, _, width), size = vectors.shape, _patch_size(vectors)
    fitting = BATCH_BYTES // (kv_heads * size * stride * width * vectors.dtype.itemsize)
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
    """A run of a core's patches. Each has an `entry` in the buffers."""

    patches: Ref  # `[cores, fields of Patches, patches]`
    core: Array
    first: Array
    size: Array
    stride: int
    vectors: Leaf
    scales: Leaf | None = None

    def fetch(self, entry: Array) -> None:
        patch = self._patch(entry)
        for leaf in filter(None, (self.vectors, self.scales)):
            for copy in self._fetches(leaf, entry, patch):
                copy.start()

    def change(self, entry: Array) -> None:
        patch, vectors, scales = self._patch(entry), self.vectors, self.scales
        for leaf in filter(None, (vectors, scales)):
            for copy in self._fetches(leaf, entry, patch):
                copy.wait()
        changed = self._with_new_kv(_widen(vectors.old[entry]), 1, patch.first, vectors.new.at[entry], patch.count)
        vectors.old[entry] = _narrow(changed, vectors.old.dtype)
        self._store(vectors, entry, patch).start()
        if scales:
            shared = scales.old[entry - self._shares_page(patch, entry - 1).astype(jnp.int32)]
            first = patch.offset + patch.first
            scales.old[entry] = self._with_new_kv(shared, 2, first, scales.new.at[entry], patch.count)
            pl.when(~self._shares_page(patch, entry + 1))(self._store(scales, entry, patch).start)

    def finish(self, entry: Array) -> None:
        patch = self._patch(entry)
        self._store(self.vectors, entry, patch).wait()
        if self.scales:
            pl.when(~self._shares_page(patch, entry + 1))(self._store(self.scales, entry, patch).wait)

    def _patch(self, entry: Array) -> Patches:
        return Patches(*(self.patches[self.core, field, self.first + entry] for field in range(len(Patches._fields))))

    def _shares_page(self, patch: Patches, entry: Array) -> Array:
        """Returns whether the batch has a patch of the same page at this entry."""
        inside = jnp.clip(entry, 0, self.size - 1)
        return (inside == entry) & (self._patch(inside).page == patch.page)

    def _in_pool(self, leaf: Leaf, patch: Patches) -> Ref:
        if leaf is self.scales:
            return leaf.pool.at[patch.page]
        size = leaf.old.shape[2]
        return leaf.pool.at[patch.page, :, pl.ds(pl.multiple_of(patch.offset, size), size)]

    def _fetches(self, leaf: Leaf, entry: Array, patch: Patches) -> tuple[Copy, Copy]:
        """Returns the copies that fetch the patch and its tokens."""
        span = (patch.count - 1) * self.stride + 1
        tokens = leaf.fresh.at[:, pl.ds(patch.token, span)]
        target = leaf.new.at[entry, :, pl.ds(0, span)]
        return (
            pltpu.make_async_copy(self._in_pool(leaf, patch), leaf.old.at[entry], leaf.old_done.at[entry]),
            pltpu.make_async_copy(tokens, target, leaf.new_done.at[entry]),
        )

    def _store(self, leaf: Leaf, entry: Array, patch: Patches) -> Copy:
        return pltpu.make_async_copy(leaf.old.at[entry], self._in_pool(leaf, patch), leaf.old_done.at[entry])

    def _with_new_kv(self, old: Array, axis: int, first: Array, tokens: Ref, count: Array) -> Array:
        position = lax.broadcasted_iota(jnp.int32, old.shape, axis)

        def put(index: Array, old: Array) -> Array:
            return jnp.where(position == first + index, tokens[:, index * self.stride], old)

        return lax.fori_loop(0, count, put, old)


def _patch_size(vectors: Ref) -> int:
    return math.gcd(vectors.shape[2], 32 if vectors.dtype.itemsize == 1 else 16)


def _widen(vectors: Array) -> Array:
    """Widens to 32 bits. Bytes go as signed integers, which every generation converts both ways with no loss."""
    return vectors.view(jnp.int8).astype(jnp.int32) if vectors.dtype.itemsize == 1 else vectors.astype(jnp.float32)


def _narrow(vectors: Array, dtype: jnp.dtype) -> Array:
    return vectors.astype(jnp.int8).view(dtype) if dtype.itemsize == 1 else vectors.astype(dtype)
