"""SmolLM2-135M-Instruct on a CPU: jaxserve over gRPC beside transformers and llama.cpp in process, taking turns.

The mixed load is 32 requests at once, with prompts of 32 to 256 random tokens and outputs of 16 to 128. One stream is
32 tokens in and 128 out. Exits 1 if the default server misses a target against transformers' best dtype, or against
llama.cpp with weights of the same size. With --also=--batch-invariant, that flag's cost has a target too.
"""

import argparse
import json
import math
import random
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from jaxserve import Client
from jaxserve.config.options import DEFAULT_MODEL
from scripts.bench.load import Work, random_prompt, tokens_a_second
from scripts.bench.server import Server

TARGETS = {"Mixed load": 1.8, "One stream": 1.3}  # against transformers
LLAMA_TARGET = 0.9  # for one stream
INVARIANT_TARGET = 0.7  # the share of the default server's rate that --batch-invariant keeps on the mixed load


def loads() -> list[Work]:
    generator = random.Random(0)
    mixed = [(random_prompt(generator, generator.randint(32, 256)), generator.randint(16, 128)) for _ in range(32)]
    return [mixed, [(random_prompt(generator, 32), 128)]]


def peer_rate(python: str, script: str, arguments: list[str], work: Work) -> float:
    command = [python, "-P", str(Path(__file__).with_name(script)), *arguments]
    return float(subprocess.run(command, input=json.dumps(work), stdout=subprocess.PIPE, text=True, check=True).stdout)


def misses(rates: dict[str, float], ours: str, peer: str, target: float) -> bool:
    """Prints a server's rate over the best of those whose names start with `peer`."""
    ratio = rates[ours] / max(rate for name, rate in rates.items() if name.startswith(peer))
    print(f"Best of {ours} against {peer}: {ratio:.2f} times, for a target of {target}", flush=True)
    return ratio < target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has torch and transformers")
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument(
        "--gguf",
        nargs="+",
        type=Path,
        default=[],
        help="the model for llama.cpp, in one or more sizes; that Python then needs llama-cpp-python too",
    )
    parser.add_argument("--also", action="append", default=[], help="flags for one more server: --also=--dtype=float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(TARGETS), help="one of the two loads")
    arguments = parser.parse_args()

    peer = partial(peer_rate, arguments.peer_python)
    with ExitStack() as servers:
        runners: dict[str, Callable[[Work], float]] = {}
        weight_bytes: dict[str, int] = {}
        for flags in "", *arguments.also:
            name, server = f"jaxserve {flags}".strip(), servers.enter_context(Server(*shlex.split(flags)))
            runners[name] = partial(tokens_a_second, server.address)
            with Client(server.address) as client:
                weight_bytes[name] = client.info().weight_bytes
        for dtype in arguments.peer_dtypes:
            runners[f"transformers, {dtype}"] = partial(peer, "transformers_peer.py", [DEFAULT_MODEL, dtype])
        for file, cache in product(arguments.gguf, ["unified", "split"]):
            runners[f"llama.cpp, {file.name}, {cache} KV"] = partial(peer, "llama_peer.py", [str(file), cache])
        missed = False
        for (title, target), work in zip(TARGETS.items(), loads(), strict=True):
            if arguments.only not in (None, title):
                continue
            rounds = [[run(work) for run in runners.values()] for _ in range(arguments.rounds)]
            rates = dict(zip(runners, zip(*rounds, strict=True), strict=True))
            print(f"{title}, in output tokens a second by round:")
            for name, values in rates.items():
                print(f"  {name:36}", *(f"{value:7.1f}" for value in values))
            best = {name: max(values) for name, values in rates.items()}
            missed |= misses(best, "jaxserve", "transformers", target)
            if title == "Mixed load" and "--batch-invariant" in arguments.also:
                kept = best["jaxserve --batch-invariant"] / best["jaxserve"]
                print(f"--batch-invariant keeps {kept:.0%} of the rate, for a target of {INVARIANT_TARGET:.0%}")
                missed |= kept < INVARIANT_TARGET
            for name, file in product(weight_bytes, arguments.gguf if title == "One stream" else []):
                if math.isclose(weight_bytes[name], file.stat().st_size, rel_tol=0.05):
                    short = misses(best, name, f"llama.cpp, {file.name}", LLAMA_TARGET)
                    missed |= short and name == "jaxserve"
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
