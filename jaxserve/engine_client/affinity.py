"""Chooses among engines or servers: one that has seen the prompt's start, unless it is much busier than another."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate, batched, takewhile

from jaxserve.core.messages import RequestSpec
from jaxserve.core.shapes import Shapes

LEAST_SHARE = 0.125  # of a prompt; a smaller match, such as a chat template's header, is not worth any imbalance
SLACK = 0.25  # of the slots, by which a match may make one busier than the least busy


def _scope(spec: RequestSpec) -> tuple[str, str]:
    return spec.cache_scope, spec.adapter


class Affinity[T]:
    """Remembers which prefixes went to each target, for as many pages as a pool holds. A mistake only costs time."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._seen: dict[T, OrderedDict[int, None]] = {}  # targets, and the keys of each, least recently used first
        self._last: RequestSpec | None = None  # the samples of a prompt come together, and share its keys
        self._last_keys: list[int] = []

    def choose(self, spec: RequestSpec, loads: Mapping[T, int]) -> T:
        """Returns one of the candidates in `loads`, which says how many requests each has."""
        shapes = self._shapes
        least = min(loads.values())
        keys = self._keys(spec)
        most = least + max(SLACK * shapes.slots, 2)
        if least < shapes.slots:  # nobody queues while a slot is free
            most = min(most, shapes.slots - 1)

        def rank(target: T) -> tuple[int, int]:
            match = sum(1 for _ in takewhile(self._seen.get(target, {}).__contains__, keys))
            return -match * (match >= LEAST_SHARE * len(keys)), loads[target]

        in_turn = [
            *(target for target in loads if target not in self._seen),
            *(target for target in self._seen if target in loads),
        ]
        chosen = min((target for target in in_turn if loads[target] <= most), key=rank)
        self._seen[chosen] = seen = self._seen.pop(chosen, OrderedDict())
        for key in reversed(keys):  # as in a pool, a prefix is forgotten from its end
            seen[key] = seen.pop(key, None)
        while len(seen) > shapes.pages + shapes.host_pages * shapes.swaps:
            seen.popitem(last=False)
        return chosen

    def _keys(self, spec: RequestSpec) -> list[int]:
        if self._last is None or spec.prompt is not self._last.prompt or _scope(spec) != _scope(self._last):
            pages = batched(spec.prompt, self._shapes.page_size)
            keys = accumulate(pages, lambda key, page: hash((key, page)), initial=hash(_scope(spec)))
            self._last_keys = list(keys)[1:]
            self._last = spec
        return self._last_keys

    def forget(self, target: T) -> None:
        self._seen.pop(target, None)
