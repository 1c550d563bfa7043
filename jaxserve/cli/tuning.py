"""`jaxserve simulate --tune` chooses the settings for a load, and prints the command that serves with them."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from jaxserve.cli.experiment import conduct
from jaxserve.cli.terminal import show
from jaxserve.config.options import Options, flag
from jaxserve.core.defaults import with_defaults
from jaxserve.tools.bench.results import spell_target
from jaxserve.tools.bench.run import Run, Subject
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Workload
from jaxserve.tools.sim.calibration import Calibration
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.placement import Placement, list_placements, spell_servers
from jaxserve.tools.sim.simulation import simulate
from jaxserve.tools.sim.tuner import BATCH_SIZES, BUDGETS, Setting, Space, Trial, Tuner, judge
from jaxserve.utils.errors import InvalidArgument

logger = logging.getLogger(__name__)

# A calibration's latencies are about this far off, so a setting that only just keeps the limits is a poor bet.
CALIBRATION_ERROR = 0.1
# Of the default batch size and budget, for each start. Small sizes suit tight limits, and fit in little memory.
DIVISORS = (1, 1), (1, 4), (8, 8)
_REMEDIES = {
    "ttft": "Add chips or lower the rate. To serve some requests in time and refuse the rest, set --target-ttft-ms.",
    "tpot": "Try more chips, --quantization or --speculative.",
    "e2el": "Add chips, lower the rate, or try --quantization or --speculative.",
}


class Hardware(NamedTuple):
    """A model on some kind of chip, as `simulate` has been told of it."""

    title: str
    options: Options  # as they are modelled
    build: Callable[[str, Options, bool], Modelled]  # from a label, options, and whether memory is reserved
    platform: str
    served: Options  # as `serve` should get them
    chip_devices: int = 1  # that JAX sees in a chip
    calibration: Calibration | None = None


def check_tuning(arguments: Namespace, load: LoadSettings) -> None:
    if not arguments.tune:
        if arguments.num_chips:
            raise InvalidArgument("--num-chips needs --tune")
        return
    if not load.goodput:
        raise InvalidArgument("--tune needs limits, such as --goodput ttft:500 tpot:50")
    if arguments.compare is not None or arguments.split or load.find_rate:
        remedy = "leave out --compare, --split and --find-rate"
        raise InvalidArgument(f"--tune makes its own comparison at the load's rate, so {remedy}")
    if len(load.request_rate) > 1:
        raise InvalidArgument("--tune chooses for one load, so give one --request-rate")


def tune(arguments: Namespace, hardware: Hardware, asked: Options, make_load: Callable[[int], Workload]) -> None:
    """`asked` has the options that the user gave, which stay. `make_load` draws the requests that fit a context."""
    space = _space(arguments, hardware, asked)
    starts = _starts(hardware, space)
    build = cache(partial(_build, arguments, hardware))
    firsts = [start._replace(placement=placement) for placement in space.placements for start in starts]
    contexts = [engine.shapes.context for engine in map(build, firsts) if isinstance(engine, Modelled)]
    if not contexts:
        raise InvalidArgument(f"no setting fits these chips (--num-chips), not even {build(starts[-1])}")
    workload = make_load(max(contexts))
    load = workload.settings
    (rate,) = load.request_rate or [workload.own_rate]
    context = max(hardware.options.max_model_len or 0, *(item.full_len for item in workload.items))

    def run(setting: Setting) -> Run | None:
        engine = build(setting)
        if isinstance(engine, Modelled) and engine.shapes.context >= context:
            return simulate(engine, workload, rate)
        return None

    def evaluate(setting: Setting) -> Trial | None:
        if (made := run(setting)) is None:
            return None
        trial = judge(setting, made, load, CALIBRATION_ERROR if hardware.calibration else 0)
        logger.info("%s: %.1f%% within the limits", made.label, 100 * trial.attainment)
        return trial

    tuner = Tuner(space, evaluate)
    if (best := tuner.search(starts)) is None:
        raise InvalidArgument(f"no setting has a KV pool for {context} tokens; lower --max-model-len, or add chips")
    trials = list(filter(None, tuner.trials.values()))
    untuned = (starts[0]._replace(placement=placement) for placement in space.placements)
    usual = next((setting for setting in untuned if tuner.trials[setting]), None)
    chosen = run(best.setting)
    assert chosen
    commands = _commands(hardware, best, int(chosen.options["max_num_seqs"]))
    chosen.facts |= {"commands": commands, "trials": list(map(_describe, trials))}
    columns = {"untuned": usual and run(usual), "tuned": chosen}
    runs = [replace(one, label=label) for label, one in columns.items() if one]
    conduct(arguments, hardware.title, workload, [Subject(one.label, {rate: one}.__getitem__) for one in runs])
    show("\n".join(["", *_verdict(best, chosen, load, len(trials)), *_caveats(hardware, best, asked), *commands, ""]))
    if not best.meets:
        sys.exit(1)


def _space(arguments: Namespace, hardware: Hardware, asked: Options) -> Space:
    """A calibration knows neither the times nor the memory of sizes above its server's, so those are left out."""
    calibration = hardware.calibration
    usual = with_defaults(hardware.options, hardware.platform)

    def sizes(name: str, ladder: Sequence[int]) -> list[int]:
        own = getattr(usual, name)
        if getattr(asked, name):
            return [own]
        return sorted({own, *(size for size in ladder if size < own or not calibration)})

    preemption: list[str] = [usual.preemption]
    if getattr(arguments, "option.preemption") is None and asked.preemption == Options.preemption:
        swaps = usual.swap_space and (calibration is None or calibration.swapped)
        preemption = ["recompute", "swap"] if swaps else ["recompute"]
    budgets = sizes("max_num_batched_tokens", BUDGETS)
    return Space(_placements(arguments, hardware), sizes("max_num_seqs", BATCH_SIZES), budgets, preemption)


