"""How long `/health` takes while the front deals with the largest requests that it will read. SmolLM2-135M-Instruct."""

import json
import random
import statistics
import time
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import httpx2

from jaxserve import Client, Error
from jaxserve.utils import limits
from scripts.bench.server import Server

REPEATS = 3


def probe(address: str, pipe: Connection) -> None:
    """In a process of its own, so that making the requests cannot delay it. It reports whenever it is asked."""
    with httpx2.Client(trust_env=False) as web:
        while True:
            times = []
            while not pipe.poll(0.005):
                began = time.perf_counter()
                web.get(f"http://{address}/health").raise_for_status()
                times.append(1000 * (time.perf_counter() - began))
            pipe.recv()
            pipe.send(times)


def loads(client: Client, web: httpx2.Client) -> dict[str, Callable[[], Any]]:
    words = " ".join(f"{random.Random(n).getrandbits(24):x}" for n in range(100_000))
    huge = (words * 30)[: limits.MESSAGE_BYTES - 1000]
    ids = [100] * (limits.JSON_VALUES - 10)

    def post(path: str, **body: Any) -> Callable[[], Any]:
        content = json.dumps(body | {"max_tokens": 1}, separators=(",", ":"))
        return lambda: web.post(f"/v1/{path}", content=content).status_code

    def call(prompt: Any) -> Callable[[], Any]:
        def send() -> str:
            try:
                client.generate([prompt], progress=False)
            except Error as error:
                return error.code
            return "OK"

        return send

    return {
        "nothing": lambda: time.sleep(1),
        "gRPC, 16 MiB of text": call(huge),
        "gRPC, 500,000 characters": call(words[:500_000]),
        "gRPC, 2 million ids": call(ids),
        "HTTP, 16 MiB of text": post("completions", prompt=huge),
        "HTTP, 2 million ids": post("completions", prompt=ids),
        "HTTP, 2,048 prompts, the last empty": post("completions", prompt=[words[:2000]] * 2047 + [""]),
        "HTTP, 10,000 messages": post("chat/completions", messages=[{"role": "user", "content": "a"}] * 10_000),
        "HTTP, 199,000 lists": post("completions", prompt=[[]] * 199_000),
    }


def main() -> None:
    with (
        Server("--max-num-seqs", 1, "--max-num-batched-tokens", 16) as server,
        Client(server.address) as client,
        httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=120) as web,
    ):
        ours, theirs = get_context("spawn").Pipe()
        prober = get_context("spawn").Process(target=probe, args=(server.http_address, theirs), daemon=True)
        prober.start()

        def times() -> list[float]:
            time.sleep(0.2)
            ours.send(None)
            return list(ours.recv())

        print(f"{'While it gets':38}{'answer':18}median ms  longest ms")
        for name, load in loads(client, web).items():
            times()
            answers = {str(load()) for _ in range(REPEATS)}
            seen = times()
            print(f"{name:38}{' '.join(answers):18}{statistics.median(seen):9.1f}{max(seen):12.1f}")
        prober.kill()


if __name__ == "__main__":
    main()
