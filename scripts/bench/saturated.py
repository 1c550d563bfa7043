"""Serves Llama-3.1-8B's shape with dummy weights over gRPC, and saturates it: 1,000 tokens in and 1,000 out.

With --all it also times a cold and a warm start, one stream, and 256 sampled streams. With --fp8 it saturates
a server that has fp8 weights and KV, and does nothing else. With --gpt-oss it does that for gpt-oss-20b's shape, in
MXFP4 with random values, which takes 14 GB in the temporary folder.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from jaxserve import Client
from scripts.bench import gpu_cases as cases
from scripts.bench.configs import write_config
from scripts.bench.gpt_oss_checkpoint import write_checkpoint
from scripts.bench.load import Arrivals, decoding_rate, overall_rate, random_prompt, stream_all
from scripts.bench.server import Server

CLIENTS = 4


@contextmanager
def serve(*arguments: object) -> Iterator[tuple[Server, float]]:
    """Also gives the seconds from launch to SERVING. Afterwards the engine is gone, and the chip's memory is free."""
    began = time.monotonic()
    with Server(*arguments) as server:
        seconds, engine = time.monotonic() - began, server.engine
        try:
            yield server, seconds
        finally:
            print(server.log, file=sys.stderr)
    with suppress(psutil.NoSuchProcess):
        while engine.status() != psutil.STATUS_ZOMBIE or engine.num_threads() > 1:
            time.sleep(0.05)


def send(server: Server, load: cases.Load, clients: int, temperature: float = 0, top_p: float = 1) -> list[Arrivals]:
    generator = random.Random(0)
    work = [(random_prompt(generator, load.prompt, vocab_size=500), load.output) for _ in range(load.requests)]
    return stream_all(server.address, work, temperature, top_p, clients)


def main() -> int:
    parser = cases.make_parser(__doc__)
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--target", type=float, default=0, help="exit 1 below this many output tokens a second")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--all", type=Path, metavar="CACHE", help="a new or empty folder for the compiled steps")
    kind.add_argument("--fp8", action="store_true")
    kind.add_argument("--gpt-oss", action="store_true")
    arguments = parser.parse_args()
    if arguments.all and any(arguments.all.glob("*")):
        parser.error(f"{arguments.all} is not empty, so a start would not be cold")

    work, record = cases.sizes(arguments.toy), partial(cases.record, arguments.figures)
    clients = 1 if arguments.toy else CLIENTS
    with tempfile.TemporaryDirectory() as folder:
        options: list[object] = [folder, "--log-requests", "off"]
        options += ["--attention", arguments.attention, "--tensor-parallel-size", 1, *work.flags]
        name, load = cases.SATURATED, work.saturated
        if arguments.gpt_oss:
            name, load = cases.SATURATED_GPT_OSS, work.saturated_gpt_oss
            write_checkpoint(folder, work.gpt_oss)
            options += ["--max-num-seqs", load.requests // 2]
        else:
            write_config(folder, work.config)
            options += ["--load-format", "dummy"]
        if arguments.fp8:
            name, load = cases.SATURATED_FP8, work.saturated_fp8
            options += ["--quantization", "fp8", "--kv-cache-dtype", "fp8", "--max-num-seqs", load.requests // 2]
        if arguments.all:
            options += ["--compilation-cache-dir", arguments.all]
            with serve(*options) as (_, seconds):
                record(cases.COLD, cases.OURS, seconds, "s")
        with serve(*options) as (server, seconds):
            if arguments.all:
                record(cases.WARM, cases.OURS, seconds, "s")
                record(cases.ONE_STREAM, cases.OURS, decoding_rate(send(server, work.one_stream, 1)), "tokens/s")
                streams = send(server, work.streams, clients, cases.TEMPERATURE, cases.TOP_P)
                record(cases.STREAMS, cases.OURS, decoding_rate(streams), "tokens/s")
            rate = overall_rate(send(server, load, clients))
            record(name, cases.OURS, rate, "tokens/s")
            with Client(server.address) as client:
                info, stats = client.info(), client.stats()
    if arguments.fp8:
        # Each step reads the weights but for the embedding, and each output token the KV of its context.
        weights = info.weight_bytes - 2 * work.config["vocab_size"] * work.config["hidden_size"]
        kv = (load.prompt + load.output / 2) * info.kv_bytes_per_token
        a_token = weights * stats.steps / (load.requests * load.output) + kv
        record(cases.TRAFFIC_FP8, cases.OURS, rate * a_token / 1e9, "GB/s")
    facts = {"platform": info.platform, "kernels": dict(info.kernels), "preemptions": stats.preemptions}
    print(json.dumps(facts | {"compilations_after_warmup": stats.compilations_after_warmup}))
    # An interpreter compiles its own helpers as it goes.
    recompiled = stats.compilations_after_warmup > 0 and not info.attention.endswith("-interpret")
    return int(rate < arguments.target or recompiled)


if __name__ == "__main__":
    sys.exit(main())
