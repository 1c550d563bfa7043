"""Stop strings in streamed text."""

from collections.abc import Sequence


class StopStrings:
    """Lets text through, but for an ending that may turn out to begin a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        self.matched: str | None = None

    def push(self, new: str, *, armed: bool) -> str:
        """Returns the text that is now safe to send. After a match, that is all the text before it."""
        if not self._strings:
            return new
        text, seen = self.held + new, len(self.held)
        found = ((text.find(string, max(seen - len(string) + 1, 0)), string) for string in self._strings)
        if armed and (matches := [(index, string) for index, string in found if index >= 0]):
            index, self.matched = min(matches)
            self.held = ""
            return text[:index]
        safe = next(start for start in range(len(text) + 1) if self._may_begin_one(text[start:]))
        self.held = text[safe:]
        return text[:safe]

    def _may_begin_one(self, ending: str) -> bool:
        return any(string.startswith(ending) and string != ending for string in self._strings)