def _placements(arguments: Namespace, hardware: Hardware) -> list[Placement]:
    options = hardware.options
    ranks = options.context_parallel_size or 1
    own_chips = -(-options.devices // hardware.chip_devices)
    replicas = options.data_parallel_size
    if not arguments.num_chips:
        return [Placement(own_chips, replicas)]
    if hardware.platform == "cpu":
        raise InvalidArgument("engines on a CPU share its cores, which is not modelled; leave out --num-chips")
    fixed = options.tensor_parallel_size or hardware.calibration
    placements = [
        one
        for one in list_placements(arguments.num_chips, hardware.platform)
        if (one.chips == own_chips if fixed else one.chips * hardware.chip_devices % ranks == 0)
        and (replicas == 1 or (one.decodes == replicas and not one.prefills))
        and (options.swap_space or not one.prefills)
    ]
    if not placements:
        raise InvalidArgument(f"--num-chips {arguments.num_chips} does not suit the parallel sizes; change one of them")
    return placements


def _starts(hardware: Hardware, space: Space) -> list[Setting]:
    """Returns the untuned setting, and then smaller ones."""
    usual = with_defaults(hardware.options, hardware.platform)
    preemption = usual.preemption if usual.preemption in space.preemption else space.preemption[0]

    def size(name: str, divisor: int) -> int:
        sizes: Sequence[int] = getattr(space, name)
        return max((one for one in sizes if one * divisor <= getattr(usual, name)), default=sizes[0])

    return [
        Setting(space.placements[0], size("max_num_seqs", seqs), size("max_num_batched_tokens", budget), preemption)
        for seqs, budget in DIVISORS
    ]


def _applied(options: Options, hardware: Hardware, setting: Setting) -> Options:
    sizes = setting._asdict()
    placement = sizes.pop("placement")
    devices = placement.chips * hardware.chip_devices
    tensor = options.tensor_parallel_size or devices // (options.context_parallel_size or 1)
    return replace(options, **sizes, tensor_parallel_size=tensor, data_parallel_size=placement.decodes)


def _build(arguments: Namespace, hardware: Hardware, setting: Setting) -> Modelled | InvalidArgument:
    """Returns the engines, or why they cannot start."""
    _, decodes, prefills = setting.placement
    options = replace(_applied(hardware.options, hardware, setting), role="decode" if prefills else "both")
    label = f"max-num-seqs={setting.max_num_seqs},max-num-batched-tokens={setting.max_num_batched_tokens}"
    label += f",{setting.preemption},tensor-parallel-size={options.tensor_parallel_size} {prefills}:{decodes}"
    try:
        engine = hardware.build(label, options, False)
    except InvalidArgument as error:
        return InvalidArgument(f"{label}: {str(error).removeprefix(f'{label}: ')}")
    return replace(engine, prefills=prefills, acceptance=arguments.draft_acceptance, link_gb=arguments.handoff_gb)


def _commands(hardware: Hardware, best: Trial, slots: int) -> list[str]:
    """Returns none for a setting that serves nothing in time. Recurrent states may have cut its `slots`."""
    options = _applied(hardware.served, hardware, best.setting._replace(max_num_seqs=slots))
    return spell_servers(options, best.setting.placement, hardware.platform) if best.attainment else []


def _describe(trial: Trial) -> dict[str, object]:
    figures = {"request_goodput": trial.goodput, "attainment": trial.attainment}
    return trial.setting._asdict() | {"placement": trial.setting.placement._asdict()} | figures


def _verdict(best: Trial, run: Run, load: LoadSettings, tried: int) -> list[str]:
    if best.meets:
        return [f"Of {tried} settings tried, this has the best goodput that keeps {spell_target(load)}."]
    misses = {name: len(run.completed) - run.good({name: limit}) for name, limit in load.goodput.items()}
    worst = max(misses, key=misses.__getitem__)
    cause = f"most often misses {worst.upper()}. {_REMEDIES[worst]}"
    if len(run.timings) - len(run.completed) > misses[worst]:
        cause = "most of the others are refused or time out. Add chips, or lower the rate."
    none = f"None of the {tried} settings tried keeps {spell_target(load)}."
    return [none, f"The best keeps {best.attainment:.1%}, and {cause}"]


def _caveats(hardware: Hardware, best: Trial, asked: Options) -> list[str]:
    return [
        f"No {flag(name)} above the measured server's was tried. To try one, calibrate on a server that has it."
        for name in ("max_num_seqs", "max_num_batched_tokens")
        if hardware.calibration
        and not getattr(asked, name)
        and getattr(best.setting, name) == getattr(hardware.options, name)
        and (name != "max_num_seqs" or best.peak_batch == best.setting.max_num_seqs)
    ]
