"""A small request's time beside requests that are hard on the server, and the front's size. Exits 1 on a miss.

The model is a two-layer Llama with 32,768 positions, and the server has its default limits.
"""

import argparse
import itertools
import json
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxserve import Client
from scripts.bench.configs import TOY, write_config
from scripts.bench.server import Server

MOST_RATIO = 2  # of the median time beside a load to the median time alone
MOST_FRONT_MIB = 1280  # the default --request-memory, and 256 for the program and its tokenizer
CONTEXT = 32768
RUNS = ["#" * 2**power for power in range(7)]  # as in real vocabularies, runs of one character are tokens
LONGEST_TOKEN = 255 + len(RUNS)  # its id
SLOW_REGEX = "(?i)" + r"\p{Any}" * 12_000
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
PAUSE = 0.05  # seconds between small requests, at the least
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
NUMBERS = itertools.count(1000)

type Body = dict[str, Any]


def write_model(folder: Path) -> None:
    tokens = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *RUNS[1:]]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(run, run) for run in RUNS[:-1]]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    write_config(folder, TOY | {"vocab_size": len(tokens), "max_position_embeddings": CONTEXT, "eos_token_id": 0})


def request(path: str, body: Body) -> bytes:
    content = json.dumps(body, separators=(",", ":")).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content


def random_ids(seed: int, count: int) -> list[int]:
    return random.Random(seed).choices(range(1, 256), k=count)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Does it on a thread, and again after each pause of so many seconds, for the length of the block."""
    stop = threading.Event()

    def run() -> None:
        action()
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Loads:
    """Each load goes on for the length of a block. Its bytes are made beforehand, so that sending them costs little."""

    def __init__(self, server: Server, client: Client) -> None:
        self._server, self._client = server, client
        self.answers: set[str] = set()  # the statuses that the present load got

    def _send(self, data: bytes) -> socket.socket:
        host, port = self._server.http_address.split(":")
        connection = socket.create_connection((host, int(port)), timeout=200)
        connection.sendall(data)
        return connection

    def _status(self, connection: socket.socket) -> None:
        self.answers.add(connection.recv(12).decode()[-3:])

    def _ask(self, data: bytes) -> None:
        with self._send(data) as connection:
            self._status(connection)

    def _abandon(self, requests: list[bytes], after: float, last_words: bytes = b"") -> None:
        with ExitStack() as stack:
            connections = [stack.enter_context(self._send(data)) for data in requests]
            time.sleep(after)
            for connection in connections:
                connection.sendall(last_words)
        self.answers.add("left")

    def echoes(self) -> AbstractContextManager[None]:
        body = {"prompt": [[LONGEST_TOKEN] * 28_000] * 2, "n": 128, "max_tokens": 1, "echo": True}
        return repeating(partial(self._ask, request(TEXT, body)), 0.5)

    @contextmanager
    def unread_logprobs(self) -> Iterator[None]:
        """The block begins when every stream has its logprobs. Until then they are ordinary prompts in a queue."""
        body = {"max_tokens": 1, "prompt_logprobs": 20, "stream": True}
        with ExitStack() as stack:
            requests = (request(TEXT, body | {"prompt": random_ids(seed, 6000)}) for seed in range(30))
            for connection in [stack.enter_context(self._send(data)) for data in requests]:
                self._status(connection)
            yield

    def abandoned_regexes(self) -> AbstractContextManager[None]:
        bodies = [{"prompt": "a", "regex": f"{SLOW_REGEX}{number}"} for number in range(24)]
        return repeating(partial(self._abandon, [request(TEXT, body) for body in bodies], 1), 1)

    def abandoned_tokenizing(self) -> AbstractContextManager[None]:
        return repeating(partial(self._abandon, [request("/tokenize", {"prompt": "#" * 8_000_000})] * 6, 0), 2)

    @contextmanager
    def long_prompts(self, n: int) -> Iterator[None]:
        """The block begins at the first token, when the first prompt's samples join the queue."""
        prompts = [random_ids(next(NUMBERS), 16_000) for _ in range(16)]
        body = {"prompt": prompts, "n": n, "max_tokens": 1, "stream": True}
        with self._send(request(TEXT, body)) as connection:
            self._status(connection)
            yield

    def tool_results(self) -> AbstractContextManager[None]:
        messages = [{"role": "tool", "tool_call_id": "a", "content": "a result " * 10}] * 10_000
        return repeating(partial(self._ask, request(CHAT, {"messages": messages, "max_tokens": 1})), 0.5)

    def abandoned_after_more_bytes(self) -> AbstractContextManager[None]:
        long = request(TEXT, {"prompt": "a", "n": 16, "max_tokens": 30_000, "ignore_eos": True})

        def abandon() -> None:
            for last_words in b"\r\n", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n":
                self._abandon([long], 0.05, last_words)

        return repeating(abandon, 0.5)

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + 60
        while (stats := self._client.stats()).running or stats.waiting:
            if time.monotonic() > deadline:
                raise RuntimeError("work went on for a minute after its callers had left")
            time.sleep(0.05)


