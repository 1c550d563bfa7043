"""Decides where a request's KV comes from and goes to: the device's pool, the prefix cache in it, or the host."""

from collections.abc import Callable
from typing import NamedTuple

from jaxserve.core.messages import Rank
from jaxserve.core.plan import NO_PAGE
from jaxserve.core.shapes import Shapes
from jaxserve.scheduler.kv.page_pool import PagePool, SwapSpace
from jaxserve.scheduler.kv.state_cache import StateCache
from jaxserve.scheduler.request import Lease, Request, SwappedKV, TableEntry


class PrefixHit(NamedTuple):
    """Where a request can start, and the pages that it needs there. They are held until `open` or `release_hit`."""

    cursor: int
    pages: dict[TableEntry, int]  # on the device
    host_pages: dict[TableEntry, int]
    shared: int  # tokens that it could have skipped, given a recurrent state there


class KVCacheManager:
    def __init__(self, shapes: Shapes, *, prefix_caching: bool) -> None:
        self._shapes = shapes
        self.caching = prefix_caching
        self._whole_table = shapes.windows.index(None) if None in shapes.windows else None  # one with no window
        self.clear()

    def clear(self) -> None:
        shapes = self._shapes
        self.host = SwapSpace(shapes.host_pages)
        self.states = StateCache(shapes)
        self.pool = PagePool(shapes.pages, self.host.spill if shapes.host_pages and shapes.swaps else None)

    def _keyed(self, tokens: int) -> int:
        """Returns how many pages of so many tokens other requests may share."""
        return tokens // self._shapes.page_size if self.caching else 0

    def entries(self, cursor: int, end: int) -> list[TableEntry]:
        """Returns the table entries that are held at `cursor` and have tokens before `end`, in order of position."""
        spans = self._shapes.spans(cursor, end)
        indices = range(min(span.start for span in spans), self._shapes.pages_for(end))
        return [(table, index) for index in indices for table, span in enumerate(spans) if index in span]

    # While it waits

    def has_page(self, request: Request, index: int) -> bool:
        """Says whether the prefix cache has a request's page, judging by one table."""
        key = _key(request, (self._whole_table or 0, index))
        return key in self.pool or key in self.host.pool

    def cached_tokens(self, request: Request, known: int = 0) -> int:
        """Estimates a prefix hit of at least `known` tokens. Unlike `longest_start`, it ignores windows."""
        size = self._shapes.page_size
        for index in range(known // size, self._keyed(request.reusable)):
            if not self.has_page(request, index):
                if self._whole_table is not None:
                    break
            elif self.states.allow(request.keys[index]):
                known = (index + 1) * size
        return known

    def keys_at(self, request: Request, cursor: int) -> list[bytes]:
        """Returns the keys of the pages that a hit needs, to reach the last end of a page up to `cursor`."""
        end = self._keyed(cursor) * self._shapes.page_size
        return [_key(request, entry) for entry in self.entries(end, end)] if end else []

    # Admission

    def hold_hit(self, request: Request) -> PrefixHit:
        cursor, shared = self.longest_start(request)
        hit = PrefixHit(cursor, {}, {}, shared)
        keyed = self._keyed(min(cursor, request.reusable))
        for entry in self.entries(cursor, cursor):
            key = _key(request, entry) if entry[1] < keyed else b""  # which no page has
            if (page := self.pool.take_cached(key)) is not None:
                hit.pages[entry] = page
            elif (host_page := self.host.pool.take_cached(key)) is not None:
                hit.host_pages[entry] = host_page
            else:
                assert request.swapped
                hit.host_pages[entry] = self.host.pool.hold(request.swapped.host_pages[entry])
        return hit

    def longest_start(self, request: Request) -> tuple[int, int]:
        """Returns the `cursor` and `shared` of a `PrefixHit`. A table with a window needs only its last pages."""
        size = self._shapes.page_size
        swapped = request.swapped
        keyed = self._keyed(request.reusable)
        saved = swapped.source.computed if swapped else 0

        def kept(entry: TableEntry) -> bool:
            if swapped and entry[1] < saved // size and entry in swapped.host_pages:
                return True
            return entry[1] < keyed and ((key := _key(request, entry)) in self.pool or key in self.host.pool)

        cursor = shared = 0
        windows = self._shapes.windows
        unbroken_from = [0] * len(windows)
        for index in range(max(keyed, saved // size)):
            unbroken_from = [at if kept((table, index)) else index + 1 for table, at in enumerate(unbroken_from)]
            end = (index + 1) * size
            if all(at <= span.start for at, span in zip(unbroken_from, self._shapes.spans(end, end), strict=True)):
                shared = end
                if self.states.allow(request.keys[index]):
                    cursor = end
            elif any(at and window is None for at, window in zip(unbroken_from, windows, strict=True)):
                break
        if swapped is None or (swapped.state is None and self._shapes.recurrent):
            return cursor, shared
        whole = all(entry in swapped.host_pages or kept(entry) for entry in self.entries(saved, saved))
        return max(cursor, saved) if whole else cursor, shared

    def release_hit(self, hit: PrefixHit) -> None:
        self.pool.release(list(hit.pages.values()))
        self.host.pool.release(list(hit.host_pages.values()))

    def prefetch(self, request: Request, hit: PrefixHit, room: Callable[[], float]) -> bool:
        """Returns True if this step has no room for all of a hit's copies, and then copies those that fit."""
        keyed = self._keyed(min(hit.cursor, request.reusable))
        entries = [entry for entry in hit.host_pages if entry[1] < keyed]
        if too_many := bool(entries) and len(entries) > (count := room()):
            pages = self.pool.take(int(count))
            for entry, page in zip(entries, pages, strict=False):
                self.host.load(hit.host_pages[entry], page)
                self.pool.publish(page, _key(request, entry))
            self.pool.release(pages)
        return too_many

    def open(self, request: Request, rank: Rank, slot: int, hit: PrefixHit, reach: int) -> Lease:
        """Brings the whole of a hit to the device, and adds pages for the rest of the request."""
        cursor, swapped = hit.cursor, request.swapped
        pages = hit.pages | dict(zip(hit.host_pages, self.pool.take(len(hit.host_pages)), strict=True))
        for entry, host_page in hit.host_pages.items():
            self.host.load(host_page, pages[entry])
            if entry[1] < self._keyed(cursor):
                self.pool.publish(pages[entry], _key(request, entry))
        self.host.pool.release(list(hit.host_pages.values()))
        if swapped and swapped.state is not None and swapped.source.computed == cursor:
            self.states.swap_in(slot, swapped.state)
        elif cursor >= self._shapes.page_size:
            self.states.restore(slot, request.keys[cursor // self._shapes.page_size - 1])
        self.drop_swapped(request)

        filled = range(self._shapes.pages_for(cursor))
        count = len(self._shapes.windows)
        tables = [[pages.get((table, index), NO_PAGE) for index in filled] for table in range(count)]
        resumed = request.cached_tokens is not None
        lease = Lease(request, rank, slot, tables, cursor, resumed, kept_from=cursor, reach=reach, listed=len(filled))
        if self._shapes.state_snapshots:  # where it parts from an earlier prompt, and where a repeat of it would start
            last = self._keyed(len(request.tokens) - 1) * self._shapes.page_size
            lease.snapshot_at = tuple(sorted({end for end in (hit.shared, last) if end > cursor}))
        self.grow(lease)
        return lease

    # While it runs

    def lacking(self, lease: Lease) -> list[int]:
        """Returns how many more pages each table needs for the lease's `reach`."""
        spans = self._shapes.spans(lease.kept_from, lease.reach)
        return [span.stop - len(table) for span, table in zip(spans, lease.tables, strict=True)]

    def grow(self, lease: Lease) -> None:
        for table, count in zip(lease.tables, self.lacking(lease), strict=True):
            table += self.pool.take(count)
        lease.covered = min(map(len, lease.tables)) * self._shapes.page_size

    def advance(self, lease: Lease) -> None:
        """Publishes the pages that a lease has filled, and releases those that its windows have passed."""
        for index in range(self._keyed(lease.kept_from), self._keyed(lease.computed)):
            for number, table in enumerate(lease.tables):
                self.pool.publish(table[index], _key(lease.request, (number, index)))
        before, after = (self._shapes.spans(cursor, 0) for cursor in (lease.kept_from, lease.computed))
        for table, old, new in zip(lease.tables, before, after, strict=True):
            if old.start < new.start:
                self.pool.release(table[old.start : new.start])
                table[old.start : new.start] = [NO_PAGE] * (new.start - old.start)
                lease.covered = 0
        lease.kept_from = lease.computed

    def swap_out(self, victim: Lease, cursor: int) -> None:
        """Copies a victim's pages up to `cursor`. The copy follows the row in flight, so it has that row's KV too."""
        request = victim.request
        confirmed = self._keyed(victim.computed)
        entries = self.entries(victim.kept_from, cursor)
        host_pages = self.host.store(
            (victim.tables[table][index], _key(request, (table, index)) if index < confirmed else None)
            for table, index in (entries if self._shapes.swaps else ())
        )
        state = self.states.swap_out(victim.slot) if len(host_pages) == len(entries) and cursor else None
        request.swapped = SwappedKV(victim, dict(zip(entries, host_pages, strict=False)), state)

    def drop_swapped(self, request: Request) -> None:
        if swapped := request.swapped:
            self.host.pool.release(list(swapped.host_pages.values()))
            self.states.host.release([] if swapped.state is None else [swapped.state])
            request.swapped = None

    def invalidate(self, lease: Lease) -> None:
        """Uncaches the prefix of a request whose logits were not finite, since the bad values may be in it."""
        request = lease.request
        indices = range(self._keyed(lease.computed))
        keys = [_key(request, (table, index)) for index in indices for table in range(len(lease.tables))]
        self.pool.forget(keys)
        self.host.pool.forget(keys)
        self.states.cache.forget(request.keys[index] for index in indices)


def _key(request: Request, entry: TableEntry) -> bytes:
    table, index = entry
    return request.keys[index] + table.to_bytes(2)
