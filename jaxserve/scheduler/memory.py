"""Where a request's KV comes from and goes to: the device's pool, the prefix cache in it, and the host behind both."""

from collections.abc import Callable

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.host import HostTier
from jaxserve.scheduler.pages import PagePool
from jaxserve.scheduler.request import Lease, Request, Snapshot


class Memory:
    def __init__(self, shapes: Shapes, *, prefix_caching: bool) -> None:
        self.host = HostTier(shapes.host_pages)
        self.pool = PagePool(shapes.pages, self.host.spill if shapes.host_pages else None)
        self._shapes, self._caching = shapes, prefix_caching

    def _keyed(self, tokens: int) -> int:
        """How many pages of so many tokens others may share."""
        return tokens // self._shapes.page_size if self._caching else 0

    def take_hit(self, request: Request) -> list[int]:
        """Hold the leading pages that the device still has."""
        return self.pool.take_cached(request.keys[page] for page in range(self._keyed(request.reusable)))

    def _take_host_hit(self, request: Request, after: int) -> list[int]:
        """Hold the pages that follow a hit. Do so before the device's are taken, since those may spill onto them."""
        return self.host.pool.take_cached(request.keys[page] for page in range(after, self._keyed(request.reusable)))

    def prefetch(self, request: Request, hit: list[int], room: Callable[[], float]) -> bool:
        """If the host has more for a request than this step has room to copy, move that much into the prefix cache."""
        places = self._take_host_hit(request, len(hit))
        if too_many := bool(places) and len(places) > (count := room()):
            pages = self.pool.take(int(count))
            self.host.load(places, pages)
            for index, page in enumerate(pages, len(hit)):
                self.pool.publish(page, request.keys[index])
            self.pool.release(pages)
        self.host.pool.release(places)
        return too_many

    def open(self, request: Request, slot: int, hit: list[int], lacking: int) -> Lease:
        """Add `lacking` pages to a hit, and fill as many of them as the host can."""
        size, snapshot = self._shapes.page_size, request.snapshot
        held = places = self._take_host_hit(request, len(hit))
        computed = (len(hit) + len(places)) * size
        if snapshot and (length := snapshot.length(size)) > computed:
            places, computed = snapshot.places[len(hit) :], length
        pages = self.pool.take(lacking)
        self.host.load(places, pages)
        self.host.pool.release(held)
        self.drop_snapshot(request)
        lease = Lease(request, slot, hit + pages, computed, resumed=snapshot is not None)
        self.publish(lease, len(hit) * size)
        return lease

    def publish(self, lease: Lease, since: int) -> None:
        """Let others find the pages that a lease has filled since it had so many tokens."""
        for index in range(self._keyed(since), self._keyed(lease.computed)):
            self.pool.publish(lease.pages[index], lease.request.keys[index])

    def take_snapshot(self, victim: Lease, cursor: int) -> None:
        """Copy a victim's pages up to `cursor`. The copy follows the row in flight, so it has that row's KV too."""
        request, confirmed = victim.request, self._keyed(victim.computed)
        pages = enumerate(victim.pages[: self._shapes.pages_for(cursor)])
        places = self.host.store((page, request.keys[index] if index < confirmed else None) for index, page in pages)
        request.snapshot = Snapshot(victim, places)

    def drop_snapshot(self, request: Request) -> None:
        if request.snapshot:
            self.host.pool.release(request.snapshot.places)
            request.snapshot = None

    def distrust(self, lease: Lease) -> None:
        """Its logits were not finite, and the bad values may have come from its prefix hit."""
        keys = [lease.request.keys[index] for index in range(self._keyed(lease.computed))]
        self.pool.forget(keys)
        self.host.pool.forget(keys)
