"""How well `simulate --calibrate` predicts a burst, and how good the choice of `simulate --tune` is on real servers.

    python -m scripts.bench.tuning build/tuning                  # about 5 minutes, after 5 more to compile
    python -m scripts.bench.tuning build/tuning chips --release build/release    # modelled; a checkout of 0b95fbc

The parts may be run one at a time, in their usual order, since the folder keeps their files. `compile` measures
nothing. A later `grid` repeats the disturbed runs. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import json
import math
import shlex
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import msgspec

from jaxserve.cli.experiment import load_settings
from jaxserve.cli.parser import build_parser
from jaxserve.core.step_stats import Step
from jaxserve.tools.bench.summary import summarise
from jaxserve.tools.bench.workload import make_workload
from jaxserve.tools.sim.calibration import Calibration, read_calibration
from scripts.bench.policies import Figures, Lab, Targets, header, row
from scripts.bench.scheduling import modelled

SIZES = "--max-model-len 1024 --num-pages 1024"
DEFAULTS = 64, 256  # slots and budget
GRID = [DEFAULTS, *product((32, 16, 8), (256, 64))]
DISTURBED = 1.1  # times the calibration's step times
ROUNDS = 3  # of the calibration and of the loads that it predicts

CALIBRATION = "--num-prompts 128 --request-rate 20 --burstiness 0.05 --input-len lognormal:128:1 --seed 1 "
CALIBRATION += "--output-len uniform:8:96"
BURST = "--num-prompts 96 --prefix-len 192 --input-len 24 --output-len exponential:48"
PREDICTED = {  # the slots, and the load
    "96 at once, with a shared prefix": (32, BURST),
    "64 at once, with none": (64, "--num-prompts 64 --input-len uniform:32:160 --output-len uniform:8:40"),
}
# Each has a load, its rate and its limits, for a machine on which a step of decodes for 9 to 16 streams takes STEP_MS.
STEP_MS = 7.7
TUNED = {
    "Quick tokens": ("--input-len lognormal:128:0.7 --output-len uniform:16:48", 25, 1500, 13),
    "Quick first tokens": ("--input-len lognormal:160:0.7 --output-len uniform:8:32 --burstiness 0.3", 22, 300, 35),
}
CHIP_LOAD = "--num-prompts 600 --request-rate 36 --input-len lognormal:1000:0.6 --output-len lognormal:96:0.6 "
CHIP_LOAD += "--goodput ttft:1000 tpot:20"

type Sizes = tuple[int, int]


def flags(sizes: Sizes) -> str:
    return f"{SIZES} --max-num-seqs {sizes[0]} --max-num-batched-tokens {sizes[1]}"


def sizes_of(run: Figures) -> Sizes:
    return int(run["options"]["max_num_seqs"]), int(run["options"]["max_num_batched_tokens"])


def read(lab: Lab, name: str) -> Figures:
    return dict(json.loads((lab.folder / f"{name}.json").read_text())["runs"][-1])


def tuned_loads(lab: Lab) -> dict[str, str]:
    """Stretches the loads' times to this machine's speed, so that the settings matter on any machine."""
    steps = read(lab, "calibration")["steps"]
    plain = [step["seconds"] for step in steps if 8 < step["work"]["rows"] == step["work"]["tokens"] <= 16]
    slowness = 1000 * median(plain) / STEP_MS
    return {
        name: f"--num-prompts 100 {lengths} --request-rate {rate / slowness:.1f} "
        f"--goodput ttft:{ttft * slowness:.0f} tpot:{tpot * slowness:.1f}"
        for name, (lengths, rate, ttft, tpot) in TUNED.items()
    }


def choices(lab: Lab) -> list[Figures]:
    return [read(lab, file.stem) for file in sorted(lab.folder.glob("choice-*.json"))]


def contenders(lab: Lab) -> dict[Sizes, str]:
    """Returns the flags of the grid's servers, and of the commands that `--tune` printed."""
    found = {sizes: f"{lab.folder / 'small'} --load-format dummy {flags(sizes)}" for sizes in GRID}
    return found | {sizes_of(run): " ".join(shlex.split(run["commands"][0])[2:]) for run in choices(lab)}


def compile_servers(lab: Lab) -> Targets:
    for own in contenders(lab).values():
        with lab.serve(own):
            pass
    yield from ()


def burst(lab: Lab) -> Targets:
    """The loads take turns, since a shared machine's speed drifts. Each figure is the median of the rounds."""
    with lab.serve(flags(DEFAULTS), small=True) as wide, lab.serve(flags((32, 256)), small=True) as narrow:
        servers = {64: wide, 32: narrow}
        loads = [(64, CALIBRATION), *PREDICTED.values()]
        rounds = [
            [lab.bench(servers[slots], f"load-{place}-{turn}", load) for place, (slots, load) in enumerate(loads)]
            for turn in range(ROUNDS)
        ]
    taught, *others = zip(*rounds, strict=True)
    (lab.folder / "calibration.json").write_text(json.dumps({"runs": taught}))
    figures = "output_throughput", "median_ttft_ms", "p90_ttft_ms", "median_tpot_ms"
    header("Load", "Output tokens a second", "Median TTFT, ms", "p90 TTFT, ms", "Median TPOT, ms")
    worst = 0.0
    for (name, (slots, load)), runs in zip(PREDICTED.items(), others, strict=True):
        predicted = lab.run("simulate", "modelled", f"--calibrate calibration.json --max-num-seqs {slots} {load}")
        measured = {figure: median(run[figure] for run in runs) for figure in figures}
        errors = {figure: predicted[figure] / value - 1 for figure, value in measured.items()}
        row(name, *(f"{measured[figure]:,.1f} ({error:+.1%})" for figure, error in errors.items()))
        worst = max(worst, *(abs(errors[figure]) for figure in figures[1:]))
    yield f"a burst's latencies are predicted within {worst:.1%}; at most 20%", worst <= 0.2


