"""The page pools of the device and the host: who holds each page, and which pages a key can find again."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxserve.core.plan import Copy
from jaxserve.core.step_stats import Copied


class PagePool:
    """Each page is held (it has references), cached (it has none, but has a key) or free.

    A cached page whose key is claimed is spared, until no other is left and `give_way` has dropped its claims.
    """

    def __init__(self, size: int, spill: Callable[[int, bytes], None] | None = None) -> None:
        """`spill` is told of each page that is evicted, with its key."""
        self._spill = spill
        self.references = [0] * size
        self.free = list(reversed(range(size)))
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.spared: set[int] = set()  # cached too, but not in `cached`
        self.claims = Counter[bytes]()
        self.give_way: Callable[[], None] | None = None  # drops a claim; whoever makes claims sets it
        self.key_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached) + len(self.spared)

    def take(self, count: int) -> list[int]:
        """Holds `count` pages to write to, evicting cached ones when none is free."""
        while len(self.free) < count:
            while self.give_way and not self.cached:
                self.give_way()
            page = next(iter(self.cached))
            if self._spill:
                self._spill(page, self.key_of[page])
            self.forget([self.key_of[page]])
        pages = [self.free.pop() for _ in range(count)]
        for page in pages:
            self.references[page] = 1
        return pages

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def take_cached(self, key: bytes) -> int | None:
        """Holds the page that is published under this key, if there is one."""
        return self.hold(self._page_of[key]) if key in self._page_of else None

    def hold(self, page: int) -> int:
        self.cached.pop(page, None)
        self.spared.discard(page)
        self.references[page] += 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and what remains of it can still be found.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                if page not in self.key_of:
                    self.free.append(page)
                elif self.key_of[page] in self.claims:
                    self.spared.add(page)
                else:
                    self.cached[page] = None

    def claim(self, keys: Sequence[bytes]) -> None:
        self.claims.update(keys)
        for page in map(self._page_of.get, keys):
            if page is not None and page in self.cached:
                del self.cached[page]
                self.spared.add(page)

    def unclaim(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            if count := self.claims.pop(key) - 1:
                self.claims[key] = count
            elif (page := self._page_of.get(key)) in self.spared:
                self.spared.remove(page)
                self.cached[page] = None

    def publish(self, page: int, key: bytes) -> None:
        """Lets others find a full page. If two requests computed the same page, the first one's stays."""
        if self._page_of.setdefault(key, page) == page:
            self.key_of[page] = key

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self._page_of.pop(key, None)) is None:
                continue
            del self.key_of[page]
            if not self.references[page]:
                self.cached.pop(page, None)
                self.spared.discard(page)
                self.free.append(page)

    def available_after(self, holdings: Iterable[Sequence[int]]) -> Iterator[int]:
        """Yields how many pages would be available after each of `holdings` is released in turn."""
        available = self.available
        released = Counter[int]()
        for pages in holdings:
            released.update(pages)
            available += sum(released[page] == self.references[page] for page in pages)
            yield available


class SwapSpace:
    """The pages in host memory: those of preempted requests, and those that the prefix cache had no room for.

    A preempted request holds its pages here, so they push out cached ones and are never pushed out themselves. With
    `--preemption recompute` the pool has no pages, and so is always full.
    """

    def __init__(self, size: int) -> None:
        self.pool = PagePool(size)
        self.copies: list[Copy] = []  # for the next step, which makes them in this order before it writes any page

    @property
    def copied(self) -> Copied:
        """The numbers of pages that the next step copies out and in, as planned so far."""
        out = sum([copy.out for copy in self.copies])
        return out, len(self.copies) - out

    def store(self, pages: Iterable[tuple[int, bytes | None]]) -> list[int]:
        """Holds a copy of each `(device page, key)`, until there is no more room. A page with no key is private."""
        host_pages = []
        for page, key in pages:
            if key and (found := self.pool.take_cached(key)) is not None:
                host_pages.append(found)
                continue
            if not self.pool.available:
                break
            host_pages += self.pool.take(1)
            self.copies.append(Copy(page, host_pages[-1], out=True))
            if key:
                self.pool.publish(host_pages[-1], key)
        return host_pages

    def spill(self, page: int, key: bytes) -> None:
        self.pool.release(self.store([(page, key)]))

    def load(self, host_page: int, page: int) -> None:
        self.copies.append(Copy(page, host_page, out=False))
