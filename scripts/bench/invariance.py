"""Sends one request many times under varied load, with and without --batch-invariant, and counts its distinct results.

Between runs the neighbours change, and with them the buckets and the prompt's chunks. Some runs find the prompt in the
prefix cache, and some are preempted. Other arguments go to `jaxserve serve`. Exits 1 unless there is one result with
the flag and several without.
"""

import argparse
import asyncio
import random
import sys
from typing import NamedTuple

import uvloop

from jaxserve import AsyncClient, SamplingParams
from scripts.bench.load import random_prompt
from scripts.bench.server import Server

SLOTS = 24
PROMPT = random_prompt(random.Random(0), 100, vocab_size=250)
PARAMS = SamplingParams(max_tokens=12, temperature=0.8, top_p=0.95, seed=1, logprobs=5, ignore_eos=True)


class Outcome(NamedTuple):
    distinct: int
    prefix_hits: int  # runs that had one
    preempted: int


async def watched_run(client: AsyncClient, generator: random.Random, salt: str) -> tuple[str, bool, bool]:
    """The request's tokens and logprobs as text, whether it had a prefix hit, and whether it was preempted."""

    async def crowd(count: int, longest: int, priority: int) -> None:
        prompts = [random_prompt(generator, generator.randint(1, longest), vocab_size=250) for _ in range(count)]
        params = [SamplingParams(max_tokens=generator.randint(2, 12), ignore_eos=True) for _ in prompts]
        if prompts:
            await client.generate(prompts, params, priority=priority)

    before, evicted = (await client.stats()).preemptions, generator.random() < 0.25
    logprobs: list[object] = []
    cached = 0
    async with asyncio.TaskGroup() as others:
        others.create_task(crowd(generator.choice([0, 1, 5, 12, SLOTS - 1]), generator.choice([4, 40]), 0))
        await asyncio.sleep(generator.uniform(0, 0.02))
        async for chunk in client.stream(PROMPT, PARAMS, cache_salt=salt, priority=1):
            if evicted and not logprobs:
                others.create_task(crowd(SLOTS, 4, 0))  # the only request that these outrank is the watched one
            logprobs += chunk.logprobs
            cached = chunk.usage.cached_tokens if chunk.usage else cached
    return repr(logprobs), cached > 0, (await client.stats()).preemptions > before


def count_results(address: str, runs: int) -> Outcome:
    """The server must have `SLOTS` slots."""

    async def run() -> list[tuple[str, bool, bool]]:
        generator = random.Random(0)
        async with AsyncClient(address, timeout=600) as client:
            return [await watched_run(client, generator, str(number // 2)) for number in range(runs)]

    results, hits, preempted = zip(*uvloop.run(run()), strict=True)
    return Outcome(len(set(results)), sum(hits), sum(preempted))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=100)
    arguments, options = parser.parse_known_args()
    outcomes = []
    for flag in "--batch-invariant", "--no-batch-invariant":
        with Server("--max-num-seqs", SLOTS, *options, flag) as server:
            outcomes.append(count_results(server.address, arguments.runs))
        print(flag, outcomes[-1])
    return int(not outcomes[0].distinct == 1 < outcomes[1].distinct)


if __name__ == "__main__":
    sys.exit(main())
