"""Keys for the prefix cache."""

from array import array
from hashlib import sha256


class PageKeys:
    """A key for each whole page of a growing list of tokens. A key covers the salt and every token up to its end.

    SHA-256, so that nobody can craft a prompt whose key is that of someone else's page.
    """

    def __init__(self, tokens: list[int], page_size: int, salt: str) -> None:
        self._tokens = tokens
        self._page_size = page_size
        self._chain = [sha256(b"salt" + salt.encode()).digest()]

    def __getitem__(self, page: int) -> bytes:
        while len(self._chain) <= page + 1:
            start = (len(self._chain) - 1) * self._page_size
            content = array("i", self._tokens[start : start + self._page_size]).tobytes()
            self._chain.append(sha256(b"page" + self._chain[-1] + content).digest())
        return self._chain[page + 1]
