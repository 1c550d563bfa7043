"""The mixed load on a CPU: jaxserve over gRPC beside transformers' padded `generate`, taking turns.

32 requests at once, with prompts of 32 to 256 random tokens and outputs of 16 to 128. Exits 1 if jaxserve is slower
than the peer's better dtype.
"""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

from jaxserve.core.options import DEFAULT_MODEL
from scripts.bench.load import Work, random_prompt, tokens_a_second
from scripts.bench.server import Server

PEER = Path(__file__).with_name("transformers_peer.py")


def mixed_work() -> Work:
    generator = random.Random(0)
    return [(random_prompt(generator, generator.randint(32, 256)), generator.randint(16, 128)) for _ in range(32)]


def peer_rate(python: str, dtype: str, work: Work) -> float:
    command = [python, "-P", str(PEER), DEFAULT_MODEL, dtype]
    return float(subprocess.run(command, input=json.dumps(work), stdout=subprocess.PIPE, text=True, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has torch and transformers")
    parser.add_argument("--peer-dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    work = mixed_work()
    rates: dict[str, list[float]] = {name: [] for name in ("jaxserve", *arguments.peer_dtypes)}
    with Server() as server:
        for _ in range(arguments.rounds):
            rates["jaxserve"].append(tokens_a_second(server.address, work))
            for dtype in arguments.peer_dtypes:
                rates[dtype].append(peer_rate(arguments.peer_python, dtype, work))
    print("Output tokens a second, by round:")
    for name, values in rates.items():
        label = name if name == "jaxserve" else f"transformers {name}"
        print(f"  {label:24}", *(f"{value:7.1f}" for value in values))
    ratio = max(rates.pop("jaxserve")) / max(map(max, rates.values()))
    print(f"Best against best: {ratio:.2f} times")
    return int(ratio < 1)


if __name__ == "__main__":
    sys.exit(main())
