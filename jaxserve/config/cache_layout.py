"""Which array and which page table each layer uses, so that pages of one size serve every kind of attention.

A page has room for `pools` layers. Layers with one window are dealt to as many tables as they need, and a request has
its own pages in each. With a full layer after every two windowed ones:

    layer   0  1  2  3  4  5
    pool    0  0  0  1  1  1
    table   0  1  2  0  1  2      windows: (512, 512, None)
"""

from collections import Counter
from typing import NamedTuple

from jaxserve.config.model import ModelSpec


class LayerPlace(NamedTuple):
    cache: int  # the pools come first, then each recurrent layer's state
    table: int


class Layout(NamedTuple):
    pools: int
    states: int
    windows: tuple[int | None, ...]  # by table
    places: tuple[LayerPlace, ...]  # by layer


def lay_out(spec: ModelSpec, borrowed: int | None = None) -> Layout:
    """A draft model has a pool for each layer, all under one `borrowed` table of the target's."""
    if borrowed is not None:
        return Layout(spec.layers, 0, (), tuple(LayerPlace(layer, borrowed) for layer in range(spec.layers)))
    counts = Counter(kind.window for kind in spec.kinds if not kind.recurrent)
    pools = min(counts.values())
    windows = tuple(window for window, count in counts.items() for _ in range(-(-count // pools)))
    places, seen, states = [], Counter[int | None](), 0
    for kind in spec.kinds:
        if kind.recurrent:
            places.append(LayerPlace(pools + states, 0))
            states += 1
        else:
            pool, table = divmod(seen[kind.window], windows.count(kind.window))
            places.append(LayerPlace(pool, windows.index(kind.window) + table))
            seen[kind.window] += 1
    return Layout(pools, states, windows, tuple(places))
