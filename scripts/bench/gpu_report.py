"""Sets the GPU suite's figures against their targets. Exits 1 if a measured figure misses its target."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scripts.bench import gpu_cases as cases
from scripts.bench.gpu_cases import CARD, GREEDY, OURS, PEER, Figure


class Target(NamedTuple):
    name: str
    against: tuple[str, str] | dict[str, float]  # another figure's name and side, or a value for each model of card
    least: float | None = 1  # our speed over that one's; None for a row that only informs
    allowance: float = 0  # added to the other figure, in its unit


READING, MULTIPLYING = (cases.READING, CARD), (cases.MULTIPLYING, CARD)
SPEEDUPS = {"int8": 1.3, "int4": 2.2, "w8a8": 1.3, "fp8": 1.3}  # over the same step in bfloat16
TARGETS = [
    *(Target(name, (name, PEER), least) for name, least in zip(cases.ATTENTION, (1, 1, 0.9, 0.95, 0.95), strict=True)),
    *(Target(name, (name, CARD), least) for name, least in zip(cases.LATENT, (0.7, 0.7, None, None), strict=True)),
    *(Target(name, (name, PEER), least) for name, least in zip(cases.STEPS, (1.05, 1.05, 1), strict=True)),
    Target(cases.STREAMS, (cases.BARE, OURS), 0.95),
    Target(cases.BARE_SAMPLED, (cases.BARE, OURS), None),
    Target(cases.SATURATED, {"H100": 8000, "H200": 10000}),
    Target(cases.ONE_STREAM, {"H100": 165, "H200": 210}),
    Target(cases.INVARIANT, (cases.SATURATED, OURS), 0.7),
    *(Target(f"{name}, {scheme}", (name, OURS), SPEEDUPS[scheme]) for scheme, name in cases.QUANTIZED.items()),
    Target(cases.ADAPTERS, (cases.ADAPTERS, cases.BASE), 0.85),
    Target(cases.COLD, {"H100": 120, "H200": 120}),
    Target(cases.WARM, {"H100": 30, "H200": 30}),
    Target(cases.EXPERT_STEPS[0], READING, 0.5),
    Target(cases.EXPERT_STEPS[1], READING, 0.75),
    Target(cases.EXPERT_STEPS[2], {"H100": 250, "H200": 250}),
    Target(cases.EXPERT_STEPS[2], MULTIPLYING, None),
    Target(cases.HYBRID_STEP, READING, 0.7),
    *(Target(name, (cases.STEPS[0], OURS), None) for name in cases.DRAFT_STEPS.values()),
    Target(cases.NEEDED_ACCEPTANCE, {"H100": 100, "H200": 100}),  # above that, no head could pass SGLang
    Target(cases.SAMPLING, (cases.SAMPLING, GREEDY), allowance=0.5),
    Target(cases.SATURATED_FP8, {"H100": 15300, "H200": 17800}),  # TensorRT-LLM publishes 15,220 and 17,744
    Target(cases.TRAFFIC_FP8, READING, None),
    Target(cases.SATURATED_GPT_OSS, {"H100": 11557, "H200": 13858}),  # as TensorRT-LLM publishes
]


class Line(NamedTuple):
    name: str
    unit: str
    ours: float | None
    against: float | None
    ratio: float | None  # of speeds, so that above 1 is always better
    target: float | None
    verdict: str


def judge(figures: Sequence[Figure]) -> list[Line]:
    """Of a figure that was measured twice, the later counts, and is set against the latest of the same card."""
    latest = {(figure.name, figure.side): figure for figure in figures}
    by_card = {(figure.name, figure.side, figure.device): figure.value for figure in figures}

    def line(target: Target) -> Line:
        if not (ours := latest.get((target.name, OURS))):
            return Line(target.name, "", None, None, None, target.least, "unmeasured")
        if isinstance(target.against, dict):
            against = next((value for card, value in target.against.items() if card in ours.device), None)
            lack = "no target for this device"
        else:
            against = by_card.get((*target.against, ours.device))
            lack = f"the other figure is {'of another card' if target.against in latest else 'unmeasured'}"
        if against is None:
            return Line(target.name, ours.unit, ours.value, None, None, target.least, lack)
        against += target.allowance
        ratio = ours.value / against if ours.unit.endswith("/s") else against / ours.value
        verdict = "" if target.least is None else "met" if ratio >= target.least else "MISSED"
        return Line(target.name, ours.unit, ours.value, against, ratio, target.least, verdict)

    return [line(target) for target in TARGETS]


def table(lines: list[Line]) -> str:
    def cell(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:,.{digits}f}"

    rows = [("Work", "jaxserve", "Against", "Unit", "Ratio", "Target", "")]
    for name, unit, ours, against, ratio, target, verdict in lines:
        rows.append((name, cell(ours, 2), cell(against, 2), unit, cell(ratio, 3), cell(target, 2), verdict))
    return "\n".join("{:38} {:>12} {:>12} {:8} {:>6} {:>6}  {}".format(*row).rstrip() for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--toy", action="store_true", help="the figures are a rehearsal's, so judge none")
    arguments = parser.parse_args()

    figures = [Figure(**json.loads(line)) for line in arguments.figures.read_text().splitlines()]
    lines, devices = judge(figures), sorted({figure.device for figure in figures})
    if arguments.toy:
        lines = [line if line.ours is None else line._replace(verdict="toy size") for line in lines]
    print(f"Device: {'; '.join(devices) or 'none'}\n{table(lines)}")
    if arguments.json:
        report = {"devices": devices, "rows": [line._asdict() for line in lines]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(any(line.verdict == "MISSED" for line in lines))


if __name__ == "__main__":
    sys.exit(main())
