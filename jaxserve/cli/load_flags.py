"""The flags of `bench` and `simulate`. Where `vllm bench serve` has one for the same thing, its name works too."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

from jaxserve.tools.bench.settings import DEFAULT_REQUESTS, DEFAULT_TIMEOUT, FORMS, OF_A_REQUEST, TIME_UNITS
from jaxserve.tools.sim.chips import CHIPS, DEFAULT_CHIP
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import parse_in_range, plain_name

# The names that `--compare` takes.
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


def _number(kind: type, low: float, high: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            return parse_in_range(kind, low, high, text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"cannot be {brief(text, 40)!r}: {error}") from None

    return parse


def _rate(text: str) -> float:
    if "," in text:
        raise argparse.ArgumentTypeError(f"{brief(text, 40)!r} is ambiguous; write 0.5, and put spaces between rates")
    return float(_number(float, 0.0001, math.inf)(text))


def _limit(text: str) -> tuple[str, float]:
    name, _, value = text.lower().replace("=", ":").partition(":")
    if name not in OF_A_REQUEST or not value:
        raise argparse.ArgumentTypeError("expected ttft:MS, tpot:MS or e2el:MS")
    return name, _number(float, 0, 1e9)(value.removesuffix("ms"))


def _split(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)[:p](\d+)d?", text.strip().lower())):
        raise argparse.ArgumentTypeError("expected the numbers of prefill and decode servers, such as 1:3")
    return _number(int, 0, 64)(found[1]), _number(int, 1, 64)(found[2])


def _section(parser: argparse.ArgumentParser, title: str, prefix: str, text: str | None = None) -> Callable[..., None]:
    group = parser.add_argument_group(title, text)

    def add(flags: str, metavar: str, help: str, **settings: Any) -> None:
        dest = prefix + flags.split()[0].removeprefix("--").replace("-", "_")
        group.add_argument(*flags.split(), dest=dest, help=help, metavar=metavar or None, **settings)

    return add


def add_load(parser: argparse.ArgumentParser) -> None:
    count = _number(int, 1, limits.LOAD_REQUESTS)
    many = {"nargs": "+", "action": "extend"}
    add = _section(parser, "requests", "load.", f"LENGTHS is {FORMS}")
    add("--num-prompts", "N", f"how many (default: {DEFAULT_REQUESTS}, or a whole file)", type=count)
    add("--input-len --random-input-len", "LENGTHS", "tokens in a prompt (default: 128)")
    add("--output-len --random-output-len", "LENGTHS", "tokens in an answer (default: a file's own, or 128)")
    add("--dataset --dataset-path", "FILE", "take them from ShareGPT JSON, JSON Lines or a CSV trace")
    add("--timestamp-unit", "", "of its timestamps (default: s, or what fits Unix time)", choices=TIME_UNITS)
    tokens = _number(int, 0, limits.LOAD_TOKENS)
    add("--prefix-len --random-prefix-len", "N", "shared tokens to put before each prompt", type=tokens)
    add("--num-prefixes", "N", "how many different ones (default: 1)", type=count)
    add("--turns", "LENGTHS", "make each request the start of a conversation with so many turns (default: 1)")
    add("--turn-len", "LENGTHS", "tokens that a later turn adds after the last answer (default: 128)")
    add("--pause-ms", "LENGTHS", "between an answer and the next turn (default: exponential:1000)")
    add("--num-tenants", "N", "who send them in rotation (default: 1)", type=count)
    deadline = f"each one's deadline (default: {DEFAULT_TIMEOUT} in bench, and none in simulate)"
    add("--timeout", "SECONDS", deadline, type=_number(float, 0.001, 1e6))
    add("--seed", "N", "of the lengths, prompts and arrivals (default: 0)", type=_number(int, 0, 2**63 - 1))

    # Scripts for vLLM have these. We tell a dataset by its file, and always ignore the end token.
    parser.add_argument("--dataset-name", choices=["random", "sharegpt"], help=argparse.SUPPRESS)
    parser.add_argument("--ignore-eos", action="store_true", help=argparse.SUPPRESS)

    add = _section(parser, "arrivals", "load.")
    add("--request-rate", "RATE", "a second, with a run for each (default: a trace's own, or inf)", type=_rate, **many)
    add("--burstiness", "SHAPE", "1 is Poisson, lower is burstier and inf is even", type=_number(float, 0.01, math.inf))
    add("--max-concurrency", "N", "most requests open at once; without a rate, a closed loop", type=count)

    add = _section(parser, "latency target", "load.")
    add("--goodput", "NAME:MS", "limits on a request's ttft, tpot and e2el", type=_limit, **many)
    add("--find-rate", "", "search for the highest rate that keeps to them", action="store_const", const=True)
    add("--attainment", "SHARE", "of requests that have to keep to them (default: 0.9)", type=_number(float, 0.01, 1))

    add = _section(parser, "output", "")
    add("--json", "FILE", "write every figure")
    add("--report", "FILE.html", "write a page of charts")


def add_bench(parser: argparse.ArgumentParser) -> None:
    add = _section(parser, "server", "")
    add("--server", "HOST:PORT", "one, or several to compare (default: localhost:50051)", nargs="+", action="extend")
    add("--temperature", "N", "(default: 0)", type=_number(float, 0, 1e9), default=0)
    add("--top-p", "N", "(default: the model's)", type=_number(float, 1e-9, 1))
    adapters = "that the requests ask for in rotation; the model's own name is the base"
    add("--adapter --lora-modules", "NAME", adapters, nargs="+", action="extend", default=[])
    add("--tenant-keys", "KEY", "the API key of each of the load's tenants, in order", nargs="+", action="extend")
    add_load(parser)


def add_simulate(parser: argparse.ArgumentParser) -> None:
    policies = f"{', '.join(POLICIES)} or OPTION=VALUE, or several with commas (alone: {' '.join(USUAL)})"
    parser.add_argument("--compare", nargs="*", action="extend", metavar="POLICY", help=f"side by side: {policies}")
    servers = "so many prefill and decode servers, with a column for each; 0:4 is four that do both"
    parser.add_argument("--split", nargs="+", action="extend", type=_split, metavar="P:D", help=servers)
    search = "search for the settings with the best goodput, and print their command; those that you give stay"
    parser.add_argument("--tune", action="store_true", help=search)
    chips = "that --tune may share among tensor parallelism, replicas, and prefill and decode servers"
    parser.add_argument("--num-chips", type=_number(int, 1, 8), metavar="N", help=chips)
    figure = _number(float, 1e-9, 1e9)
    add = _section(parser, "hardware", "", "A figure replaces that of the chip or the model.")
    add("--chip", "", f"(default: {DEFAULT_CHIP})", type=str.lower, choices=CHIPS)
    add("--tflops", "N", "peak TFLOP/s in 16 bits", type=figure)
    add("--bandwidth-tb", "N", "of memory, in TB/s", type=figure)
    add("--memory-gb", "N", "that the engine may use, all of it unless --memory-fraction is given", type=figure)
    add("--host-link-gb", "N", "to and from the swap space, in GB/s", type=figure)
    add("--handoff-gb", "N", "between servers, in GB/s (default: 1)", type=figure, default=1)
    add("--weights-gb", "N", "the size of a dense model's weights", type=figure)
    add("--kv-mib", "N", "its KV for one token", type=figure)
    chance = "with --speculative, the chance that a draft is right (default: 0.7)"
    add("--draft-acceptance", "SHARE", chance, type=_number(float, 0, 1), default=0.7)
    add("--calibrate", "FILE", "take step times, sizes and options from a file of `jaxserve bench --json`")
    add_load(parser)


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
