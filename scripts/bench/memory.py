"""Host memory of both processes over 10,000 varied requests to a tiny model. Exits 1 if it does not stay level."""

import asyncio
import os
import random
import sys
import tempfile
from contextlib import aclosing, suppress

import psutil

from jaxserve import AsyncClient, InvalidArgument, SamplingParams
from scripts.bench.configs import TOY, write_config
from scripts.bench.load import random_prompt
from scripts.bench.server import Server

ROUNDS, STREAMS, REQUESTS_A_STREAM = 10, 50, 20
SETTLING_ROUNDS = 2  # in which the allocators and the prefix cache fill
LEVEL_MIB = 8  # about 1 KiB a request
# By default glibc may keep up to 64 MiB of freed memory in each arena, which would hide a small leak.
GIVE_BACK_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**17)}


async def send_requests(client: AsyncClient, generator: random.Random) -> None:
    """One in ten is refused, and one in ten is cancelled after its first token."""
    for _ in range(REQUESTS_A_STREAM):
        fate = generator.random()
        params = SamplingParams(
            max_tokens=1000 if fate < 0.1 else generator.randint(1, 16),
            temperature=generator.choice([0, 1]),
            logprobs=generator.choice([None, 5]),
            n=generator.choice([1, 1, 2]),
        )
        prompt = random_prompt(generator, generator.randint(1, 64), vocab_size=500)
        with suppress(InvalidArgument):
            async with aclosing(client.stream(prompt, params)) as chunks:
                async for _ in chunks:
                    if fate > 0.9:
                        break


async def measure(server: Server) -> bool:
    processes, generator, sizes = [psutil.Process(server.process.pid), server.engine], random.Random(0), []
    print("requests  front MiB  engine MiB")
    async with AsyncClient(server.address, timeout=120) as client:
        for number in range(1, ROUNDS + 1):
            await asyncio.gather(*(send_requests(client, generator) for _ in range(STREAMS)))
            await asyncio.sleep(1.5)  # a cancelled request's last step may still be running, with its buffers
            sizes.append([process.memory_info().rss / 2**20 for process in processes])
            print(f"{number * STREAMS * REQUESTS_A_STREAM:8} {sizes[-1][0]:10.1f} {sizes[-1][1]:11.1f}", flush=True)
        pages_used = (await client.stats()).pages_used
    growth = [last - settled for settled, last in zip(sizes[SETTLING_ROUNDS - 1], sizes[-1], strict=True)]
    print(f"Growth: front {growth[0]:.1f} MiB, engine {growth[1]:.1f} MiB. Pages held: {pages_used}")
    return max(growth) < LEVEL_MIB and pages_used == 0


if __name__ == "__main__":
    env = os.environ | GIVE_BACK_FREED_MEMORY
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(folder, TOY)
        with Server(model, "--load-format", "dummy", env=env) as server:
            sys.exit(0 if asyncio.run(measure(server)) else 1)
