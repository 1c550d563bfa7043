"""Has requests that arrive together compute a shared prefix once: the others wait for the first one's pages."""

from jaxserve.core.messages import Rank
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.request import Lease, Request


class SharedPrefixes:
    def __init__(self, kv_cache: KVCacheManager, shapes: Shapes, *, enabled: bool) -> None:
        self._kv_cache = kv_cache
        self._page_size = shapes.page_size
        self._enabled = enabled and (shapes.state_snapshots > 0 or not shapes.recurrent)
        self._leases: list[Lease] = []  # those with a whole page of their prompt left
        self._coming: dict[int, dict[bytes, Lease]] = {}  # by a page's index and key, who is about to cache it

    def refresh(self) -> None:
        """Takes in the progress of the steps that have been committed."""
        leases = self._leases
        self._leases = []
        self._coming = {}
        for lease in leases:
            self.add(lease)

    def add(self, lease: Lease) -> None:
        request = lease.request
        index = lease.computed // self._page_size
        if not (self._enabled and lease.open and index < len(request.spec.prompt) // self._page_size):
            return
        self._leases.append(lease)
        # Pages alone are no hit for a recurrent model, which also needs the snapshot that a later request makes.
        indices = [end // self._page_size - 1 for end in lease.snapshot_at if end > lease.computed]
        if not self._kv_cache.has_page(request, index):
            indices.append(index)
        for coming in indices:
            self._coming.setdefault(coming, {}).setdefault(request.keys[coming], lease)

    def awaited_by(self, request: Request, rank: Rank) -> bool:
        """Says whether a lease that ranks ahead is about to cache a page that the request lacks."""
        if request.swapped:
            return False
        pages = request.reusable // self._page_size
        found = (by_key.get(request.keys[index]) for index, by_key in self._coming.items() if index < pages)
        return any(lease and lease.open and lease.rank <= rank for lease in found)
