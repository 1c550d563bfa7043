"""Serves Llama-3.1-8B's shape with dummy weights: 128 streams of 1,000 tokens in and 1,000 out, over gRPC."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from jaxserve import Client
from scripts.bench.configs import LLAMA_8B, TOY, write_config
from scripts.bench.load import random_prompt, tokens_a_second
from scripts.bench.server import Server


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--target", type=float, default=0, help="exit 1 below this many output tokens a second")
    parser.add_argument("--toy", action="store_true", help="a tiny model and load, to try the script on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()

    config, streams, length = (TOY, 2, 4) if arguments.toy else (LLAMA_8B, 128, 1000)
    options = ["--load-format", "dummy", "--attention", arguments.attention, "--tensor-parallel-size", "1"]
    options += ["--max-num-batched-tokens", "8", "--num-pages", "4"] if arguments.toy else []
    generator = random.Random(0)
    work = [(random_prompt(generator, length, vocab_size=500), length) for _ in range(streams)]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Server(write_config(folder, config), *options) as server:
        start_seconds = time.monotonic() - began
        try:
            rate = tokens_a_second(server.address, work)
            with Client(server.address) as client:
                info, stats = client.info(), client.stats()
        finally:
            print(server.log, file=sys.stderr)
    result = {
        "platform": info.platform,
        "attention": info.attention,
        "streams": streams,
        "tokens_in_and_out": length,
        "start_seconds": round(start_seconds),
        "output_tokens_a_second": round(rate, 1),
        "preemptions": stats.preemptions,
        "compilations_after_warmup": stats.compilations_after_warmup,
    }
    print(json.dumps(result, indent=2))
    if arguments.json:
        arguments.json.write_text(json.dumps(result) + "\n")
    # An interpreter compiles its own helpers as it goes.
    recompiled = stats.compilations_after_warmup > 0 and not info.attention.endswith("-interpret")
    return int(rate < arguments.target or recompiled)


if __name__ == "__main__":
    sys.exit(main())
