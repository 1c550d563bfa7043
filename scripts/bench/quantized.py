"""SmolLM2-135M-Instruct on a CPU in bfloat16, int8 and int4. The three servers take turns, over gRPC.

It prints output tokens a second, and the engine's processor time for each, which a busy machine changes less. Exits 1
unless one stream is faster with quantized weights, and the other loads keep most of their rate.
"""

import argparse
import random
import sys
from contextlib import ExitStack
from typing import NamedTuple

from scripts.bench.load import Work, random_prompt, tokens_a_second
from scripts.bench.mixed_load import loads
from scripts.bench.server import Server

SCHEMES = "none", "int8", "int4"
TARGETS = {"One stream": 1.0, "Eight streams": 0.8, "One prompt": 0.8, "Mixed load": 0.8}  # over bfloat16's rate


class Round(NamedTuple):
    rate: float  # output tokens a second
    cost: float  # milliseconds of the engine's processor time for each


def list_loads() -> dict[str, Work]:
    generator = random.Random(0)
    mixed, one = loads()
    eight = [(random_prompt(generator, 8), 32) for _ in range(8)]
    return dict(zip(TARGETS, (one, eight, [(random_prompt(generator, 512), 1)], mixed), strict=True))


def run(server: Server, work: Work) -> Round:
    engine = server.engine
    before = sum(engine.cpu_times()[:2])
    rate = tokens_a_second(server.address, work)
    return Round(rate, 1e3 * (sum(engine.cpu_times()[:2]) - before) / sum(count for _, count in work))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the servers.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", choices=list(TARGETS), help="a load; it may be repeated")
    arguments, flags = parser.parse_known_args()

    missed = False
    with ExitStack() as stack:
        servers = [stack.enter_context(Server("--dtype=bfloat16", f"--quantization={one}", *flags)) for one in SCHEMES]
        for title, work in list_loads().items():
            if title not in (arguments.only or TARGETS):
                continue
            rounds = [[run(server, work) for server in servers] for _ in range(arguments.rounds)]
            best = [
                Round(max(one.rate for one in own), min(one.cost for one in own)) for own in zip(*rounds, strict=True)
            ]
            print(
                f"{title}, at its best in {arguments.rounds} rounds, for a target of {TARGETS[title]} times the rate:"
            )
            for scheme, (rate, cost) in zip(SCHEMES, best, strict=True):
                ratio = rate / best[0].rate
                print(
                    f"  {scheme:5} {rate:7.1f} tokens/s, {ratio:.2f} times; {cost:7.1f} ms of processor time",
                    flush=True,
                )
                missed |= ratio < TARGETS[title]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
