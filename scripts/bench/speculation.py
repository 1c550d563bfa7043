"""A server with --speculative beside one without, taking turns. Other arguments go to both.

One stream edits a text, and one writes freely. The saturated load is 64 streams that sample from a flattened
distribution, so that their drafts fail. Exits 1 if `ngram` misses a target.
"""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxserve import Client, SamplingParams
from scripts.bench.load import random_prompt
from scripts.bench.server import Server

CODE = """def total_price(items, discount):
    total = 0
    for item in items:
        if item.count > 0:
            total += item.count * item.price
    if total > 100:
        total -= discount
    return round(total, 2)


def cheapest(items):
    best = None
    for item in items:
        if best is None or item.price < best.price:
            best = item
    return best
"""
EDIT = f"Repeat this code, with `items` renamed to `goods`.\n\n```python\n{CODE}```"
GREEDY = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)


class Load(NamedTuple):
    prompts: Sequence[Any]
    params: Sequence[SamplingParams]
    speed: float = 0  # the targets
    tokens_a_step: float = 0


def loads() -> dict[str, Load]:
    generator = random.Random(0)
    wild = [SamplingParams(temperature=5, seed=seed, max_tokens=48, ignore_eos=True) for seed in range(64)]
    return {
        "Editing": Load([[{"role": "user", "content": EDIT}]], [GREEDY], 1.5, 2),
        "Free writing": Load([[{"role": "user", "content": "Explain why the sky is blue."}]], [GREEDY]),
        "Saturated": Load([random_prompt(generator, 8) for _ in wild], wild, 0.95),
    }


def measure(client: Client, load: Load) -> tuple[float, float]:
    """Output tokens a second, prompts included, and a stream's tokens a step."""
    steps, began = client.stats().steps, time.perf_counter()
    outputs = client.generate(load.prompts, load.params, cache_salt=str(time.time_ns()), progress=False)
    seconds, tokens = time.perf_counter() - began, sum(len(output.token_ids) for output in outputs)
    return tokens / seconds, tokens / len(outputs) / (client.stats().steps - steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--speculative", default="ngram")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    missed = False
    with (
        Server(*options) as plain,
        Server(*options, "--speculative", arguments.speculative) as drafted,
        Client(plain.address) as without,
        Client(drafted.address) as with_drafts,
    ):
        print("| Load | Tokens a second without | With | Ratio | Tokens a step |\n|---|---|---|---|---|")
        for title, load in loads().items():
            rounds = [(measure(without, load), measure(with_drafts, load)) for _ in range(arguments.rounds)]
            (base, _), (rate, each) = map(max, zip(*rounds, strict=True))
            print(f"| {title} | {base:.1f} | {rate:.1f} | {rate / base:.2f} | {each:.2f} |", flush=True)
            missed |= rate / base < load.speed or each < load.tokens_a_step
    return int(missed and arguments.speculative == "ngram")


if __name__ == "__main__":
    sys.exit(main())
