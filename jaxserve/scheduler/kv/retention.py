"""Decides which cached pages are evicted last, by claiming them in the pool. With no claims, the pool is plain LRU.

Pages that nobody has claimed go first. Those of conversations that are between turns go next (`conversations.py`).
Those that a waiting request will use go last, and of them the latest arrival's first.
"""

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.conversations import Conversations
from jaxserve.scheduler.kv.manager import KVCacheManager
from jaxserve.scheduler.request import Lease, Request

# A step looks up at most so many waiting requests again, and stops once it has claimed so many pages.
REFRESHED_REQUESTS, REFRESHED_PAGES = 4, 64


class Retention:
    def __init__(self, kv_cache: KVCacheManager, shapes: Shapes) -> None:
        self._kv_cache = kv_cache
        self._page_size = shapes.page_size
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # the next to be looked up again comes first
        self._claims: dict[Request, list[bytes]] = {}
        self._last_kept: Request | None = None
        self.clear()

    def clear(self) -> None:
        """Starts afresh on the cache's present pool. No request may be waiting."""
        self.conversations = Conversations(self._kv_cache.pool, self._page_size)
        self._kv_cache.pool.give_way = self._give_way

    def look_up(self, request: Request) -> int:
        """Returns about how many of a request's tokens need no computing."""
        if sibling := self._sibling(request):
            return sibling.expected_hit
        saved = min(request.swapped.saved_tokens(self._page_size), request.reusable) if request.swapped else 0
        return max(self._kv_cache.cached_tokens(request), saved)

    def keep_for(self, request: Request) -> None:
        self._waiting[request] = None
        if not self._sibling(request):
            self._claim(request, request.expected_hit)
            self._last_kept = request

    def let_go(self, request: Request) -> None:
        del self._waiting[request]
        self._kv_cache.pool.unclaim(self._claims.pop(request, ()))
        if request is self._last_kept:
            self._last_kept = None

    def changed_hits(self) -> Iterator[tuple[Request, int]]:
        """Looks up the next few waiting requests, and yields those whose hit is no longer the expected one."""
        pages = 0
        for _ in range(min(len(self._waiting), REFRESHED_REQUESTS)):
            request = next(iter(self._waiting))
            self._waiting.move_to_end(request)
            if request.swapped:
                continue
            claimed = request.expected_hit if request in self._claims else 0
            if (hit := self._kv_cache.cached_tokens(request, known=claimed)) > claimed:
                self._claim(request, hit)
                pages += hit // self._page_size
            if hit != request.expected_hit:
                yield request, hit
            if pages >= REFRESHED_PAGES:
                return

    def note_end(self, lease: Lease, now: float) -> None:
        """Takes in a request that is ending, whose conversation may go on."""
        request = lease.request
        if self._kv_cache.caching and lease.computed >= len(request.spec.prompt) and not request.pooled:
            self.conversations.note_end(request, now, partial(self._kv_cache.keys_at, request), lease.computed)

    def _sibling(self, request: Request) -> Request | None:
        """Returns a waiting sample of the same prompt. Samples come together, and one look serves them all."""
        last = self._last_kept
        if last is None or last.tokens is not request.tokens or last.reusable != request.reusable:
            return None
        shares_pages = last.spec.cache_scope == request.spec.cache_scope and last.spec.adapter == request.spec.adapter
        return last if shares_pages else None

    def _claim(self, request: Request, hit: int) -> None:
        if keys := self._kv_cache.keys_at(request, hit):
            self._kv_cache.pool.claim(keys)
            self._kv_cache.pool.unclaim(self._claims.get(request, ()))
            self._claims[request] = keys

    def _give_way(self) -> None:
        if not self.conversations.drop_least_likely():
            self._kv_cache.pool.unclaim(self._claims.popitem()[1])
