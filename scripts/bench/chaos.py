"""Load, cancels, deadlines, bad requests and engine kills on tiny models. Exits 1 if anything is lost or leaks.

The seed fixes each request and its fate, and the request after which each kill comes. The timing is the machine's.
`chaos_setups.py` lists the servers, which run one after another.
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
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from jaxserve import AsyncClient, Error, SamplingParams
from jaxserve.core.outputs import Chunk
from scripts.bench import eager
from scripts.bench.chaos_setups import KEYS, LASTING, PASSING, SETUPS, Setup, write_setup
from scripts.bench.load import random_prompt
from scripts.bench.memory import GIVE_BACK_FREED_MEMORY, LEVEL_MIB
from scripts.bench.server import SERVE, Server

STREAMS, ROUNDS = 24, 10
KILLING_ROUNDS = 6  # the last engine then lives long enough to show a leak
FATES = {"whole": 70, "cancel": 8, "deadline": 8, "abort": 6, "bad": 8}
BAD: list[dict[str, Any]] = [{"max_tokens": 10_000}, {"stop_token_ids": [9999]}, {"logit_bias": {9999: 1.0}}]
STYLES: list[dict[str, Any]] = [{"temperature": 0}, {}, {"top_k": 20, "frequency_penalty": 1}, {"n": 2, "logprobs": 2}]
EMBEDDED_SHARE = 0.2  # of the calls
VECTOR_ERROR = 1e-4  # in any of a unit vector's numbers
LEAST_REQUESTS = 200  # of a run, and for each kill


class Case(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    adapter: str  # its folder
    alone: list[list[int]]  # each sample's tokens, on an idle server
    vector: list[float]  # the prompt's embedding there


class Tenant(NamedTuple):
    client: AsyncClient
    web: httpx2.AsyncClient


@dataclass
class Findings:
    endings: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    survivors: int = 0  # streams that had tokens both before and after a kill, and came out whole
    acted: Counter[str] = field(default_factory=Counter)  # how often each of the set-up's features showed its effect
    sizes: list[list[float]] = field(default_factory=list)  # MiB of the front and the engine, after each round


class Chaos:
    def __init__(self, setup: Setup, server: Server, tenants: Sequence[Tenant], seed: int) -> None:
        self._setup = setup
        self._server = server
        self._tenants = tenants
        self._client, self._web = tenants[0]
        self._seed = seed
        self._found = Findings()
        self._kills = self._kills_due = 0
        self._kill_at: set[int] = set()
        self._cases: list[Case] = []
        self._answered: set[str] = set()  # ids of the calls that the server certainly saw

    async def run(self, requests: int, kills: int) -> Findings:
        generator, found = random.Random(self._seed), self._found
        self._cases = [await self._make_case(generator, number) for number in range(min(200, requests // 10))]
        span = requests * KILLING_ROUNDS // ROUNDS // (kills or 1)
        self._kill_at = {span * index + generator.randrange(span // 2, span) for index in range(kills)}
        for round in range(ROUNDS):
            numbers = iter(range(requests * round // ROUNDS, requests * (round + 1) // ROUNDS))
            await asyncio.gather(*(self._work(numbers) for _ in range(STREAMS)))
            await self._settle()
            await self._probe_cache(generator)
            processes = psutil.Process(self._server.process.pid), self._server.engine
            found.sizes.append([process.memory_info().rss / 2**20 for process in processes])
        await self._read_counters()
        lines = [json.loads(line) for line in self._server.log.splitlines()]
        logged = Counter(line["request_id"] for line in lines if line["message"] == "Request")
        found.faults += [
            f"{id} ended {logged[id]} times in the log" for id in {*logged, *self._answered} if logged[id] != 1
        ]
        found.faults += [line["message"] for line in lines if "Traceback" in line["message"]]
        if (losses := sum(line["message"].startswith("Lost the engine") for line in lines)) != kills:
            found.faults.append(f"{kills} kills lost {losses} engines")
        return found

    async def _make_case(self, generator: random.Random, number: int) -> Case:
        shared = [generator.randrange(3)] * generator.choice([0, 16, 40])
        prompt = shared + random_prompt(generator, generator.randint(1, 40), vocab_size=500)
        seed, length = generator.getrandbits(63), generator.randint(1, 32)
        params = SamplingParams(max_tokens=length, seed=seed, **generator.choice(STYLES))
        adapters = ["", *LASTING, *PASSING] if self._setup.adapters else [""]
        adapter = adapters[number % len(adapters)]
        salt = f"alone {seed}"

        async def tokens_with(name: str) -> list[list[int]]:
            (output,) = await self._client.generate([prompt], params, cache_salt=salt, adapter=name)
            return [sample.token_ids for sample in output.samples]

        async with self._loaded(adapter, salt) as (name, _):
            alone = await tokens_with(name)
            vector: list[float] = []
            if self._setup.embeddings:
                (vector,) = await self._client.embed(prompt, cache_salt=f"{salt} vector", adapter=name, normalize=True)
        if adapter:
            self._found.acted["tokens changed by an adapter"] += alone != await tokens_with("")
        return Case(prompt, params, adapter, alone, vector)

    @asynccontextmanager
    async def _loaded(self, adapter: str, name: str) -> AsyncIterator[tuple[str, Callable[[], None]]]:
        """Gives the adapter's name, and a function that unloads it early. A passing one is loaded as `name`."""
        if adapter not in PASSING:
            yield adapter, lambda: None
            return
        done = asyncio.Event()

        async def unload() -> None:
            await done.wait()
            await self._once_serving(partial(self._client.unload_adapter, name))

        await self._once_serving(partial(self._client.load_adapter, name, adapter))
        unloading = asyncio.create_task(unload())
        try:
            yield name, done.set
        finally:
            done.set()
            await unloading
        self._found.acted["adapters loaded and unloaded"] += 1

    async def _work(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            self._kills_due += number in self._kill_at
            id, generator = f"r{number}", random.Random(f"{self._seed} {number}")
            case, (fate,) = generator.choice(self._cases), generator.choices(list(FATES), list(FATES.values()))
            async with self._loaded(case.adapter, id) as (adapter, unload):
                if self._setup.embeddings and generator.random() < EMBEDDED_SHARE:
                    ending = await self._embed(id, case, fate, generator, adapter)
                else:
                    ending = await self._generate(id, case, fate, generator, adapter, unload)
            self._found.endings[ending] += 1
            if ending == "UNAVAILABLE":
                await self._await_serving()

    async def _generate(
        self, id: str, case: Case, fate: str, generator: random.Random, adapter: str, unload: Callable[[], None]
    ) -> str:
        own, *others = generator.sample(self._tenants, len(self._tenants))
        params = replace(case.params, **generator.choice(BAD)) if fate == "bad" else case.params
        protocol = partial(_over_http, own.web) if generator.random() < 0.25 else own.client.stream
        priority = generator.choice([0, 0, 1])
        tokens: list[list[int]] = [[] for _ in case.alone]
        reasons: list[list[str]] = [[] for _ in case.alone]
        kills_seen, ending, total = set(), "OK", sum(map(len, case.alone))
        try:
            async with (
                asyncio.timeout(generator.uniform(0, 0.2) if fate == "deadline" else 300),
                aclosing(protocol(case.prompt, params, request_id=id, priority=priority, adapter=adapter)) as chunks,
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
                        await own.client.abort(id)
                    # An open stream keeps its adapter, and no other tenant can end it.
                    unload()
                    while others:
                        await others.pop().client.abort(id)
        except TimeoutError:
            ending = "DEADLINE_EXCEEDED"
        except Error as error:
            self._answered.add(id)
            ending = error.code
        if ending == "OK" and ["abort"] in reasons:
            ending = "CANCELLED"

        self._check_ending(id, fate, ending, began=any(tokens))
        expected = (
            case.alone if ending == "OK" else [all[: len(got)] for got, all in zip(tokens, case.alone, strict=True)]
        )
        if tokens != expected or (ending == "OK" and not all(reasons)):
            self._found.faults.append(f"{id} got {tokens} and {reasons}, but alone it gets {case.alone}")
        self._found.survivors += ending == "OK" and len(kills_seen) > 1
        return ending

    async def _embed(self, id: str, case: Case, fate: str, generator: random.Random, adapter: str) -> str:
        """With no stream to end it from, a call that is not to be whole or bad has a deadline."""
        fate = fate if fate in ("whole", "bad") else "deadline"
        body = {"input": case.prompt, "model": adapter, "request_id": id, "priority": generator.choice([0, 0, 1])}
        body |= {"normalize": True, "dimensions": 9999 if fate == "bad" else None}
        try:
            async with asyncio.timeout(generator.uniform(0, 0.2) if fate == "deadline" else 300):
                reply = (await generator.choice(self._tenants).web.post("/v1/embeddings", json=body)).json()
            self._answered.add(id)
            ending = _ending_of(reply["error"]) if "error" in reply else "OK"
        except TimeoutError:
            ending = "DEADLINE_EXCEEDED"
        self._check_ending(id, fate, ending, began=False)
        if ending == "OK":
            self._found.acted["embeddings"] += 1
            if not (error := np.abs(np.subtract(reply["data"][0]["embedding"], case.vector)).max()) < VECTOR_ERROR:
                self._found.faults.append(f"{id} got a vector that is {error} from the one that it gets alone")
        return ending

    def _check_ending(self, id: str, fate: str, ending: str, *, began: bool) -> None:
        allowed = {"bad": ["INVALID_ARGUMENT"], "whole": ["OK"], "deadline": ["OK", "DEADLINE_EXCEEDED"]}
        refused = ending == "UNAVAILABLE" and not began and self._kills
        if not refused and ending not in allowed.get(fate, ["OK", "CANCELLED"]):
            self._found.faults.append(f"{id}, whose fate was {fate}, ended {ending}")

    def _kill(self) -> None:
        """Every fourth is a hang."""
        self._kills += 1
        self._server.engine.send_signal(signal.SIGKILL if self._kills % 4 else signal.SIGSTOP)

    async def _once_serving(self, call: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await call()
            except Error as error:
                if not (error.code == "UNAVAILABLE" and self._kills):
                    raise
            await self._await_serving()

    async def _await_serving(self) -> None:
        async with asyncio.timeout(300):
            while (await self._web.get("/health")).status_code != 200:
                await asyncio.sleep(0.5)

    async def _settle(self) -> None:
        await self._await_serving()
        if (names := set((await self._client.info()).adapters)) != set(LASTING * self._setup.adapters):
            self._found.faults.append(f"an idle server has the adapters {sorted(names)}")
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while (stats := await self._client.stats()).running or stats.waiting or stats.pages_used:
                    await asyncio.sleep(0.05)
                return
        self._found.faults.append(f"an idle server holds {stats.running} requests and {stats.pages_used} pages")

    async def _probe_cache(self, generator: random.Random) -> None:
        """A prompt that one tenant has just sent must be cached for it, and for no other."""
        prompt = random_prompt(generator, 20, vocab_size=500)
        hits = []
        for tenant in self._tenants[0], *self._tenants:
            (output,) = await tenant.client.generate([prompt], SamplingParams(max_tokens=1))
            hits.append(bool(output.usage and output.usage.cached_tokens))
        if hits != [False, True, False][: len(hits)]:
            self._found.faults.append(f"a tenant's prompt, sent twice and then by any other, had the cache hits {hits}")

    async def _read_counters(self) -> None:
        """A feature that never acted has not been tested, which is a fault of the set-up."""
        found = self._found
        setup = self._setup
        families = text_string_to_metric_families((await self._web.get("/metrics")).text)
        counts = {one.name: int(one.value) for family in families for one in family.samples if not one.labels}
        if counts["jaxserve_compilations_after_warmup_total"]:
            found.faults.append("the engine compiled after its start")
        counters = {
            "preemptions": True,
            "pages_swapped_in": "--preemption swap" in setup.flags,
            "draft_tokens": setup.drafter,
            "adapters_paged_in": setup.adapters,
        }
        found.acted.update({name: counts[f"jaxserve_{name}_total"] for name, has in counters.items() if has})
        if setup.embeddings:
            found.acted.update(embeddings=0)
        found.faults += [f"there were no {name}" for name, count in found.acted.items() if not count]


def _ending_of(error: dict[str, str]) -> str:
    """Returns the gRPC code of an HTTP error. OpenAI has a code of its own for a request that is too long."""
    return "INVALID_ARGUMENT" if error["code"] == "context_length_exceeded" else error["code"].upper()


async def _over_http(
    web: httpx2.AsyncClient, prompt: list[int], params: SamplingParams, adapter: str, **labels: Any
) -> AsyncGenerator[Chunk]:
    body = {"model": adapter, "prompt": prompt, "stream": True, "return_token_ids": True} | vars(params) | labels
    async with web.stream("POST", "/v1/completions", json=body) as reply:
        async for line in reply.aiter_lines():
            if (data := line.removeprefix("data: ")) not in ("", "[DONE]"):
                if error := (event := json.loads(data)).get("error"):
                    raise Error(error["message"], _ending_of(error))
                (choice,) = event["choices"]
                yield Chunk(choice["index"], token_ids=choice["token_ids"], finish_reason=choice["finish_reason"])


def run_chaos(setup: Setup, requests: int, kills: int, seed: int, start: Callable[..., Server]) -> Findings:
    """`start` takes the server's arguments, and its `env`."""

    async def run(server: Server) -> Findings:
        async with AsyncExitStack() as stack:
            tenants = []
            for key in KEYS if setup.tenants else [None]:
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                address = f"http://{server.http_address}"
                web = httpx2.AsyncClient(base_url=address, headers=headers, timeout=None, trust_env=False)
                client = AsyncClient(server.address, api_key=key)
                tenants.append(Tenant(await stack.enter_async_context(client), await stack.enter_async_context(web)))
            return await Chaos(setup, server, tenants, seed).run(requests, kills)

    with (
        tempfile.TemporaryDirectory() as folder,
        start(*write_setup(setup, Path(folder)), env=os.environ | GIVE_BACK_FREED_MEMORY) as server,
    ):
        return asyncio.run(run(server))


def report(found: Findings) -> bool:
    """Prints the findings, and returns whether all is well."""
    front, engine = zip(*found.sizes, strict=True)
    growth = front[-1] - front[1], engine[-1] - engine[KILLING_ROUNDS]  # each from when its caches have filled
    print("Endings:", ", ".join(f"{count} {name}" for name, count in found.endings.most_common()))
    print(f"Streams that outlived an engine: {found.survivors}")
    print("Seen:", ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in found.acted.items()))
    for name, sizes, grown in zip(("Front", "Engine"), (front, engine), growth, strict=True):
        print(f"{name} MiB after each tenth: {' '.join(f'{size:.0f}' for size in sizes)}; growth {grown:.1f}")
    print(f"Faults: {len(found.faults)}", *found.faults[:20], sep="\n", flush=True)
    return not found.faults and max(growth) < LEVEL_MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS), help="(default: all)")
    for name, default in {"--requests": 4000, "--kills": 4, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default, help="for each set-up (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.kills < 0 or arguments.requests < LEAST_REQUESTS * max(arguments.kills, 1):
        parser.error(f"give at least {LEAST_REQUESTS} requests, and {LEAST_REQUESTS} for each kill")
    passed = True
    for name in arguments.setups:
        print(f"== {name}", flush=True)
        start = partial(Server, command=eager.SERVE if SETUPS[name].drafter else SERVE)
        passed &= report(run_chaos(SETUPS[name], arguments.requests, arguments.kills, arguments.seed, start))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
