"""Fair shares, goodput under overload and warm conversations, beside release 0b95fbc on the same loads.

    mkdir build/release && git archive 0b95fbc | tar -x -C build/release
    python -m scripts.bench.scheduling build/release h100       # or v6e; modelled, with Llama 3.1 8B
    python -m scripts.bench.scheduling build/release cpu        # live, with a small model, in about 5 minutes

Name some of the parts after the machine to run only those. Prints Markdown, and exits 1 if a target is missed.
"""

import argparse
import importlib
import math
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

import uvloop

from jaxserve import Client
from jaxserve.config.options import Options, flag
from jaxserve.core.messages import EngineOutputs, RequestSpec
from jaxserve.processing.model_config import any_config
from jaxserve.rpc.connection import Connection
from jaxserve.tools.bench.driver import Target, drive
from jaxserve.tools.bench.run import Run
from jaxserve.tools.bench.settings import DEFAULT_TIMEOUT, LoadSettings
from jaxserve.tools.bench.workload import Item, Workload, make_workload
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.machine import on_chip
from jaxserve.tools.sim.model_size import size_from_config
from jaxserve.tools.sim.simulation import simulate
from jaxserve.v1 import inference_pb2 as pb
from scripts.bench.configs import LLAMA_8B, SMALL, write_config
from scripts.bench.eviction_limits import lost_with_foresight, lost_without_foresight, pauses_of
from scripts.bench.policies import Targets, header, row
from scripts.bench.server import Server

type Runner = Callable[[Workload, float], Run]
# Starts the release or this checkout with some options. Tenants are called by their numbers.
type Starter = Callable[[bool, dict[str, Any]], Runner]

SIDES = {"Release": True, "Now": False}
NEW_OPTIONS = "tenant_weight", "target_ttft_ms"  # which the release does not have
KEYS = "1", "2", "3"
WEIGHTS = ("3=3",)


class Sizes(NamedTuple):
    """The loads for one kind of machine."""

    engine: dict[str, Any]
    flood: tuple[int, int, int]  # requests, prompt and output
    newcomer_at: float  # seconds, by which the flood has arrived
    reader: tuple[int, int, int]  # a tenant with long prompts
    writer: tuple[int, int, int]  # and one with long outputs
    traffic: LoadSettings
    burst: int  # requests of that traffic, from which the capacity is found
    traffic_seconds: float
    ttft_ms: float
    deadline: float  # seconds
    agents: LoadSettings
    pauses: tuple[str, ...]  # the target is for the first


CHIP = Sizes(
    engine={"max_model_len": 32768},
    flood=(2000, 512, 64),
    newcomer_at=0.5,
    reader=(1500, 1024, 32),
    writer=(4000, 128, 128),
    traffic=LoadSettings(input_len="lognormal:1000:0.6", output_len="lognormal:64:0.6"),
    burst=900,
    traffic_seconds=30,
    ttft_ms=1000,
    deadline=8,
    agents=LoadSettings(
        input_len="uniform:4000:8000", turns="uniform:10:20", turn_len="exponential:600", output_len="48"
    ),
    pauses=("exponential:1000", "exponential:60000", "uniform:50000:70000"),
)
CPU = Sizes(
    engine={"max_model_len": 1024, "max_num_seqs": 16, "max_num_batched_tokens": 128, "num_pages": 192},
    flood=(2000, 4, 22),
    newcomer_at=7,
    reader=(300, 48, 4),
    writer=(700, 8, 12),
    traffic=LoadSettings(input_len="lognormal:48:0.5", output_len="lognormal:12:0.5"),
    burst=400,
    traffic_seconds=9,
    ttft_ms=500,
    deadline=1.2,
    agents=LoadSettings(input_len="uniform:200:400", turns="uniform:8:14", turn_len="exponential:24", output_len="4"),
    pauses=("exponential:100",),
)
TOY = CPU._replace(flood=(60, 4, 4), reader=(20, 48, 4), writer=(40, 8, 12), traffic_seconds=0.5)
TOY = TOY._replace(newcomer_at=0.2, burst=20, agents=replace(CPU.agents, turns="2", num_prompts=4))


def _no_text(prompt: object) -> None:
    """Stands in for a tokenizer, which loads of random tokens never call."""


