"""What each scheduling policy buys on a real server, and how well the simulator predicts it. Prints Markdown.

Exits 1 if a target is missed. The whole takes about 40 minutes on 2 cores.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.core.step_stats import Step
from jaxserve.tools.bench import charts
from jaxserve.tools.bench.run import Run
from scripts.bench.configs import LLAMA_8B, SMALL, write_config
from scripts.bench.server import Server

type Figures = dict[str, Any]
type Targets = Iterator[tuple[str, bool]]  # each target, and whether it was met

SIGMAS = 0, 0.5, 1, 1.5, 2
GAPS = "Longest gap, ms", "p99 gap, ms", "Median gap, ms", "Mean TTFT of a long prompt, s"


class Lab:
    """Runs the commands as a user would, and keeps their files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        for name, config in ("small", SMALL), ("8b", LLAMA_8B):
            (folder / name).mkdir(exist_ok=True)
            write_config(folder / name, config)

    def serve(self, flags: str, *, small: bool = False) -> Server:
        return Server(*[self.folder / "small", "--load-format", "dummy"] * small, *flags.split())

    def bench(self, server: Server, name: str, flags: str) -> Figures:
        figures = self.run("bench", name, f"--server {server.address} {flags}")
        if figures["failed"]:
            raise RuntimeError(f"{name} had failures: {figures['warnings']}")
        return figures

    def run(self, command: str, name: str, flags: str, *, check: bool = True) -> Figures:
        words = [sys.executable, "-m", "jaxserve", command, *flags.split(), "--json", f"{name}.json"]
        subprocess.run(words, cwd=self.folder, stdout=sys.stderr, check=check)
        return dict(json.loads((self.folder / f"{name}.json").read_text())["runs"][0])

    def trace(self, name: str, requests: Iterable[tuple[float, int, int, int]]) -> str:
        keys = "timestamp", "input_len", "output_len", "priority"
        lines = [json.dumps(dict(zip(keys, request, strict=True))) for request in requests]
        (self.folder / f"{name}.jsonl").write_text("\n".join(lines))
        return f"--dataset {name}.jsonl"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def batching(lab: Lab) -> Targets:
    load = "--num-prompts 96 --input-len lognormal:32:0.5 --output-len lognormal:32:1"
    header("Batching", "Output tokens a second", "Useful slot-steps", "Median TTFT, s")
    rates, runs = {}, []
    for policy in "static", "dynamic", "continuous":
        with lab.serve(f"--max-num-seqs 16 --batching {policy}") as server:
            got = lab.bench(server, policy, load)
        rates[policy], useful = got["output_throughput"], got["useful_slot_steps"] / got["slot_steps"]
        row(policy, f"{rates[policy]:.1f}", f"{useful:.0%}", f"{got['median_ttft_ms'] / 1000:.1f}")
        runs.append(Run(policy, math.inf, [], got["duration"], msgspec.convert(got["steps"], list[Step]), {}))
    (lab.folder / "timeline.png").write_bytes(charts.png(charts.timelines(runs[::2])))
    yield f"continuous is {(gain := rates['continuous'] / rates['static']):.2f} times static; at least 2", gain >= 2


def spread(lab: Lab) -> Targets:
    def load(sigma: float, requests: int, mean: int) -> str:
        return f"--num-prompts {requests} --input-len lognormal:{mean}:{sigma} --output-len lognormal:{mean}:{sigma}"

    measured: dict[tuple[str, float], float] = {}
    modelled = measured.copy()
    for policy in "static", "continuous":
        with lab.serve(f"--max-num-seqs 64 --max-model-len 1024 --batching {policy}", small=True) as server:
            for sigma in SIGMAS:
                got = lab.bench(server, f"{policy}-{sigma}", load(sigma, 512, 24))
                measured[policy, sigma] = got["output_throughput"]
        for sigma in SIGMAS:
            flags = f"8b --chip h100 --max-num-seqs 128 --max-model-len 8192 --batching {policy}"
            got = lab.run("simulate", "modelled", f"{flags} {load(sigma, 4096, 128)}")
            modelled[policy, sigma] = got["output_throughput"]
    header("Sigma", "Static", "Continuous", "Gain, measured", "Gain on an H100, modelled")
    for sigma in SIGMAS:
        gains = [f"{rates['continuous', sigma] / rates['static', sigma]:.2f}" for rates in (measured, modelled)]
        row(sigma, f"{measured['static', sigma]:,.0f}", f"{measured['continuous', sigma]:,.0f}", *gains)
    gain = measured["continuous", 0] / measured["static", 0]
    yield f"uniform lengths gain {gain:.2f} times; little", gain < 1.25


def gap_cells(got: Figures) -> list[str]:
    """Under `GAPS`, for a load of four streams and then long prompts."""
    waits = [request["ttft_ms"] / 1000 for request in got["requests"][4:]]
    return [*(f"{got[f'{name}_itl_ms']:,.0f}" for name in ("max", "p99", "median")), f"{sum(waits) / len(waits):.1f}"]


