"""Sizes an engine with the server's own code, for `plan`, `simulate` and `scripts/tpu-vm` alike.

Only shapes matter, so one CPU device stands in for every device.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split, choose_split, with_split
from jaxserve.core.defaults import RIDGE_TOKENS, with_defaults
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.draft_head import build_model
from jaxserve.runtime.compile.head_programs import make_programs
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.sizing import FreeMemory, bytes_per_device, choose_shapes
from jaxserve.runtime.startup.start import choose_model_context, draft_model_context, tapped_for
from jaxserve.tools.plan.counting import count_model
from jaxserve.tools.plan.slices import Slice
from jaxserve.tools.sim.chips import Chip
from jaxserve.tools.sim.model_size import ModelSize
from jaxserve.utils.errors import InvalidArgument

USEFUL_CONTEXT = 2048  # a pool that holds less does not count as a fit


@dataclass(frozen=True)
class Fit:
    """An engine that fits its devices. Sizes are in bytes on each device."""

    specs: Sequence[ModelSpec]  # the model's, and perhaps a draft model's
    options: Options  # with every default
    split: Split
    shapes: Shapes
    weights: int
    caches: int  # the pool, recurrent states, slots and adapters
    sizes: Sequence[ModelSize]  # one for each of `specs`, over all devices

    def programs(self, devices: Sequence[jax.Device]) -> list[Programs]:
        with _quiet():
            return _programs(_model_contexts(self.options, self.specs, devices), self.shapes)


def stay_off_accelerators() -> None:
    """Keeps JAX on the CPU. A command calls this first, so that it can run beside a server."""
    jax.config.update("jax_platforms", "cpu")


def fit(specs: Sequence[ModelSpec], options: Options, target: Slice) -> Fit:
    """Sizes an engine for the target. Raises `InvalidArgument` with the reason if it does not fit."""
    replicas = options.data_parallel_size
    if target.chips % replicas or (replicas > 1 and target.hosts > 1):
        raise InvalidArgument(f"--data-parallel-size {replicas} must divide the chips of a slice with one host")
    split = choose_split(specs[0], options, target.devices // replicas, all_of_them=target.hosts > 1)
    fitted = _size(specs, options, split, target.platform, target.device_bytes)
    if (context := fitted.shapes.context) < (wanted := options.max_model_len or min(specs[0].context, USEFUL_CONTEXT)):
        raise InvalidArgument(f"the KV pool holds a context of {context} tokens, and not {wanted}")
    return fitted


def fit_on_chips(specs: Sequence[ModelSpec], options: Options, chip: Chip) -> Fit:
    """Sizes an engine for as many of these chips as the options ask for, and by default for one."""
    devices = (options.tensor_parallel_size or chip.devices) * (options.context_parallel_size or 1)
    return _size(specs, options, choose_split(specs[0], options, devices), chip.platform, chip.device_bytes)


def _size(specs: Sequence[ModelSpec], options: Options, split: Split, platform: str, device_bytes: int) -> Fit:
    options = with_defaults(with_split(options, specs[0], split, platform), platform)
    with _quiet():
        stand_ins = jax.devices("cpu")[:1] * split.devices
        model_contexts = _model_contexts(replace(options, attention="xla"), specs, stand_ins)
        model_contexts = [one.with_kernels(platform=platform) for one in model_contexts]  # which may pad a pool
        models = list(map(build_model, model_contexts))
        weights = list(map(bytes_per_device, models))
        shapes = choose_shapes(options, model_contexts, weights, FreeMemory(device_bytes, device_bytes))
    shapes = replace(shapes, ridge_tokens=RIDGE_TOKENS[platform])  # and not that of the CPU which stands in
    programs = _programs(model_contexts, shapes)
    banks = [site.layout.bank for group in programs[0].bank_groups for site in group.sites]
    caches = bytes_per_device([programs[0].slots, banks, *(one.caches for one in programs)])
    sizes = [count_model(model, one, shapes.page_size) for model, one in zip(models, model_contexts, strict=True)]
    return Fit(specs, options, split, shapes, sum(weights), caches, sizes)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the server's code, which would speak of each engine that is tried as if it ran."""
    logger = logging.getLogger("jaxserve.runtime")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)


def _model_contexts(options: Options, specs: Sequence[ModelSpec], devices: Sequence[jax.Device]) -> list[ModelContext]:
    model_context, options = choose_model_context(options, specs[0], devices[: options.devices])
    model_context = tapped_for(specs[-1], model_context)
    return [model_context, *(draft_model_context(options, spec, model_context) for spec in specs[1:])]


def _programs(model_contexts: Sequence[ModelContext], shapes: Shapes) -> list[Programs]:
    vocab_size = model_contexts[0].spec.vocab_size
    return [make_programs(one, shapes, vocab_size, processed_logprobs=False) for one in model_contexts]
