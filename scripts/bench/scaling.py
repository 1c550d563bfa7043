"""What routing by prefix and separate prefill servers buy. Prints Markdown, in about 5 minutes on 2 cores."""

import asyncio
import random
import sys
import tempfile
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

from jaxserve import AsyncClient, SamplingParams
from scripts.bench.load import random_prompt
from scripts.bench.policies import GAPS, Lab, gap_cells, header, row
from scripts.bench.server import SERVE, Server

PREFIXES, PREFIX_TOKENS, REQUESTS, AT_ONCE = 12, 512, 240, 4
POOL = "--max-num-seqs 8 --num-pages 256"  # holds 7 of the prefixes


async def hit_rate(addresses: list[str]) -> float:
    """Requests go to the addresses in turn."""
    generator, room = random.Random(0), asyncio.Semaphore(AT_ONCE)
    prefixes = [random_prompt(generator, PREFIX_TOKENS, 4096) for _ in range(PREFIXES)]
    prompts = [generator.choice(prefixes) + random_prompt(generator, 16, 4096) for _ in range(REQUESTS)]

    async def cached(number: int) -> int:
        async with room:
            params = SamplingParams(max_tokens=8, ignore_eos=True)
            (output,) = await clients[number % len(clients)].generate([prompts[number]], params)
        assert output.usage
        return output.usage.cached_tokens

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(address)) for address in addresses]
        return sum(await asyncio.gather(*map(cached, range(REQUESTS)))) / sum(map(len, prompts))


def routing(lab: Lab) -> None:
    header("Two engines", "Prompt tokens from the cache")
    with lab.serve(f"{POOL} --data-parallel-size 2", small=True) as server:
        row("`--data-parallel-size 2`", f"{asyncio.run(hit_rate([server.address])):.0%}")
    with lab.serve(POOL, small=True) as one, lab.serve(POOL, small=True) as other:
        row("Two servers, round robin", f"{asyncio.run(hit_rate([one.address, other.address])):.0%}")


def handoffs(lab: Lab) -> None:
    load = lab.trace("long", [(0, 8, 400, 0)] * 4 + [(2 + 10 * turn, 1000, 1, 0) for turn in range(3)])
    sizes = "--max-num-seqs 8 --max-model-len 2048 --num-pages 512"
    header("On two cores", *GAPS)
    for budget in 256, 64:
        with lab.serve(f"{sizes} --max-num-batched-tokens {budget}") as server:
            row(f"One server, chunks of {budget}", *gap_cells(lab.bench(server, "one", load)))
    with ExitStack() as servers:

        def on_core(core: int, role: str) -> Server:
            flags = f"{sizes} --handoff-key benchmark --swap-space 1 --role {role}"
            return servers.enter_context(Server(*flags.split(), command=("taskset", "-c", str(core), *SERVE)))

        decode = on_core(1, f"decode --prefill-server {on_core(0, 'prefill').address}")
        row("Prefill and decode, a core each", *gap_cells(got := lab.bench(decode, "split", load)))
        if not got["pages_swapped_in"]:
            raise RuntimeError("no handoff took place")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in routing, handoffs:
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(Lab(Path(folder)))