def choose(lab: Lab) -> Targets:
    for old in lab.folder.glob("grid-*.json"):
        old.unlink()
    for place, load in enumerate(tuned_loads(lab).values()):
        tune(lab, f"choice-{place}", f"--calibrate calibration.json --load-format dummy {load}")
    yield from ()


def tune(lab: Lab, name: str, words: str) -> Figures:
    """A choice that misses the limits is still a choice, though `simulate` then exits 1."""
    (lab.folder / f"{name}.json").unlink(missing_ok=True)
    lab.run("simulate", name, f"--tune {words}", check=False)
    return read(lab, name)


def calmest_run(lab: Lab, calibration: Calibration, name: str) -> tuple[float, float]:
    """Returns the lowest slowness of a point's runs, as their steps' time over the calibration's, and that goodput."""
    found = [(math.inf, 0.0)]
    for file in lab.folder.glob(f"{name}-*.json"):
        run = read(lab, file.stem)
        steps = msgspec.convert(run["steps"], list[Step])
        slowness = sum(step.seconds for step in steps) / sum(calibration.seconds(step.work) for step in steps)
        found.append((slowness, run["request_goodput"]))
    return min(found)


def grid(lab: Lab) -> Targets:
    """Measures each point that has no run at the machine's usual speed, since a slow spell can halve a goodput."""
    loads = tuned_loads(lab)
    servers = contenders(lab)
    calmest = partial(calmest_run, lab, read_calibration(str(lab.folder / "calibration.json")))
    points = {(place, sizes): f"grid-{place}-{sizes[0]}-{sizes[1]}" for place in range(len(loads)) for sizes in servers}
    due = [point for point, name in points.items() if calmest(name)[0] > DISTURBED]
    with ExitStack() as stack:  # all are up at once, so that one load's runs are close in time
        started = {sizes: stack.enter_context(lab.serve(servers[sizes])) for sizes in {sizes for _, sizes in due}}
        for place, sizes in due:
            turn = len(list(lab.folder.glob(f"{points[place, sizes]}-*.json")))
            lab.bench(started[sizes], f"{points[place, sizes]}-{turn}", list(loads.values())[place])
    got = {point: calmest(name) for point, name in points.items()}
    chosen = list(map(sizes_of, choices(lab)))

    def cell(place: int, sizes: Sizes) -> str:
        slowness, goodput = got[place, sizes]
        return f"{goodput:.1f} ({slowness:.2f})" + ", chosen" * (sizes == chosen[place])

    header("Slots", "Budget", *loads)
    for sizes in sorted(servers, reverse=True):
        row(*sizes, *(cell(place, sizes) for place in range(len(loads))))
    print("\nGoodput in requests a second, and the machine's slowness in that run.", *loads.values(), sep="\n")
    for place, name in enumerate(loads):
        share = got[place, chosen[place]][1] / max(got[place, sizes][1] for sizes in servers)
        yield f"{name}: the choice has {share:.0%} of the best goodput; at least 90%", share >= 0.9


def chips(lab: Lab, release: Path) -> Targets:
    """The release's own scheduler runs at its defaults, on this checkout's step times."""
    load = load_settings(build_parser().parse_args(["simulate", *CHIP_LOAD.split()]))
    workload = make_workload(load, 8192, lambda _: None)  # it has no text to encode
    header("Chip", "Settings", "Slots", "Budget", "Goodput", "Within the limits", "p90 TTFT, ms", "p90 TPOT, ms")
    for chip in "h100", "v6e":
        run = modelled(release, chip)(True, {"max_model_len": 8192})
        before = summarise(run(workload, load.request_rate[0]), load.goodput)
        after = tune(lab, chip, f"8b --chip {chip} --max-model-len 8192 {CHIP_LOAD}")
        for side, got in ("Release", before), (f"Tuned, with {after['options']['preemption']}", after):
            latencies = (f"{got[f'p90_{name}_ms']:.1f}" for name in ("ttft", "tpot"))
            row(chip, side, *sizes_of(got), f"{got['request_goodput']:.1f}", f"{got['attainment']:.0%}", *latencies)
        yield f"on the {chip}, the choice is no worse", after["request_goodput"] >= before["request_goodput"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    usual = ["compile", "burst", "choose", "compile", "grid", "grid", "grid"]
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", choices=[*dict.fromkeys(usual), "chips"], help=f"(default: {usual})")
    parser.add_argument("--release", type=Path, default="build/release", help="a checkout of 0b95fbc, for chips")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    lab = Lab(arguments.folder.resolve())
    parts: dict[str, Callable[[Lab], Targets]] = {"compile": compile_servers, "burst": burst, "choose": choose}
    parts |= {"grid": grid, "chips": partial(chips, release=arguments.release)}
    latest = {name: list(parts[name](lab)) for name in arguments.parts or usual}  # a later round includes the earlier
    targets = [target for own in latest.values() for target in own]
    print("", *(f"- {'Met' if met else 'MISSED'}: {text}" for text, met in targets), sep="\n")
    return int(not all(met for _, met in targets))


if __name__ == "__main__":
    sys.exit(main())
