"""Models what each proposer gains or loses on an H100 and a v6e, with the production scheduler on a roofline.

Each cell is the output tokens a second with drafts, over those without. Exits 1 if any is below 0.95.
"""

import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.config.options import Options
from jaxserve.processing.model_config import read_drafters, read_spec
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Workload, make_workload
from jaxserve.tools.plan.fit import fit_on_chips, stay_off_accelerators
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.machine import as_served
from jaxserve.tools.sim.simulation import simulate
from scripts.bench.configs import EAGLE3_8B, LLAMA_1B, LLAMA_8B, PUBLISHED, write_config
from scripts.bench.gpu_cases import DRAFT_STEPS, SGLANG_EAGLE3
from scripts.bench.gpu_steps import needed_acceptance

CONTEXT = 2048
ACCEPTANCES = 0, 0.3, 0.8
LOADS = {
    "1 stream": LoadSettings(num_prompts=1, input_len="512", output_len="256"),
    "32": LoadSettings(num_prompts=32, input_len="256", output_len="64"),
    "256": LoadSettings(num_prompts=256, input_len="64", output_len="48"),
}
LEAST = 0.95
PLAIN_TARGET = 165  # tokens a second, which the GPU suite asks of one stream with no drafts on an H100


def engine(chip: str, options: Options) -> Modelled:
    spec = read_spec(options.model, options)
    fitted = fit_on_chips([spec, *read_drafters(options, spec)], options, CHIPS[chip])
    return as_served(chip, fitted.options, CHIPS[chip], fitted.shapes, fitted.sizes, reserved=False)


def seconds(subject: Modelled, workload: Workload, acceptance: float = 0) -> float:
    return simulate(replace(subject, acceptance=acceptance), workload, math.inf).duration


def print_needed_acceptance(plain: Modelled, drafted: Modelled) -> None:
    """Models the steps that the GPU suite times, at the chip's peaks and then as slow as its target allows."""
    shapes = drafted.shapes
    slowing = 1 / PLAIN_TARGET / plain.cost.seconds(shapes.work([1024]))
    for drafts in DRAFT_STEPS:
        work = msgspec.structs.replace(shapes.work([], [(1024, 1 + drafts)], drafts=drafts), lookahead=drafts)
        times = [drafted.cost.seconds(work) * factor for factor in (1, slowing)]
        both = [f"{time * 1e3:.2f} ms, {needed_acceptance(SGLANG_EAGLE3 * time, drafts):.0%}" for time in times]
        print(f"The step and the acceptance for {SGLANG_EAGLE3} tokens a second, with {drafts}: {', or '.join(both)}")


def main() -> int:
    stay_off_accelerators()
    workloads = [make_workload(load, CONTEXT, lambda _: None) for load in LOADS.values()]
    worst = 1.0
    engines = {}
    with tempfile.TemporaryDirectory() as scratch:

        def written(name: str, config: dict[str, Any]) -> str:
            Path(scratch, name).mkdir()
            return str(write_config(Path(scratch, name), config))

        llama = Options(model=written("llama", LLAMA_8B), max_model_len=CONTEXT)
        glm = replace(llama, model=written("glm", PUBLISHED["glm4_moe_lite"]), quantization="int4")
        for_llama = {"ngram": "ngram", "EAGLE-3": written("head", EAGLE3_8B), "1B model": written("small", LLAMA_1B)}
        print(f"At an acceptance of {', '.join(map(str, ACCEPTANCES))}:\n")
        print(f"| Chip | Drafts from | {' | '.join(LOADS)} |\n{'|---' * (2 + len(LOADS))}|")
        for chip in "h100", "v6e":
            for options, proposers in (llama, for_llama), (glm, {"mtp": "mtp"}):
                plain = engine(chip, options)
                bases = [seconds(plain, workload) for workload in workloads]
                for name, proposer in proposers.items():
                    drafted = engine(chip, replace(options, speculative=proposer))
                    engines[chip, name] = plain, drafted
                    pairs = zip(bases, workloads, strict=True)
                    ratios = [[base / seconds(drafted, load, one) for one in ACCEPTANCES] for base, load in pairs]
                    worst = min(worst, *map(min, ratios))
                    cells = (", ".join(f"{ratio:.2f}" for ratio in cell) for cell in ratios)
                    print(f"| {chip} | {name} | {' | '.join(cells)} |", flush=True)
    print_needed_acceptance(*engines["h100", "EAGLE-3"])
    return int(worst < LEAST)


if __name__ == "__main__":
    sys.exit(main())