def chunking(lab: Lab) -> Targets:
    load = lab.trace("long", [(0, 16, 400, 0)] * 4 + [(2 + 7 * turn, 2000, 1, 0) for turn in range(4)])
    header("Option", *GAPS)
    runs = {}
    paced = "--target-tpot-ms 400", "--target-tpot-ms 200"
    for flags in "--no-chunked-prefill", "", "--max-num-batched-tokens 64", *paced:
        with lab.serve(f"--max-num-seqs 8 --max-model-len 2042 {flags}") as server:
            got = runs[flags] = lab.bench(server, "chunks" + flags.replace(" ", ""), load)
        row(f"`{flags}`" if flags else "none: a budget of 256", *gap_cells(got))
    for budget, flags in (256, ""), (64, "--max-num-batched-tokens 64"):
        cut = runs["--no-chunked-prefill"]["max_itl_ms"] / runs[flags]["max_itl_ms"]
        yield f"chunks of {budget} cut the longest gap {cut:.1f} times; at least 4", cut >= 4
    for target in 400, 200:
        over = runs[f"--target-tpot-ms {target}"]["p99_itl_ms"] / target
        yield f"the p99 gap is {over:.2f} times a target of {target} ms; at most 1.25", over <= 1.25


def swapping(lab: Lab) -> Targets:
    urgent = [(1 + 0.4 * turn, 600, 4, 0) for turn in range(20)]
    loads = {
        "Long contexts that urgent requests evict": lab.trace("urgent", [(0, 1800, 400, 1)] * 2 + urgent),
        "Shared prefixes that outgrow the pool": "--num-prompts 96 --prefix-len 1000 --num-prefixes 8 --input-len 16 "
        "--output-len 8 --max-concurrency 2",
        "Short answers that outgrow the pool": "--num-prompts 256 --input-len 8 --output-len 96",
        "No preemption, and no prompt repeats": "--num-prompts 256 --input-len 200 --output-len 2 --max-concurrency 8",
    }
    best: dict[tuple[str, str], Figures] = {}
    flags = "--max-num-seqs 64 --num-pages 256 --swap-space 4 --preemption"
    with lab.serve(f"{flags} recompute", small=True) as first, lab.serve(f"{flags} swap", small=True) as second:
        for name, load in loads.items():
            turns = [[lab.bench(server, "swapping", load) for server in (first, second)] for _ in range(3)]
            for mode, runs in zip(("recompute", "swap"), zip(*turns, strict=True), strict=True):
                best[name, mode] = min(runs, key=lambda run: run["duration"])
    header("Load", "Preemptions", "Recompute, s", "Swap, s", "Swap's speed", "On an H100, modelled")
    for name, load in loads.items():
        slow, fast = best[name, "recompute"]["duration"], best[name, "swap"]["duration"]
        chip = f"8b --chip h100 --page-size 16 {load} {flags}"
        modelled = [lab.run("simulate", "modelled", f"{chip} {mode}")["duration"] for mode in ("recompute", "swap")]
        speeds = f"{slow / fast:.2f}", f"{modelled[0] / modelled[1]:.2f}"
        row(name, best[name, "recompute"]["preemptions"], f"{slow:.1f}", f"{fast:.1f}", *speeds)
    yield from ()


def calibration(lab: Lab) -> Targets:
    loads = {
        "Closed loop": "--num-prompts 40 --max-concurrency 8 --input-len uniform:32:256 --output-len uniform:16:64",
        "Poisson, long prompts": "--num-prompts 24 --request-rate 0.3 --input-len uniform:300:700 --output-len 24",
        "All at once, shared prefix": "--num-prompts 96 --prefix-len 192 --input-len 24 --output-len exponential:48",
    }
    first = "--num-prompts 128 --request-rate 1 --burstiness 0.05 --input-len lognormal:128:1 --output-len uniform:8:96"
    # A shared machine's speed drifts, so the loads take turns, and each counts with its quickest round.
    everything = list(enumerate([f"{first} --seed 1", *loads.values()]))
    with lab.serve("--max-num-seqs 32") as server:
        rounds = [[lab.bench(server, f"load-{place}-{turn}", load) for place, load in everything] for turn in range(3)]
    taught, *others = (min(runs, key=lambda run: run["mean_e2el_ms"]) for runs in zip(*rounds, strict=True))
    (lab.folder / "calibration.json").write_text(json.dumps({"runs": [taught]}))
    measured = dict(zip(loads, others, strict=True))
    bounds = {"output_throughput": 0.1, "median_ttft_ms": 0.2, "median_tpot_ms": 0.2}
    header("Load", "Output tokens a second", "Median TTFT, ms", "Median TPOT, ms")
    worst = dict.fromkeys(bounds, 0.0)
    for name, load in loads.items():
        predicted = lab.run("simulate", "modelled", f"--calibrate calibration.json {load}")
        errors = {figure: predicted[figure] / measured[name][figure] - 1 for figure in bounds}
        row(name, *(f"{measured[name][figure]:,.1f} ({error:+.1%})" for figure, error in errors.items()))
        worst = {figure: max(worst[figure], abs(error)) for figure, error in errors.items()}
    for figure, bound in bounds.items():
        yield f"{figure} is predicted within {worst[figure]:.1%}; at most {bound:.0%}", worst[figure] <= bound


def simulator(lab: Lab) -> Targets:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    for rate in "inf", "10":
        began = time.monotonic()
        load = f"--num-prompts 10000 --input-len 1000 --output-len 200 --request-rate {rate}"
        lab.run("simulate", "modelled", f"8b --chip h100 {load}")
        seconds = time.monotonic() - began
        yield f"10,000 requests at a rate of {rate} take {seconds:.1f} s on one core; at most 30", seconds <= 30
    os.sched_setaffinity(0, cores)


PARTS: dict[str, Callable[[Lab], Targets]] = {
    part.__name__: part for part in (batching, spread, chunking, swapping, calibration, simulator)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each run's JSON here, and timeline.png")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        targets = [target for name in arguments.only for target in PARTS[name](Lab(folder))]
    print()
    for text, met in targets:
        print("met:   " if met else "MISSED:", text)
    return int(not all(met for _, met in targets))


if __name__ == "__main__":
    sys.exit(main())
