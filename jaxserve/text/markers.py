"""Markers are the words, such as `<think>` and `[ARGS]`, that give a chat its structure. Most are single tokens."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

_MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")
_BREAK = "\ufdd0"  # a code point that Unicode keeps for a program's own use
_OPENING = re.compile(rf"[<\[](?=({_BREAK}|[^<>\[\]]{{1,64}}[>\]]))")
_AT_BREAK = re.compile(rf"(?<=[<\[]){_BREAK}")


def markers_in(*texts: str) -> list[str]:
    return [marker for text in texts for marker in _MARKER.findall(text)]


def spell(text: str, tokens: Mapping[str, int]) -> str:
    """Returns the text in Lark. llguidance keeps a marker that is one of the `tokens` apart from the same letters."""
    words = filter(None, _MARKER.split(text))
    return " ".join(f"<[{tokens[word]}]>" if word in tokens else json.dumps(word) for word in words)


def without(*markers: str) -> str:
    """Returns the end of a Lark terminal that keeps these markers out of it."""
    return f"& ~(/(?s:.*)/ ({' | '.join(map(json.dumps, markers))}) /(?s:.*)/)"


def escape_markers(value: Any, markers: Collection[str]) -> Any:
    """Puts a break in each of these markers, in every string of a JSON value, so that nothing takes it for one."""

    def broken(match: re.Match[str]) -> str:
        return match[0] + _BREAK * (match[1] == _BREAK or match[0] + match[1] in markers)

    if isinstance(value, str):
        return _OPENING.sub(broken, value)
    if isinstance(value, dict):
        return {escape_markers(key, markers): escape_markers(inner, markers) for key, inner in value.items()}
    return [escape_markers(item, markers) for item in value] if isinstance(value, list) else value


def split_escaped(text: str) -> list[str]:
    """Returns the pieces to tokenize one by one. Together they are the text as it was before `escape_markers`."""
    return _AT_BREAK.split(text)
