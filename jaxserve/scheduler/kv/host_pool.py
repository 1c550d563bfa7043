"""Pages in host memory: those of preempted requests, and those that the prefix cache had no room for."""

from collections.abc import Iterable

from jaxserve.core.plan import Copy
from jaxserve.core.step_stats import Copied
from jaxserve.scheduler.kv.page_pool import PagePool


class HostTier:
    """A second pool. A victim holds its pages here, so they push out cached ones and are never pushed out themselves.

    With `--preemption recompute` it has no pages, and so is always full.
    """

    def __init__(self, size: int) -> None:
        self.pool = PagePool(size)
        self.copies: list[Copy] = []  # for the next step, which makes them in this order before it writes any page

    @property
    def copied(self) -> Copied:
        """In the next step, so far."""
        out = sum([copy.out for copy in self.copies])
        return out, len(self.copies) - out

    def store(self, pages: Iterable[tuple[int, bytes | None]]) -> list[int]:
        """Hold a copy of each `(device page, key)`, until there is no more room. One with no key is private."""
        places = []
        for page, key in pages:
            if key and (found := self.pool.take_cached(key)) is not None:
                places.append(found)
                continue
            if not self.pool.available:
                break
            places += self.pool.take(1)
            self.copies.append(Copy(page, places[-1], out=True))
            if key:
                self.pool.publish(places[-1], key)
        return places

    def spill(self, page: int, key: bytes) -> None:
        self.pool.release(self.store([(page, key)]))

    def load(self, place: int, page: int) -> None:
        self.copies.append(Copy(page, place, out=False))
