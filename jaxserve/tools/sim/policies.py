"""The names that `--compare` takes."""

from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import plain_name

RESERVED = "reserved"  # no option of the engine: one page as long as the context, which is how it is modelled
POLICIES: dict[str, dict[str, str]] = {
    "static": {"batching": "static"},
    "dynamic": {"batching": "dynamic"},
    RESERVED: {"batching": "continuous"},
    "continuous": {"batching": "continuous"},
    "unchunked": {"chunked_prefill": "false"},
    "chunked": {"chunked_prefill": "true"},
    "recompute": {"preemption": "recompute"},
    "swap": {"preemption": "swap"},
}
USUAL = ["static", "dynamic", RESERVED, "continuous"]


def parse_policy(spelling: str) -> tuple[dict[str, str], bool]:
    """Returns the options that `swap,max-num-seqs=32` sets, and whether it reserves memory at full length."""
    values: dict[str, str] = {}
    names = []
    for part in spelling.split(","):
        name, equals, value = part.partition("=")
        names.append(name := plain_name(name))
        if not equals and name not in POLICIES:
            raise InvalidArgument(f"--compare has no {brief(part, 40)!r}; use {', '.join(POLICIES)} or OPTION=VALUE")
        values |= {name: value} if equals else POLICIES[name]
    return values, RESERVED in names
