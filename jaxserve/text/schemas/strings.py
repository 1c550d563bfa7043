"""Turns a string's `format` and `pattern` into regexes that llguidance takes, which have no lookahead."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from jaxserve.text.schemas.formats import format_regex

type Schema = dict[str, Any]

# The lookaheads in zod's patterns say nothing that the format does not.
_IMPLIED = {"email": [r"(?!\.)(?!.*\.\.)"], "duration": [r"(?!.*W)(?=\d|T\d)", r"(?=\d)"]}
_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"  # how some versions of pydantic begin the pattern of a Decimal
_EMAIL_LENGTH = "^[^@]{1,64}@"
_BOUNDS = "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def take_patterns(schema: Schema) -> list[str]:
    """Removes the format and the pattern, and returns patterns that together say as much. An unknown format stays."""
    name, pattern = schema.get("format"), schema.get("pattern")
    patterns = []
    if isinstance(pattern, str):
        del schema["pattern"]
        for lookahead in _IMPLIED.get(str(name), ()):
            pattern = pattern.replace(lookahead, "")
        patterns = [_decimal_pattern(pattern)] if pattern.startswith(_DECIMAL) else list(_split_lookaheads(pattern))
    if isinstance(name, str):
        parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
        has_pattern = bool(patterns) or any(isinstance(part, dict) and "pattern" in part for part in parts)
        regex = format_regex(name, _is_whole(pattern))
        if regex is not None or has_pattern:  # zod gives each of its checks a name, beside the pattern
            del schema["format"]
        patterns += [f"^({regex})$"] if regex else []
        if name in ("email", "name-email") and not has_pattern:  # three patterns at once are too much for llguidance
            patterns.append(_EMAIL_LENGTH)
    return patterns


def key_pattern(names: Schema) -> str | None:
    """Returns the one pattern for a map's `propertyNames`, which is empty if any will do, or None if there is none."""
    demands = {key: value for key, value in names.items() if key not in ("title", "description", "type")}
    own = demands.get("pattern")
    patterns = take_patterns(demands)
    if "format" in names and (own is None or (_is_whole(own) and own in patterns)):  # zod spells a format out
        del patterns[1:]
    least, most = demands.pop("minLength", 0), demands.pop("maxLength", "")
    if most != "" or (least and not (least == 1 and "format" in names)):
        patterns.append(f"^(?s:.{{{least},{most}}})$")
    if demands or len(patterns) > 1 or names.get("type", "string") != "string":
        return None
    return "".join(patterns)


def whole_match(pattern: str) -> str | None:
    """Returns a regex for all of each string in which the pattern is found, or None if its anchors are not simple."""
    tokens = _REGEX_TOKEN.findall(pattern)
    before = "" if tokens[:1] == ["^"] else "(?s:.*)"
    after = "" if tokens[-1:] == ["$"] else "(?s:.*)"
    tokens = tokens[0 if before else 1 : None if after else -1]
    depths = accumulate((token == "(") - (token == ")") for token in tokens)
    has_choices = any(token == "|" and not depth for token, depth in zip(tokens, depths, strict=True))
    if "^" in tokens or "$" in tokens or (has_choices and not (before and after)):
        return None
    return f"{before}(?:{''.join(tokens)}){after}"


def narrowed_numbers(choices: list[Any]) -> list[Any]:
    """pydantic writes a Decimal or a Fraction as a number or a string, and gives each only some of the limits."""
    match choices:
        case [{"type": "number"} as number, {"type": "string"} as string, *others]:
            pattern = str(string.get("pattern"))
            if not (pattern.startswith(_DECIMAL) or string.get("format") == "fraction"):
                return choices
            if not any(key in number for key in _BOUNDS):
                return [string, *others]
            whole, decimals, total = _decimal_digits(pattern)
            limits: Schema = {"multipleOf": float(f"1e-{decimals}")} if decimals else {}
            if digits := whole or total:
                limits |= {"exclusiveMinimum": -float(f"1e{digits}"), "exclusiveMaximum": float(f"1e{digits}")}
            return [{"allOf": [number, limits]}, *others]
    return choices


def _is_whole(pattern: Any) -> bool:
    return isinstance(pattern, str) and pattern.startswith("^") and pattern.endswith("$")


def _decimal_digits(pattern: str) -> tuple[str, str, str]:
    """Returns the most digits before the point, after it, and in all. Those with no limit are empty."""
    first = "".join(re.findall(r"\(\?:\\d\{0,(\d{1,2})\}", pattern)[:1])
    decimals = "".join(re.findall(r"\\\.\??\\d\{0,(\d{1,2})\}", pattern)[:1])
    return (first, decimals, "") if decimals else ("", "", first)


def _decimal_pattern(pattern: str) -> str:
    def number(whole: str, decimals: str) -> str:
        fraction = "" if decimals == "0" else rf"(\.[0-9]{{1,{decimals}}})?"
        return ("0" if whole == "0" else f"[0-9]{{1,{whole}}}") + fraction

    whole, decimals, total = _decimal_digits(pattern)
    splits = [(str(size), str(int(total) - size)) for size in range(int(total) + 1)] if total else [(whole, decimals)]
    return f"^-?({'|'.join(number(*split) for split in splits)})$"


def _split_lookaheads(pattern: str) -> Iterator[str]:
    """A string matches `^(?=A)B` just if it matches both `^A` and `^B`."""
    depth, ends = 0, []
    for token in _REGEX_TOKEN.finditer(pattern) if pattern.startswith("^(?=") else ():
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == ")" and not depth:
            ends.append(token.end())
        if token[0] == "|" and not depth:
            ends = []
            break
    start = 1
    for end in ends:
        if not pattern.startswith("(?=", start) or pattern.startswith(("*", "+", "?", "{"), end):
            break
        yield f"^(?:{pattern[start + 3 : end - 1]})"
        start = end
    yield pattern[:1] + pattern[start:]
