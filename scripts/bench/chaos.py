"""Load, cancels, deadlines, bad requests and engine kills on a tiny model. Exits 1 if anything is lost or leaks.

The seed fixes each request and its fate, and the request after which each kill comes. The timing is the machine's.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import httpx2
import psutil

from jaxserve import AsyncClient, Error, SamplingParams
from jaxserve.core.outputs import Chunk
from scripts.bench.configs import TOY, write_config
from scripts.bench.load import random_prompt
from scripts.bench.memory import GIVE_BACK_FREED_MEMORY, LEVEL_MIB
from scripts.bench.server import Server

STREAMS, ROUNDS = 24, 10
KILLING_ROUNDS = 6  # the last engine then lives long enough to show a leak
FATES = {"whole": 70, "cancel": 8, "deadline": 8, "abort": 6, "bad": 8}
BAD: list[dict[str, Any]] = [{"max_tokens": 10_000}, {"stop_token_ids": [9999]}, {"logit_bias": {9999: 1.0}}]
STYLES: list[dict[str, Any]] = [{"temperature": 0}, {}, {"top_k": 20, "frequency_penalty": 1}, {"n": 2, "logprobs": 2}]
# The pool is small enough to preempt.
FLAGS = "--load-format dummy --dtype float32 --max-num-seqs 8 --max-num-batched-tokens 32 --num-pages 28"
FLAGS += " --max-restarts 1000 --watchdog-seconds 10 --log-format json"


class Case(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    alone: list[list[int]]  # each sample's tokens, on an idle server


@dataclass
class Findings:
    endings: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    survivors: int = 0  # streams that had tokens both before and after a kill, and came out whole
    preemptions: int = 0
    sizes: list[list[float]] = field(default_factory=list)  # MiB of the front and the engine, after each round


class Chaos:
    def __init__(self, server: Server, client: AsyncClient, web: httpx2.AsyncClient, seed: int) -> None:
        self._server, self._client, self._web, self._seed = server, client, web, seed
        self._found, self._kills, self._kills_due = Findings(), 0, 0
        self._kill_at: set[int] = set()
        self._cases: list[Case] = []
        self._answered: set[str] = set()  # ids of the calls that the server certainly saw

    async def run(self, requests: int, kills: int) -> Findings:
        generator, found = random.Random(self._seed), self._found
        self._cases = [await self._make_case(generator) for _ in range(min(200, requests // 10))]
        span = requests * KILLING_ROUNDS // ROUNDS // (kills or 1)
        self._kill_at = {span * index + generator.randrange(span // 2, span) for index in range(kills)}
        for round in range(ROUNDS):
            numbers = iter(range(requests * round // ROUNDS, requests * (round + 1) // ROUNDS))
            await asyncio.gather(*(self._work(numbers) for _ in range(STREAMS)))
            await self._settle()
            processes = psutil.Process(self._server.process.pid), self._server.engine
            found.sizes.append([process.memory_info().rss / 2**20 for process in processes])
        found.preemptions = (await self._client.stats()).preemptions
        lines = [json.loads(line) for line in self._server.log.splitlines()]
        logged = Counter(line["request_id"] for line in lines if line["message"] == "Request")
        found.faults += [
            f"{id} ended {logged[id]} times in the log" for id in {*logged, *self._answered} if logged[id] != 1
        ]
        found.faults += [line["message"] for line in lines if "Traceback" in line["message"]]
        if (losses := sum(line["message"].startswith("Lost the engine") for line in lines)) != kills:
            found.faults.append(f"{kills} kills lost {losses} engines")
        return found

    async def _make_case(self, generator: random.Random) -> Case:
        shared = [generator.randrange(3)] * generator.choice([0, 16, 40])
        prompt = shared + random_prompt(generator, generator.randint(1, 40), vocab_size=500)
        seed, length = generator.getrandbits(63), generator.randint(1, 32)
        params = SamplingParams(max_tokens=length, seed=seed, **generator.choice(STYLES))
        (output,) = await self._client.generate([prompt], params, cache_salt=f"alone {seed}")
        return Case(prompt, params, [sample.token_ids for sample in output.samples])

    async def _work(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            self._kills_due += number in self._kill_at
            ending = await self._attempt(f"r{number}", random.Random(f"{self._seed} {number}"))
            self._found.endings[ending] += 1
            if ending == "UNAVAILABLE":
                await self._await_serving()

    async def _attempt(self, id: str, generator: random.Random) -> str:
        case, (fate,) = generator.choice(self._cases), generator.choices(list(FATES), list(FATES.values()))
        params = replace(case.params, **generator.choice(BAD)) if fate == "bad" else case.params
        protocol = self._over_http if generator.random() < 0.25 else self._client.stream
        tokens: list[list[int]] = [[] for _ in case.alone]
        reasons: list[list[str]] = [[] for _ in case.alone]
        kills_seen, ending, total = set(), "OK", sum(map(len, case.alone))
        try:
            async with (
                asyncio.timeout(generator.uniform(0, 0.2) if fate == "deadline" else 300),
                aclosing(protocol(case.prompt, params, request_id=id, priority=generator.choice([0, 0, 1]))) as chunks,
            ):
                async for chunk in chunks:
                    self._answered.add(id)
                    kills_seen.add(self._kills)
                    if reasons[chunk.index]:
                        self._found.faults.append(f"{id} went on after its end")
                    tokens[chunk.index] += chunk.token_ids
                    reasons[chunk.index] += [chunk.finish_reason] if chunk.finish_reason else []
                    if self._kills < self._kills_due and fate == "whole" and sum(map(len, tokens)) + 16 < total:
                        self._kill()  # under a stream that has begun, and has far to go
                    if fate == "cancel":
                        ending = "CANCELLED"
                        break
                    if fate == "abort":
                        await self._client.abort(id)
        except TimeoutError:
            ending = "DEADLINE_EXCEEDED"
        except Error as error:
            self._answered.add(id)
            ending = error.code
        if ending == "OK" and ["abort"] in reasons:
            ending = "CANCELLED"

        allowed = {"bad": ["INVALID_ARGUMENT"], "whole": ["OK"], "deadline": ["OK", "DEADLINE_EXCEEDED"]}
        refused = ending == "UNAVAILABLE" and not any(tokens) and self._kills
        if not refused and ending not in allowed.get(fate, ["OK", "CANCELLED"]):
            self._found.faults.append(f"{id}, whose fate was {fate}, ended {ending}")
        expected = (
            case.alone if ending == "OK" else [all[: len(got)] for got, all in zip(tokens, case.alone, strict=True)]
        )
        if tokens != expected or (ending == "OK" and not all(reasons)):
            self._found.faults.append(f"{id} got {tokens} and {reasons}, but alone it gets {case.alone}")
        self._found.survivors += ending == "OK" and len(kills_seen) > 1
        return ending

    def _kill(self) -> None:
        """Every fourth is a hang."""
        self._kills += 1
        self._server.engine.send_signal(signal.SIGKILL if self._kills % 4 else signal.SIGSTOP)

    async def _over_http(self, prompt: list[int], params: SamplingParams, **labels: Any) -> AsyncGenerator[Chunk]:
        body = {"prompt": prompt, "stream": True, "return_token_ids": True} | vars(params) | labels
        async with self._web.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.aiter_lines():
                if (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                    if error := (event := json.loads(data)).get("error"):
                        raise Error(error["message"], error["code"].upper())
                    (choice,) = event["choices"]
                    yield Chunk(choice["index"], token_ids=choice["token_ids"], finish_reason=choice["finish_reason"])

    async def _await_serving(self) -> None:
        async with asyncio.timeout(300):
            while (await self._web.get("/health")).status_code != 200:
                await asyncio.sleep(0.5)

    async def _settle(self) -> None:
        await self._await_serving()
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while (stats := await self._client.stats()).running or stats.waiting or stats.pages_used:
                    await asyncio.sleep(0.05)
                return
        self._found.faults.append(f"an idle server holds {stats.running} requests and {stats.pages_used} pages")


def run_chaos(requests: int, kills: int, seed: int) -> Findings:
    async def run(server: Server) -> Findings:
        web = httpx2.AsyncClient(base_url=f"http://{server.http_address}", timeout=None, trust_env=False)
        async with web, AsyncClient(server.address) as client:
            return await Chaos(server, client, web, seed).run(requests, kills)

    with (
        tempfile.TemporaryDirectory() as folder,
        Server(write_config(folder, TOY), *FLAGS.split(), env=os.environ | GIVE_BACK_FREED_MEMORY) as server,
    ):
        return asyncio.run(run(server))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--requests": 20_000, "--kills": 12, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default, help="(default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.kills < 0 or arguments.requests < 200 * max(arguments.kills, 1):
        parser.error("give at least 200 requests, and 200 for each kill")
    found = run_chaos(**vars(arguments))
    front, engine = zip(*found.sizes, strict=True)
    growth = front[-1] - front[1], engine[-1] - engine[KILLING_ROUNDS]  # each from when its caches have filled
    print("Endings:", ", ".join(f"{count} {name}" for name, count in found.endings.most_common()))
    print(f"Streams that outlived an engine: {found.survivors}. Preemptions: {found.preemptions}")
    for name, sizes, grown in zip(("Front", "Engine"), (front, engine), growth, strict=True):
        print(f"{name} MiB after each tenth: {' '.join(f'{size:.0f}' for size in sizes)}; growth {grown:.1f}")
    print(f"Faults: {len(found.faults)}", *found.faults[:20], sep="\n")
    return int(bool(found.faults) or max(growth) >= LEVEL_MIB)


if __name__ == "__main__":
    sys.exit(main())