def burst(*groups: tuple[int, tuple[int, int, int], float]) -> Workload:
    """Returns requests from `(tenant, (count, prompt, output), time)`. The groups of one time arrive mixed evenly."""
    placed = [
        (time, index / count, Item(prompt, max(output // 2 + index % (output + 1), 1), None, 0, time, tenant))
        for tenant, (count, prompt, output), time in groups
        for index in range(count)
    ]
    return Workload(LoadSettings(), [item for *_, item in sorted(placed, key=lambda one: one[:2])])


def busy_share(run: Run, tenant: int) -> float:
    """Returns a tenant's share of the tokens computed, up to the time at which some tenant has none left waiting."""
    tenants = {one.tenant for one in run.timings}
    end = min(max(one.chunks[0] for one in run.completed if one.tenant == number) for number in tenants)
    tokens = dict.fromkeys(tenants, 0.0)
    for one in run.completed:
        if one.chunks[0] <= end:
            made = one.output_tokens * sum(time <= end for time in one.chunks) / len(one.chunks)
            tokens[one.tenant] += one.input_tokens - one.cached_tokens + made - 1
    return tokens[tenant] / sum(tokens.values())


def shares(start: Starter, sizes: Sizes) -> Targets:
    """One newcomer is sent on the flood's heels, while the front still takes that in, and one when it is queued."""
    single = 1, *sizes.flood[1:]
    flood = burst((1, sizes.flood, 0), (3, single, 1e-6), (2, single, sizes.newcomer_at))
    newcomers = "TTFT on a flood's heels, ms", "TTFT behind it, ms", "Queued then", "Starts before it"
    header("Shares", *newcomers, "Share at 1:1", "Share at 3:1", "Tokens a second")
    rates = {}
    for side, is_release in SIDES.items():
        run = start(is_release, sizes.engine | {"tenant_weight": WEIGHTS})
        *others, early, late = run(flood, flood.own_rate).timings
        even, weighted = (run(burst((one, sizes.reader, 0), (2, sizes.writer, 0)), math.inf) for one in (1, 3))
        queued = sum(late.sent < one.chunks[0] for one in others)
        passed = sum(late.sent < one.chunks[0] < late.chunks[0] for one in others)
        got = busy_share(even, 1), busy_share(weighted, 3)
        tokens = sum(one.input_tokens + one.output_tokens for one in even.completed + weighted.completed)
        rates[side] = tokens / (even.duration + weighted.duration)
        waits = [f"{1000 * (one.chunks[0] - one.sent):,.0f}" for one in (early, late)]
        row(side, *waits, queued, passed, *(f"{share:.1%}" for share in got), f"{rates[side]:,.0f}")
    # Those that had a slot when it came, or got one in the steps then in flight, still show their first token.
    yield "a newcomer waits for no queue", passed <= int(even.options["max_num_seqs"]) and queued > len(others) / 2
    yield (
        "two tenants are within 5% of their shares",
        all(abs(share - due) <= 0.05 * min(due, 1 - due) for share, due in zip(got, (0.5, 0.75), strict=True)),
    )
    yield "fair shares cost at most 2% of throughput", rates["Now"] >= 0.98 * rates["Release"]


def overload(start: Starter, sizes: Sizes, limit: str) -> Targets:
    """Finds the capacity from a burst, and then offers parts and multiples of it."""
    by_deadline = limit == "e2el"
    milliseconds = 1000 * sizes.deadline if by_deadline else sizes.ttft_ms

    def load(count: float, **settings: Any) -> Workload:
        return make_workload(replace(sizes.traffic, num_prompts=max(round(count), 2), **settings), context, _no_text)

    context = sizes.engine["max_model_len"]
    factors = 0.8, 1, 2
    header(f"Goodput with {limit} {milliseconds:g} ms", *(f"At {factor} of capacity" for factor in factors), "Of peak")
    goodputs: dict[str, list[float]] = {}
    capacity = 0.0
    for side, is_release in SIDES.items():
        run = start(is_release, sizes.engine | ({} if by_deadline else {"target_ttft_ms": milliseconds}))
        if is_release:
            flood = run(load(sizes.burst), math.inf)
            capacity = len(flood.completed) / flood.duration
        timeout = sizes.deadline if by_deadline else None
        rates = [factor * capacity for factor in factors]
        runs = [run(load(rate * sizes.traffic_seconds, timeout=timeout), rate) for rate in rates]
        goodputs[side] = [one.good({limit: milliseconds}) / one.duration for one in runs]
        refused = [fmean(timing.error == "RESOURCE_EXHAUSTED" for timing in one.timings) for one in runs]
        cells = [f"{good:.1f}, {share:.0%} refused" for good, share in zip(goodputs[side], refused, strict=True)]
        peak = max(map(max, goodputs.values())) or math.inf
        row(side, *cells, f"{goodputs[side][-1] / peak:.0%}")
    print(f"\nThe capacity is {capacity:.1f} requests a second.")
    yield f"goodput by {limit} at twice the capacity is over 90% of its peak", goodputs["Now"][-1] > 0.9 * peak


def new_tokens(workload: Workload) -> int:
    return sum(item.input_len + sum(turn.added_len for turn in item.later) for item in workload.items)


def print_limits(workloads: dict[str, Workload], pool_tokens: int) -> None:
    """The limits hold where no queue forms. With one, a scheduler can pass them by the order of its admissions."""
    header("Fewest prompt tokens with no queue, by pauses", "If no pause's end is known", "If all are known")
    for spelling, workload in workloads.items():
        pauses = pauses_of(workload)
        new = new_tokens(workload)
        blind = f"{new + lost_without_foresight(pauses, pool_tokens):,.0f}" if "exponential" in spelling else ""
        row(spelling, blind, f"{new + lost_with_foresight(pauses, pool_tokens):,}")


def conversations(start: Starter, sizes: Sizes) -> Targets:
    """So many conversations are open at once that their contexts, on average, add up to twice the pool."""
    context = sizes.engine["max_model_len"]
    sample = make_workload(replace(sizes.agents, num_prompts=500), context, _no_text).items
    mean_context = fmean((item.input_len + item.full_len) / 2 for item in sample)
    together = make_workload(
        LoadSettings(num_prompts=16, input_len="16", prefix_len=128, output_len="4"), context, _no_text
    )
    header("Conversations", "Pauses, ms", "Prompt tokens computed", "New tokens", "Seconds", "Longest TTFT, s")
    computed = {}
    workloads = {}
    for side, is_release in SIDES.items():
        run = start(is_release, sizes.engine)
        shared = run(together, math.inf)
        tokens = sum(one.input_tokens - one.cached_tokens for one in shared.completed)
        row(side, "16 at once, with one prefix", tokens, 128 + 16 * 16, "", "")
        pool_tokens = int(shared.options["num_pages"]) * int(shared.options["page_size"])
        count = round(2 * pool_tokens / mean_context)
        for pause in sizes.pauses:
            total = sizes.agents.num_prompts or 2 * count
            settings = replace(sizes.agents, num_prompts=total, max_concurrency=count, pause_ms=pause)
            workloads[pause] = make_workload(settings, context, _no_text)
            agents = run(workloads[pause], math.inf)
            computed[side, pause] = sum(one.input_tokens - one.cached_tokens for one in agents.completed)
            new = new_tokens(workloads[pause])
            longest = agents.by_request["ttft"].max() / 1000
            row(side, pause, f"{computed[side, pause]:,}", f"{new:,}", f"{agents.duration:.1f}", f"{longest:.1f}")
    print_limits(workloads, pool_tokens)
    ratios = {pause: computed["Now", pause] / computed["Release", pause] for pause in sizes.pauses}
    print(f"\n{count} are open at once. Now over release:", ", ".join(f"{ratio:.2f}" for ratio in ratios.values()))
    yield "conversations compute at most half the release's prompt tokens", ratios[sizes.pauses[0]] <= 0.5
    yield "a shared prefix is computed once", tokens == 128 + 16 * 16


PARTS: dict[str, Callable[[Starter, Sizes], Targets]] = {
    "conversations": conversations,  # first, while a live engine has learnt nothing from other loads
    "shares": shares,
    "ttft": lambda start, sizes: overload(start, sizes, "ttft"),
    "deadline": lambda start, sizes: overload(start, sizes, "e2el"),
}


def live(checkout: Path, model: Path, servers: ExitStack) -> Starter:
    """Parts share a server where their flags are the same, since a start takes long and an idle one costs nothing."""

    @cache
    def serve(source: Path, *flags: str) -> Runner:
        flags += "--load-format", "dummy", "--api-key", ",".join(KEYS), "--log-requests", "off"
        command = sys.executable, "-P", "-m", "jaxserve", "serve"
        env = os.environ | {"PYTHONPATH": str(source.resolve())}
        server = servers.enter_context(Server(model, *flags, command=command, env=env))
        with Client(server.address, api_key=KEYS[0]) as client:
            info = client.info()
        tenants = [Connection(server.address, key) for key in KEYS]

        def run(workload: Workload, rate: float) -> Run:
            timeout = workload.settings.timeout or DEFAULT_TIMEOUT
            target = Target("cpu", tenants[0], info, pb.SamplingParams(temperature=0), timeout, tenants)
            return uvloop.run(drive(target, workload, rate))

        return run

    def start(is_release: bool, options: dict[str, Any]) -> Runner:
        flags = []
        # Weights touch only the loads that have that tenant, so every server of this checkout may have them.
        for name, value in ({"tenant_weight": WEIGHTS} | options).items():
            if not (is_release and name in NEW_OPTIONS):
                flags += [flag(name), ",".join(value) if isinstance(value, tuple) else str(value)]
        return serve(checkout if is_release else Path.cwd(), *flags)

    return start


@cache
def import_release(checkout: Path) -> SimpleNamespace:
    """Imports the release's simulator beside this checkout's package, which has the same name."""

    def take_modules() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "jaxserve"}

    ours = take_modules()
    sys.path.insert(0, str(checkout))
    try:
        names = "sim.fleet", "core.messages", "core.options", "core.shapes"
        return SimpleNamespace(**{name.split(".")[1]: importlib.import_module(f"jaxserve.{name}") for name in names})
    finally:
        sys.path.remove(str(checkout))
        take_modules()
        sys.modules.update(ours)


class ReleaseFleet:
    """The release's engine and scheduler, with this checkout's sizes and step times, in the form of a `Fleet`."""

    no_room = 0

    def __init__(self, release: SimpleNamespace, subject: Modelled) -> None:
        ours = vars(subject.shapes) | {"budget": subject.shapes.max_num_batched_tokens}
        names = {entry.name for entry in fields(release.shapes.Shapes)}
        shapes = release.shapes.Shapes(**{name: value for name, value in ours.items() if name in names})
        self._messages = release.messages
        self._node = release.fleet.Node(release.fleet.Modelled("", release.options.Options(), shapes, subject.cost))
        self.nodes = self.decodes = [self._node]

    def submit(self, spec: RequestSpec, at: float) -> None:
        self._node.post(at, self._messages.RequestSpec(spec.id, spec.prompt, spec.max_total_tokens, salt=spec.tenant))

    def cancel(self, id: int, at: float) -> None:
        self._node.post(at, self._messages.Cancel(id))

    def step(self, node: Any) -> EngineOutputs:
        report = node.step()
        return EngineOutputs(report.events, report.stats, report.step)


def modelled(checkout: Path, chip: str) -> Starter:
    size = size_from_config(any_config(LLAMA_8B, "Llama 3.1 8B"), 2)

    def start(is_release: bool, options: dict[str, Any]) -> Runner:
        def run(workload: Workload, rate: float) -> Run:
            weights = options.get("tenant_weight", ()) if workload.tenants == len(KEYS) else ()
            subject = on_chip(
                chip, replace(Options(**options), tenant_weight=weights), CHIPS[chip], size, reserved=False
            )
            fleet: Any = ReleaseFleet(import_release(checkout), subject) if is_release else None
            return simulate(subject, workload, rate, fleet)

        return run

    return start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of 0b95fbc")
    parser.add_argument("machine", choices=["cpu", "toy", *CHIPS], help="toy rehearses cpu, and proves nothing")
    parser.add_argument("parts", nargs="*", choices=PARTS, help="(default: all)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        if arguments.machine in CHIPS:
            start, sizes = modelled(arguments.release, arguments.machine), CHIP
        else:
            start = live(arguments.release, write_config(folder, SMALL), servers)
            sizes = CPU if arguments.machine == "cpu" else TOY
        targets = [target for part in arguments.parts or PARTS for target in PARTS[part](start, sizes)]
    print("", *(f"- {'Met' if met else 'MISSED'}: {name}" for name, met in targets), sep="\n")
    return int(not all(met for _, met in targets))


if __name__ == "__main__":
    sys.exit(main())
