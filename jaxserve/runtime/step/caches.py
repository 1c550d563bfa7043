"""Describes what the layers keep between steps, and copies pages and recurrent states out of it and back.

An item is one page of every pool, or one slot's state in every recurrent layer. It is a list with an entry for each
shape of cache, whose arrays are stacked over the caches of that shape, so that it moves in few transfers.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Cache, describe_cache
from jaxserve.models.sharding import shardings, total_bytes

type Item = list[Cache]

STAGING_BYTES = 2**30  # over all devices


class CacheKind(NamedTuple):
    """Says how the pools' pages, or the recurrent states, are copied and where the copies are kept."""

    caches: slice  # which of the model's caches are of this kind
    item: Item
    capacity: int  # how many copies can be kept
    device_capacity: int  # how many of the first ones are on the device; the others are in host memory
    copy_sizes: tuple[int, ...]  # how many items one call copies, most first

    @property
    def staging(self) -> int:
        """How many items may be on their way at once. Each has a second copy on the device meanwhile."""
        if not self.copy_sizes:
            return 0
        return min(max(STAGING_BYTES // total_bytes(self.item), 2 * max(self.copy_sizes)), 2**20)


class CacheKinds(NamedTuple):
    pages: CacheKind
    states: CacheKind


def describe_caches(model_context: ModelContext, shapes: Shapes) -> list[Cache]:
    """Returns the shapes of the pools, and then of the recurrent states."""
    pools = _describe(model_context, shapes.pages, shapes.page_size, recurrent=False)
    return pools + _describe(model_context, shapes.slots, shapes.page_size, recurrent=True)


def one_page(model_context: ModelContext, page_size: int) -> Item:
    """Returns the shapes of one page of every pool."""
    return _describe_item(_describe(model_context, 1, page_size, recurrent=False))


def one_state(model_context: ModelContext) -> Item:
    """Returns the shapes of one slot's state in every recurrent layer. It is empty if there is no such layer."""
    return _describe_item(_describe(model_context, 1, page_size=0, recurrent=True))


def cache_kinds(model_context: ModelContext, shapes: Shapes) -> CacheKinds:
    layout = model_context.layout
    pages = shapes.host_pages
    states = shapes.state_snapshots + shapes.host_states if layout.states else 0
    page = one_page(model_context, shapes.page_size)
    state = one_state(model_context)
    return CacheKinds(
        CacheKind(slice(layout.pools), page, pages, 0, (8, 1) if pages else ()),
        CacheKind(slice(layout.pools, None), state, states, shapes.state_snapshots, (1,) if states else ()),
    )


def zeros(tree: Any) -> Callable[[], Any]:
    """Returns a program that makes arrays of zeros, with the shapes and shardings of `tree`."""

    def make() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)

    return jax.jit(make, out_shardings=shardings(tree))


def export_items(caches: list[Cache], ids: Array) -> list[Item]:
    """Returns a copy of each of these pages or slots."""

    def gather(*arrays: Array) -> Array:
        return jnp.stack([array[ids] for array in arrays], axis=1)

    stacked = [jax.tree.map(gather, *(caches[index] for index in group)) for group in _group_by_shape(caches)]
    return [jax.tree.map(itemgetter(number), stacked) for number in range(len(ids))]


def import_items(caches: list[Cache], ids: Array, items: list[Item]) -> tuple[list[Cache], Array]:
    """Writes the items to these pages or slots. Also returns an array to wait on, since the caches are donated."""
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *items)
    updates: list[Cache] = [None] * len(caches)
    for group, stack in zip(_group_by_shape(caches), stacked, strict=True):
        for number, index in enumerate(group):
            updates[index] = jax.tree.map(itemgetter(number), stack)
    return jax.tree.map(lambda array, update: array.at[ids].set(update), caches, updates), ids + 1


def _describe(model_context: ModelContext, size: int, page_size: int, *, recurrent: bool) -> list[Cache]:
    """Returns the pools of `size` pages, or the states of `size` slots, each as a layer that uses it describes it."""
    layers = zip(model_context.layout.indices, model_context.spec.kinds, strict=True)
    users = {index.cache: kind for index, kind in layers if kind.recurrent == recurrent}
    if (heads := model_context.layout.pool_heads) and not recurrent:
        head_dim = model_context.spec.pool_head_dim
        users = {cache: kind._replace(kv_heads=heads, head_dim=head_dim) for cache, kind in users.items()}
    return [describe_cache(model_context, users[cache], size, page_size) for cache in sorted(users)]


def _describe_item(caches: Sequence[Cache]) -> Item:
    def stack(*arrays: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return arrays[0].update(shape=(len(arrays), *arrays[0].shape[1:]))

    return [jax.tree.map(stack, *(caches[index] for index in group)) for group in _group_by_shape(caches)]


def _group_by_shape(caches: Sequence[Cache]) -> list[list[int]]:
    """Returns the indices of the caches of each shape."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, cache in enumerate(caches):
        groups[tuple((array.shape, array.dtype) for array in jax.tree.leaves(cache))].append(index)
    return list(groups.values())
