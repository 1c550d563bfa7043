"""Sizes an engine for a slice, with the server's own code. Virtual CPU devices stand in, since only shapes matter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from jaxserve.core.defaults import with_defaults
from jaxserve.core.errors import InvalidArgument
from jaxserve.core.model_spec import ModelSpec
from jaxserve.core.options import Options
from jaxserve.core.shapes import Shapes
from jaxserve.core.splits import Split, choose_split
from jaxserve.models.blueprint import Blueprint
from jaxserve.models.decoder import Decoder
from jaxserve.planning.slices import Slice, slices_of
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.sizing import FreeMemory, bytes_per_device
from jaxserve.runtime.startup import choose_blueprint, draft_blueprint, size_engine

USEFUL_CONTEXT = 2048  # a pool that holds less does not count as a fit


@dataclass(frozen=True)
class Fit:
    """Sizes are in bytes on each device."""

    specs: Sequence[ModelSpec]  # the model's, and perhaps a draft model's
    options: Options  # with every default
    split: Split
    shapes: Shapes
    weights: int
    caches: int  # the pool, recurrent states and slots

    def programs(self, devices: Sequence[jax.Device]) -> list[Programs]:
        return _programs(_blueprints(self.options, self.specs, devices), self.shapes)


def fit(specs: Sequence[ModelSpec], options: Options, target: Slice) -> Fit:
    """Raises `InvalidArgument` with the reason if it does not fit."""
    replicas = options.data_parallel_size
    if target.chips % replicas or (replicas > 1 and target.hosts > 1):
        raise InvalidArgument(f"--data-parallel-size {replicas} must divide the chips of a slice with one host")
    split = choose_split(specs[0], options, target.devices // replicas, all_of_them=target.hosts > 1)
    options = replace(options, tensor_parallel_size=split.tensor, context_parallel_size=split.context)
    options = with_defaults(options, target.platform)
    blueprints = _blueprints(replace(options, attention="xla"), specs, jax.devices("cpu"))
    weights = [bytes_per_device(Decoder(one)) for one in blueprints]
    shapes = size_engine(options, blueprints, weights, FreeMemory(target.device_bytes, target.device_bytes))
    if shapes.context < (wanted := options.max_model_len or min(specs[0].context, USEFUL_CONTEXT)):
        raise InvalidArgument(f"the KV pool holds a context of {shapes.context} tokens, and not {wanted}")
    programs = _programs(blueprints, shapes)
    caches = bytes_per_device([programs[0].slots, *(one.caches for one in programs)])
    return Fit(specs, options, split, shapes, sum(weights), caches)


def smallest_fit(specs: Sequence[ModelSpec], options: Options, generation: str) -> tuple[Slice, Split] | None:
    """With any split. Where tensor parallelism cannot widen, stripes add to the pool."""
    free = replace(options, tensor_parallel_size=None, context_parallel_size=None, data_parallel_size=1)
    for target in slices_of(generation):
        for stripes in None, 2, 4, 8:
            try:
                return target, fit(specs, replace(free, context_parallel_size=stripes), target).split
            except InvalidArgument:
                continue
    return None


def _blueprints(options: Options, specs: Sequence[ModelSpec], devices: Sequence[jax.Device]) -> list[Blueprint]:
    blueprint, options = choose_blueprint(options, specs[0], devices[: options.devices])
    return [blueprint, *(draft_blueprint(options, spec, blueprint) for spec in specs[1:])]


def _programs(blueprints: Sequence[Blueprint], shapes: Shapes) -> list[Programs]:
    return [Programs(one, shapes, blueprints[0].spec.vocab_size, processed_logprobs=False) for one in blueprints]
