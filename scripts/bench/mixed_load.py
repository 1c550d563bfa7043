"""SmolLM2-135M-Instruct on a CPU: jaxserve over gRPC beside transformers and llama.cpp in process, taking turns.

The mixed load is 32 requests at once, with prompts of 32 to 256 random tokens and outputs of 16 to 128. One stream is
32 tokens in and 128 out. Exits 1 if jaxserve misses a target against transformers' best dtype.
"""

import argparse
import json
import random
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from jaxserve.core.options import DEFAULT_MODEL
from scripts.bench.load import Work, random_prompt, tokens_a_second
from scripts.bench.server import Server

TARGETS = {"Mixed load": 1.8, "One stream": 1.3}


def loads() -> list[Work]:
    generator = random.Random(0)
    mixed = [(random_prompt(generator, generator.randint(32, 256)), generator.randint(16, 128)) for _ in range(32)]
    return [mixed, [(random_prompt(generator, 32), 128)]]


def peer_rate(python: str, script: str, arguments: list[str], work: Work) -> float:
    command = [python, "-P", str(Path(__file__).with_name(script)), *arguments]
    return float(subprocess.run(command, input=json.dumps(work), stdout=subprocess.PIPE, text=True, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has torch and transformers")
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--gguf", help="the model for llama.cpp; that Python then needs llama-cpp-python too")
    parser.add_argument("--also", action="append", default=[], help="flags for one more server: --also=--dtype=float32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    peer = partial(peer_rate, arguments.peer_python)
    with ExitStack() as servers:
        runners: dict[str, Callable[[Work], float]] = {}
        for flags in "", *arguments.also:
            server = servers.enter_context(Server(*shlex.split(flags)))
            runners[f"jaxserve {flags}".strip()] = partial(tokens_a_second, server.address)
        for dtype in arguments.peer_dtypes:
            runners[f"transformers, {dtype}"] = partial(peer, "transformers_peer.py", [DEFAULT_MODEL, dtype])
        for cache in ("unified", "split") if arguments.gguf else ():
            runners[f"llama.cpp, {cache} KV"] = partial(peer, "llama_peer.py", [arguments.gguf, cache])
        missed = False
        for (title, target), work in zip(TARGETS.items(), loads(), strict=True):
            rounds = [[run(work) for run in runners.values()] for _ in range(arguments.rounds)]
            rates = dict(zip(runners, zip(*rounds, strict=True), strict=True))
            print(f"{title}, in output tokens a second by round:")
            for name, values in rates.items():
                print(f"  {name:36}", *(f"{value:7.1f}" for value in values))
            ratio = max(rates["jaxserve"]) / max(max(rates[name]) for name in rates if name.startswith("transformers"))
            print(f"Best against transformers' best: {ratio:.2f} times, for a target of {target}", flush=True)
            missed |= ratio < target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
