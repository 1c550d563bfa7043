"""A pool's pages: who holds them, and which can be found again by the key of their content."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence


class PagePool:
    """Each page is held (it has references), cached (it has none, but has a key) or free."""

    def __init__(self, size: int, spill: Callable[[int, bytes], None] | None = None) -> None:
        """`spill` is told of each page that is evicted, with its key."""
        self._spill = spill
        self.references = [0] * size
        self.free = list(reversed(range(size)))
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.key_of: dict[int, bytes] = {}
        self._page_of: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def take(self, count: int) -> list[int]:
        """Hold `count` pages to write to, evicting cached ones when none is free."""
        while len(self.free) < count:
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
        """Hold the page that is published under this key, if there is one."""
        return self.hold(self._page_of[key]) if key in self._page_of else None

    def hold(self, page: int) -> int:
        self.cached.pop(page, None)
        self.references[page] += 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix is evicted from its end and what remains of it can still be found.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                if page in self.key_of:
                    self.cached[page] = None
                else:
                    self.free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Let others find a full page. If two requests computed the same page, the first one's stays."""
        if self._page_of.setdefault(key, page) == page:
            self.key_of[page] = key

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self._page_of.pop(key, None)) is None:
                continue
            del self.key_of[page]
            if page in self.cached:
                del self.cached[page]
                self.free.append(page)

    def available_after(self, holdings: Iterable[Sequence[int]]) -> Iterator[int]:
        """How many pages would be available after each of `holdings` is released in turn."""
        available, released = self.available, Counter[int]()
        for pages in holdings:
            released.update(pages)
            available += sum(released[page] == self.references[page] for page in pages)
            yield available
