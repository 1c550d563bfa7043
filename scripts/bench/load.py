"""Sends a list of requests at once, and times them."""

import random
import time
from collections.abc import Sequence

import uvloop

from jaxserve import AsyncClient, SamplingParams

type Work = Sequence[tuple[list[int], int]]  # (prompt, output tokens) a request


def random_prompt(generator: random.Random, length: int, vocab_size: int = 49000) -> list[int]:
    return [generator.randrange(100, vocab_size) for _ in range(length)]


def tokens_a_second(address: str, work: Work) -> float:
    """Output tokens over the whole time, prompts included. A new salt keeps earlier runs out of the prefix cache."""

    async def run() -> float:
        params = [SamplingParams(max_tokens=count, temperature=0, ignore_eos=True) for _, count in work]
        async with AsyncClient(address, timeout=900) as client:
            await client.info()
            began = time.perf_counter()
            outputs = await client.generate([prompt for prompt, _ in work], params, cache_salt=str(time.time_ns()))
            seconds = time.perf_counter() - began
        if [len(output.token_ids) for output in outputs] != [count for _, count in work]:
            raise RuntimeError("the server gave other lengths than were asked for")
        return sum(count for _, count in work) / seconds

    return uvloop.run(run())
