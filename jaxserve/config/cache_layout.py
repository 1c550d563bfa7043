"""Assigns each layer its cache and its page table, so that one set of page ids serves every kind of attention.

A page id names a page in every pool. Layers with one window are dealt to as many page tables as they need, and a
request has its own pages in each table. With a full layer after every two windowed ones:

    layer   0  1  2  3  4  5
    pool    0  0  0  1  1  1
    table   0  1  2  0  1  2      windows: (512, 512, None)

Any table may get any page id, so all pools have one shape even if the layers' pages differ. A pool then has the
narrowest heads, and a wider head lies in it as several. Layers that need only some of a page's heads each take one
section of it. With 8 KV heads of 256 in the windowed layers, and 2 of 512 in the full ones:

    a windowed layer's page   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
    two full layers' page     |   0   |   1   |   0   |   1   |
                                  section 0       section 1
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from jaxserve.config.model import LayerKind, ModelSpec

MOST_TABLES = 32  # more would cost the scheduler more than their fuller pages are worth


class CacheIndex(NamedTuple):
    """Says where a layer finds its cache and its page table."""

    cache: int  # the pools come first, then each recurrent layer's state
    table: int
    section: int = 0  # of each page


class Layout(NamedTuple):
    pools: int
    states: int
    windows: tuple[int | None, ...]  # for each table
    indices: tuple[CacheIndex, ...]  # for each layer
    pool_heads: int | None = None  # over all devices, if the layers' pages differ in shape


def lay_out(spec: ModelSpec, borrowed: int | None = None, tensor_size: int = 1) -> Layout:
    """Returns the layout. A draft model has all its pools under one `borrowed` table of the target's."""
    kinds = spec.kinds
    owners = {layer: kind for layer, kind in enumerate(kinds) if kind.keeps_pages}
    head_dim = spec.pool_head_dim
    heads = {layer: max(kind.kv_heads, tensor_size) * kind.head_dim // head_dim for layer, kind in owners.items()}
    pool_heads = math.lcm(*heads.values())
    mixed = len({kind.page_shape for kind in owners.values()}) > 1

    window_of = {layer: kind.window if borrowed is None else None for layer, kind in owners.items()}
    places, pages = _pack(window_of, {layer: pool_heads // own for layer, own in heads.items()})
    pools = _tightest_pools(pages.values()) if mixed and borrowed is None else min(pages.values())
    windows = tuple(window for window, count in pages.items() for _ in range(math.ceil(count / pools)))
    indices = {}
    for layer, (page, section) in places.items():
        pool, table = divmod(page, windows.count(window_of[layer]))
        first_table = windows.index(window_of[layer]) if borrowed is None else borrowed
        indices[layer] = CacheIndex(pool, first_table + table, section)

    recurrent = [layer for layer, kind in enumerate(kinds) if kind.recurrent]
    indices |= {layer: CacheIndex(pools + number, 0) for number, layer in enumerate(recurrent)}
    by_layer = tuple(indices[layer if layer in indices else _owner(kind, owners)] for layer, kind in enumerate(kinds))
    return Layout(pools, len(recurrent), windows if borrowed is None else (), by_layer, pool_heads if mixed else None)


def _pack(
    window_of: Mapping[int, int | None], sections: Mapping[int, int]
) -> tuple[dict[int, tuple[int, int]], Counter[int | None]]:
    """Fills pages with layers that have the same window and the same number of `sections` to a page.

    Returns each layer's page among those of its window, with its section, and how many pages each window has.
    """
    pages: Counter[int | None] = Counter()
    seen: Counter[Hashable] = Counter()
    open_page = {}
    places = {}
    for layer, window in window_of.items():
        group = window, sections[layer]
        section = seen[group] % sections[layer]
        seen[group] += 1
        if section == 0:
            open_page[group] = pages[window]
            pages[window] += 1
        places[layer] = open_page[group], section
    return places, pages


def _tightest_pools(pages: Collection[int]) -> int:
    """Returns the number of pools that leaves the fewest of each window's `pages` unused, with the fewest tables."""

    def cost(pools: int) -> tuple[int, int, int]:
        tables = sum(math.ceil(count / pools) for count in pages)
        return max(tables, MOST_TABLES), tables * pools, tables

    return min(range(1, min(pages) + 1), key=cost)


def _owner(reader: LayerKind, owners: Mapping[int, LayerKind]) -> int:
    """Returns the layer whose KV is read by one that keeps none."""
    return max(layer for layer, kind in owners.items() if kind.window == reader.window)
