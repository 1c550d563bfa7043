"""Sends a list of requests at once, and times them."""

import asyncio
import multiprocessing
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import uvloop

from jaxserve import AsyncClient, SamplingParams

type Work = Sequence[tuple[list[int], int]]  # (prompt, output tokens) a request
type Arrivals = list[float]  # when a request was sent, then when each of its tokens came, on the monotonic clock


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


def stream_all(address: str, work: Work, temperature: float, top_p: float, clients: int) -> list[Arrivals]:
    """The streams are shared among `clients` processes, since one cannot read all that a GPU sends."""
    shares = [work[first::clients] for first in range(min(clients, len(work)))]
    with ProcessPoolExecutor(len(shares), multiprocessing.get_context("spawn")) as processes:
        streams = processes.map(partial(_stream, address, temperature, top_p), shares)
        return [arrivals for share in streams for arrivals in share]


def _stream(address: str, temperature: float, top_p: float, work: Work) -> list[Arrivals]:
    async def one(client: AsyncClient, prompt: list[int], count: int) -> Arrivals:
        params = SamplingParams(max_tokens=count, temperature=temperature, top_p=top_p, ignore_eos=True)
        arrivals = [time.monotonic()]
        async for chunk in client.stream(prompt, params, cache_salt=str(time.time_ns())):
            arrivals += [time.monotonic()] * len(chunk.token_ids)
        if len(arrivals) != count + 1:
            raise RuntimeError("the server gave another length than was asked for")
        return arrivals

    async def run() -> list[Arrivals]:
        async with AsyncClient(address, timeout=900) as client:
            await client.info()
            return await asyncio.gather(*(one(client, *request) for request in work))

    return uvloop.run(run())


def overall_rate(streams: Sequence[Arrivals]) -> float:
    """Output tokens a second, from the first request to the last token."""
    seconds = max(stream[-1] for stream in streams) - min(stream[0] for stream in streams)
    return sum(len(stream) - 1 for stream in streams) / seconds


def decoding_rate(streams: Sequence[Arrivals]) -> float:
    """Output tokens a second while every stream is past its first token and none has ended."""
    begin, end = max(stream[1] for stream in streams), min(stream[-1] for stream in streams)
    if end <= begin:
        raise RuntimeError("the streams never all decoded at once")
    return sum(begin < arrival <= end for stream in streams for arrival in stream[1:]) / (end - begin)
