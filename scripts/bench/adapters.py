"""Compares one engine's throughput on the base with its throughput when the requests are spread over 8 adapters.

The adapters are random, and change every linear layer of every block. The two loads take turns. Exits 1 if the
adapters get under 85% of the base's tokens a second. `--gpu` takes Llama-3.1-8B's shape, for `scripts/gpu-suite`.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxserve import LLM, SamplingParams
from jaxserve.config.options import DEFAULT_MODEL, Options
from jaxserve.families.adapters import Place
from jaxserve.processing.model_config import read_spec
from scripts.bench import gpu_cases as cases
from scripts.bench.configs import write_config
from scripts.bench.load import random_prompt
from scripts.bench.random_adapter import write_adapter

ADAPTERS = 8
TARGET = 0.85


def _in_a_block(place: Place) -> bool:
    return place.name.layer is not None and not place.shape.experts


def measure(llm: LLM, load: cases.Load, names: list[str], seed: int) -> tuple[float, float]:
    """Returns the output tokens for each second of the clock, and for each second of this process's processor time."""
    generator = random.Random(seed)
    prompts = [random_prompt(generator, load.prompt, vocab_size=250) for _ in range(load.requests)]
    params = SamplingParams(max_tokens=load.output, temperature=0, ignore_eos=True)
    adapters = [names[index % len(names)] for index in range(load.requests)]
    began = time.perf_counter(), time.process_time()
    llm.generate(prompts, params, adapter=adapters, progress=False)
    tokens = load.requests * load.output
    return tokens / (time.perf_counter() - began[0]), tokens / (time.process_time() - began[1])


def compare(model: str, options: dict[str, Any], load: cases.Load, rank: int, rounds: int) -> list[list[float]]:
    """Returns the medians of `measure` for the base, and then for the adapters."""
    spec = read_spec(model, Options())
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            f"adapter-{seed}": write_adapter(Path(scratch, str(seed)), spec, rank, seed, 0.01, _in_a_block)
            for seed in range(ADAPTERS)
        }
        llm = LLM(model, lora_modules=folders, max_loras=ADAPTERS, max_lora_rank=rank, **options)
    with llm:
        measure(llm, cases.Load(ADAPTERS, 1, 1), list(folders), 0)  # which pages them in
        runs = [[measure(llm, load, names, seed) for names in ([""], list(folders))] for seed in range(1, 1 + rounds)]
    return [[statistics.median(rates) for rates in zip(*side, strict=True)] for side in zip(*runs, strict=True)]


def main() -> int:
    parser = cases.make_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--load", type=int, nargs=3, default=(32, 64, 64), metavar=("REQUESTS", "PROMPT", "OUTPUT"))
    arguments = parser.parse_args()
    options = {"attention": arguments.attention, "dtype": arguments.dtype}
    load = cases.Load(*arguments.load)
    model = arguments.model
    with tempfile.TemporaryDirectory() as folder:
        if arguments.gpu:
            work = cases.sizes(arguments.toy)
            model = str(write_config(folder, work.config))
            options |= work.options | {"load_format": "dummy", "tensor_parallel_size": 1}
            load = work.adapters
        base, adapted = compare(model, options, load, arguments.rank, 1 if arguments.toy else arguments.rounds)
    for side, rates in (cases.BASE, base), (cases.OURS, adapted):
        cases.record(arguments.figures, cases.ADAPTERS, side, rates[0], "tokens/s")
    print(f"The adapters get {adapted[0] / base[0]:.1%} of the base, and {adapted[1] / base[1]:.1%} by processor time")
    return int(not arguments.gpu and adapted[0] < TARGET * base[0])  # the suite's report judges its own figures


if __name__ == "__main__":
    sys.exit(main())