class Case(NamedTuple):
    name: str
    load: Callable[[Loads], AbstractContextManager[None]]
    small: Callable[[int], Body]  # the small request, given a number that no other has
    has_targets: bool = True


def short(number: int) -> Body:
    return {"prompt": f"Hello {number}", "max_tokens": 8, "ignore_eos": True}


def new_regex(number: int) -> Body:
    return {"prompt": "Hello", "regex": f"a|b{number}", "max_tokens": 8}


def tokenized_on_a_thread(number: int) -> Body:
    return {"prompt": f"{number} " + "#" * 3000, "max_tokens": 8, "ignore_eos": True}


CASES = (
    Case("echo", Loads.echoes, short),
    Case("unread", Loads.unread_logprobs, short),
    Case("regexes", Loads.abandoned_regexes, new_regex),
    Case("tokenize", Loads.abandoned_tokenizing, tokenized_on_a_thread),
    Case("history", Loads.tool_results, short),
    Case("pipelined", Loads.abandoned_after_more_bytes, short),
    Case("samples", partial(Loads.long_prompts, n=128), short),
    Case("prompts", partial(Loads.long_prompts, n=1), short, has_targets=False),
)


def time_one(web: httpx2.Client, body: Body) -> float:
    """Returns its milliseconds. It must not fail."""
    began = time.perf_counter()
    web.post(TEXT, json=body).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def time_small(web: httpx2.Client, bodies: Iterator[Body], seconds: float, pause: float) -> list[float]:
    """Sends by the clock, and not after each answer, so that a long stall counts for every request that it meets."""
    with ThreadPoolExecutor(64) as threads:
        timings = []
        for _ in range(max(round(seconds / pause), 5)):
            timings.append(threads.submit(time_one, web, next(bodies)))
            time.sleep(pause)
        return [timing.result() for timing in timings]


def measure(case: Case, loads: Loads, web: httpx2.Client, server: Server, seconds: float) -> bool:
    """Prints a line of the table, and returns whether the case met both targets."""
    processes = psutil.Process(server.process.pid), server.engine
    sizes: list[list[float]] = []
    bodies = map(case.small, NUMBERS)
    loads.answers.clear()
    pause = max(PAUSE, 3 * min(time_one(web, next(bodies)) for _ in range(3)) / 1000)
    alone = statistics.median(time_small(web, bodies, seconds / 4, pause))
    with repeating(lambda: sizes.append([one.memory_info().rss / 2**20 for one in processes]), 0.05), case.load(loads):
        times = time_small(web, bodies, seconds, pause)
    loads.wait_until_idle()
    beside = statistics.median(times)
    front, engine = map(max, zip(*sizes, strict=True))
    met = not case.has_targets or (beside <= MOST_RATIO * alone and front <= MOST_FRONT_MIB)
    figures = f"{alone:9.1f}{beside:10.1f}{beside / alone:7.2f}{max(times):11.0f}"
    figures += f"{front:11.0f}{engine - sizes[0][1]:+12.0f}"
    print(f"{case.name:10}{' '.join(sorted(loads.answers)):9}{figures}{'' if met else '  missed'}", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[case.name for case in CASES], help="the loads to run")
    parser.add_argument("--seconds", type=float, default=10, help="for which small requests run beside each load")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        with (
            Server(folder, "--load-format", "dummy", "--dtype", "float32") as server,
            Client(server.address) as client,
            httpx2.Client(base_url=f"http://{server.http_address}", trust_env=False, timeout=200) as web,
        ):
            loads = Loads(server, client)
            print("Load      It got    alone ms beside ms  ratio longest ms  front MiB  engine MiB")
            cases = [case for case in CASES if case.name in (arguments.only or [case.name])]
            met = [measure(case, loads, web, server, arguments.seconds) for case in cases]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
