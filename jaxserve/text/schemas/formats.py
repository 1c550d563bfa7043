"""Gives a regex for each `format` of a string: JSON Schema's own, and those that pydantic and zod add.

Each allows only what the common parsers take. The standards also allow second 60, the year 0 and port 99999.
"""

_HEX = "[0-9a-fA-F]"

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_SECOND = r":[0-5][0-9](\.[0-9]{1,9})?"
_ZONE = f"(Z|[+-]{_MINUTE})"
_TIME = _MINUTE + _SECOND + _ZONE
_LOOSE_TIME = f"{_MINUTE}({_SECOND})?{_ZONE}?"
_COUNT = "[0-9]{1,6}"  # more hours than this overflow a parser
_SECONDS = "[0-9]{1,8}S"
_HOURS = f"T({_COUNT}H({_COUNT}M({_SECONDS})?)?|{_COUNT}M({_SECONDS})?|{_SECONDS})"
_DAYS = f"({_COUNT}Y({_COUNT}M({_COUNT}D)?)?|{_COUNT}M({_COUNT}D)?|{_COUNT}D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4_PREFIX = "/(3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = "/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"({_LABEL}\.)*[a-zA-Z]([a-zA-Z0-9-]{{0,61}}[a-zA-Z0-9])?"  # one that ends in a number is read as an address
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_IN_USER = f"([a-zA-Z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_IN_PATH = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(/{_IN_PATH}*)*"
_QUERY = rf"(\?({_IN_PATH}|[/?])*)?(#({_IN_PATH}|[/?])*)?"
_ATOM = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_ATOM}(\.{_ATOM})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"


def _either(*choices: str) -> str:
    return f"({'|'.join(choices)})"


def _groups(least: int, most: int) -> str:
    """Matches so many groups of an IPv6 address."""
    if not most:
        return ""
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" + ("" if least else "?")


_IPV6 = _either(_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8)))


def _ipv4_network(prefix: int) -> str:
    """Matches the networks with this prefix length, in which no bit after the prefix may be set."""
    steps = [2 ** min(max(8 * octet - prefix, 0), 8) for octet in (1, 2, 3, 4)]
    octets = [_OCTET if step == 1 else _either(*map(str, range(0, 256, step))) for step in steps]
    return r"\.".join(octets) + f"/{prefix}"


def _ipv6_network(prefix: int) -> str:
    whole, bits = divmod(prefix, 16)
    choices = [_groups(8, 8) if whole == 8 else f"{_groups(0, whole)}::"]
    if bits:  # the prefix ends inside a group
        digits, rest = divmod(bits - 1, 4)
        last = "".join(f"{value:x}" for value in range(0, 16, 2 ** (3 - rest)))
        group = f"{_HEX}{{0,{digits}}}[{last}]{'0' * (3 - digits)}"
        choices.append(f"({_GROUP}:){{{whole}}}{group}" + ("::" if whole < 7 else ""))
    return f"{_either(*choices)}/{prefix}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def _regex(depth: int) -> str:
    """Matches regexes whose groups nest so deep."""
    escape = r"\\[^a-zA-Z0-9]|\\[dDsSwWnrt]"
    in_class = rf"[^\\\[\]^-]|{escape}|a-[fz]|A-[FZ]|[01]-[1-9]"
    group = [rf"\((\?:)?{_regex(depth - 1)}\)"] if depth else []
    atom = _either(r"[^\\\[\](){}*+?|^$]", escape, rf"\[\^?({in_class})+-?\]", *group)
    counts = ["[0-9]{1,3},?", *(f"{low},([{low}-9]|[1-9][0-9]{{1,2}})" for low in range(10))]
    return rf"({atom}(([*+?]|\{{{_either(*counts)}\}})\??)?|[|^$]|\\b)*"


_AUTHORITY = rf"://({_IN_USER}+@)?({_HOST}|{_IPV4}|\[{_IPV6}\])(:{_PORT})?"
_URI = _either(
    f"([a-eg-zA-Z][a-zA-Z0-9+.-]*|f[a-hj-z][a-z0-9+.-]*){_AUTHORITY}{_PATH}",
    f"file://({_HOST})?/{_IN_PATH}*{_PATH}",
    f"[a-egi-vx-z][a-z0-9+.-]*:(///|/)?{_IN_PATH}+{_PATH}",  # http, ws and ftp need a host
)
_URI_REFERENCE = _either(_URI, f"/?([a-zA-Z0-9._~!$&'()*+,;=@-]+{_PATH})?") + _QUERY
_IPV4_NETWORK = _either(*map(_ipv4_network, range(33)))
_IPV6_NETWORK = _either(*map(_ipv6_network, range(129)))

_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P({_COUNT}W|{_HOURS}|{_DAYS}({_HOURS})?)",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"{_EMAIL}|[a-zA-Z]+( [a-zA-Z]+)* <{_EMAIL}>",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "uri": _URI + _QUERY,
    "iri": _URI + _QUERY,
    "url": _URI + _QUERY,
    "multi-host-uri": _URI + _QUERY,
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "json-pointer": "(/([^~/]|~[01])*)*",
    "regex": _regex(2),
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": _either(_IPV4, _IPV6),
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": _IPV6 + _IPV6_PREFIX,
    "ipvanyinterface": _either(_IPV4 + _IPV4_PREFIX, _IPV6 + _IPV6_PREFIX),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _either(_IPV4_NETWORK, _IPV6_NETWORK),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "base64": _base64("[a-zA-Z0-9+/]"),
    "byte": _base64("[a-zA-Z0-9+/]"),
    "base64url": _base64("[a-zA-Z0-9_-]"),
    "jwt": r"eyJ[a-zA-Z0-9_-]+\.[a-zA-Z0-9_-]+\.[a-zA-Z0-9_-]*",
    "color": f"#{_HEX}{{6}}",
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(["binary", "password", "path", "file-path", "directory-path"], ""),
}
# Beside a pattern of its own, zod gives these names to times with no seconds or no zone, and to base64 with no padding.
_BESIDE_A_PATTERN = {"time": _LOOSE_TIME, "date-time": f"{_DATE}T{_LOOSE_TIME}", "base64url": ""}


def format_regex(name: str, is_spelt_out: bool) -> str | None:
    """Returns the format's regex, which is empty if any string will do, or None for an unknown format."""
    if is_spelt_out and name in _BESIDE_A_PATTERN:
        return _BESIDE_A_PATTERN[name]
    if name == "zoneinfo":
        from zoneinfo import available_timezones  # which searches the disk

        return "|".join(sorted(available_timezones() - {"localtime"})).replace("+", r"\+") or None
    return _FORMATS.get(name)
