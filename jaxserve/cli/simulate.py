"""`jaxserve simulate` runs the scheduler on a modelled chip."""

import logging
from argparse import Namespace
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from jaxserve.cli.experiment import conduct, load_settings
from jaxserve.cli.load_flags import USUAL, parse_policy
from jaxserve.cli.parser import given_model_options
from jaxserve.cli.tuning import Hardware, check_tuning, tune
from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options, flag
from jaxserve.config.sources import load_options, with_values
from jaxserve.core.defaults import idle_options
from jaxserve.core.params import Prompt, check_prompt
from jaxserve.hub.repository import Repository
from jaxserve.processing.model_config import any_config, read_drafters, read_spec
from jaxserve.processing.served_model import open_tokenizer
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.tools.bench.run import Subject, unique_labels
from jaxserve.tools.bench.workload import Workload, make_workload
from jaxserve.tools.records import located
from jaxserve.tools.sim.calibration import read_calibration
from jaxserve.tools.sim.chips import CHIPS, DEFAULT_CHIP
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.machine import as_measured, as_served, on_chip
from jaxserve.tools.sim.model_size import ModelSize, number_bytes, size_from_config, size_from_figures
from jaxserve.tools.sim.simulation import simulate
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_json_object, user_path

logger = logging.getLogger(__name__)

CHIP_FIGURES = "tflops", "bandwidth_tb", "memory_gb", "host_link_gb"
MEASURED: tuple[str, ...] = "model", "dtype", "quantization", "kv_cache_dtype", "memory_fraction"
MEASURED += "tensor_parallel_size", "context_parallel_size", "expert_parallel", "batch_invariant"
CONTEXT = 4096  # of a model that is given by its figures alone


def run(arguments: Namespace) -> None:
    settings, given = load_settings(arguments), given_model_options(arguments)
    check_tuning(arguments, settings)
    hardware = (_calibrated if arguments.calibrate else _roofline)(arguments, given)
    options = hardware.options

    def make_load(context: int) -> Workload:
        return make_workload(settings, context, partial(_encode, options, context))

    if arguments.tune:
        tune(arguments, hardware, load_options(given, serving=True), make_load)
        return
    variants: list[tuple[str, Options, bool]] = [(options.batching, options, False)]
    if arguments.compare is not None:
        spellings = arguments.compare or USUAL
        variants = [
            (label, with_values(options, values, "--compare"), reserved)
            for label, (values, reserved) in zip(unique_labels(spellings), map(parse_policy, spellings), strict=True)
        ]
    engines = []
    for (label, own, reserved), split in product(variants, dict.fromkeys(arguments.split or [None])):
        prefills, decodes = split or (0, 1)
        if split:
            label = f"{label} " * (arguments.compare is not None) + f"{prefills}:{decodes}"
        replicas = own.data_parallel_size
        own = replace(own, data_parallel_size=decodes * replicas, role="decode" if prefills else "both")
        engine = hardware.build(label, own, reserved)
        more = {"acceptance": arguments.draft_acceptance, "link_gb": arguments.handoff_gb}
        engines.append(replace(engine, prefills=prefills * replicas, **more))
    for engine in engines:
        for warning in idle_options(replace(engine.options, role="decode") if arguments.split else engine.options):
            logger.warning("%s: %s", engine.label, warning)
    workload = make_load(min(engine.shapes.context for engine in engines))
    subjects = [Subject(engine.label, partial(simulate, engine, workload)) for engine in engines]
    conduct(arguments, hardware.title, workload, subjects)


def _roofline(arguments: Namespace, given: dict[str, Any]) -> Hardware:
    options, name = load_options(given, serving=True), arguments.chip or DEFAULT_CHIP
    figures = {figure: value for figure in CHIP_FIGURES if (value := getattr(arguments, figure))}
    chip = CHIPS[name]._replace(**figures)
    served = replace(options, model="MODEL") if arguments.weights_gb else options
    if "memory_gb" in figures:
        options = replace(options, memory_fraction=options.memory_fraction or 1)
    if bool(arguments.weights_gb) != bool(arguments.kv_mib) or (arguments.weights_gb and "model" in given):
        raise InvalidArgument("give either MODEL, or both --weights-gb and --kv-mib")

    @cache
    def spec(model: str) -> ModelSpec | None:
        """Returns what `plan` reads, or None for a model that jaxserve cannot serve."""
        if arguments.weights_gb and model == options.model:
            return None
        try:
            return read_spec(model, options)
        except InvalidArgument as error:
            estimate(model, number_bytes(options))  # which raises too if the config is absent or makes no sense
            logger.warning("The size of %s is only an estimate, since jaxserve cannot serve it: %s", model, error)
            return None

    @cache
    def estimate(model: str, width: int) -> ModelSize:
        if arguments.weights_gb and model == options.model:
            return size_from_figures(arguments.weights_gb * 1e9, arguments.kv_mib * 2**20, CONTEXT, width)
        file = (
            user_path(model) if user_path(model).is_file() else _repository(model, options).base.folder / "config.json"
        )
        return size_from_config(any_config(read_json_object(file), model), width)

    def build(label: str, own: Options, reserved: bool) -> Modelled:
        models = [model for model in (own.model, own.draft_model) if model]
        if (target := spec(own.model)) is None:
            if own.mtp:
                raise InvalidArgument("--speculative mtp can be modelled only for a model that jaxserve serves")
            held = [estimate(model, number_bytes(own)).stored_as(own) for model in models]
            return on_chip(label, own, chip, *held, reserved=reserved)

        from jaxserve.tools.plan.fit import fit_on_chips, stay_off_accelerators  # JAX is slow to import

        stay_off_accelerators()
        with located(label):
            fitted = fit_on_chips([target, *read_drafters(own, target)], own, chip)
        return as_served(label, fitted.options, chip, fitted.shapes, fitted.sizes, reserved=reserved)

    model = f"{arguments.weights_gb:g} GB of weights" if arguments.weights_gb else options.model
    devices = f"{options.devices} devices of " if options.devices > 1 else ""
    devices = f"{arguments.num_chips} x " if arguments.num_chips else devices
    peaks = f"{chip.tflops:g} TFLOP/s, {chip.bandwidth_tb:g} TB/s and {chip.memory_gb:.4g} GB"
    title = f"Modelled by roofline: {model} on {devices}{'a chip' if figures else name} with {peaks}"
    return Hardware(title, options, build, chip.platform, served, chip.devices)


def _calibrated(arguments: Namespace, given: dict[str, Any]) -> Hardware:
    for name in "chip", *CHIP_FIGURES, "weights_gb", "kv_mib":
        if getattr(arguments, name):
            raise InvalidArgument(f"{flag(name)} has no effect with --calibrate, which has the measured times")
    calibration = read_calibration(arguments.calibrate)
    server = calibration.server
    own = {"model": server.model} | {name: value for name, value in server.options.items() if name != "num_pages"}
    measured = with_values(Options(), own, arguments.calibrate)
    tensor = max(server.devices // (measured.context_parallel_size or 1), 1)
    measured = replace(measured, tensor_parallel_size=tensor)

    def build(label: str, options: Options, reserved: bool) -> Modelled:
        for name in MEASURED:
            if getattr(options, name) != getattr(measured, name):
                raise InvalidArgument(f"{flag(name)} cannot change under --calibrate; measure that server in its place")
        if options.draft_model or options.mtp:
            raise InvalidArgument("--calibrate cannot model a draft model; leave it out, or use --speculative ngram")
        return as_measured(label, options, calibration, reserved=reserved)

    title = f"Modelled from measured steps: {server.model} on {server.platform}"
    options = load_options(given, serving=True, base=measured)
    served = replace(options, num_pages=calibration.pages(options))
    return Hardware(title, options, build, server.platform, served, calibration=calibration)


def _repository(name: str, options: Options) -> Repository:
    return Repository(name, options.revision, options.download_dir)


@cache
def _tokenizer(options: Options) -> Tokenizer:
    folder = options.tokenizer or (None if user_path(options.model).is_file() else options.model)
    if not folder or not (tokenizer := open_tokenizer(_repository(folder, options), options)):
        raise InvalidArgument(f"--dataset has text, and {options.model} has no tokenizer; give --tokenizer")
    return tokenizer


def _encode(options: Options, context: int, prompt: Prompt) -> list[int] | None:
    checked = check_prompt(prompt)
    return checked if isinstance(checked, list) else _tokenizer(options).encode(checked, context)
