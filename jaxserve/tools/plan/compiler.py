"""Puts the step through the real compiler of a TPU or a GPU, for devices that are only described."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

import jax
from jax import stages

from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.programs import Program, Programs
from jaxserve.runtime.startup.ops import kernels_of
from jaxserve.runtime.step.samplers import SAMPLE
from jaxserve.tools.plan import hlo
from jaxserve.tools.plan.devices import NO_GPU
from jaxserve.tools.plan.fit import Fit
from jaxserve.utils.errors import Error, brief


@dataclass(frozen=True)
class CompiledStep:
    kernels: dict[str, str]  # the backend of each op
    temporary: int  # bytes on each device, of the program that needs most
    collectives: dict[str, dict[str, int]]  # in a full step of decodes, and in one of prompt tokens
    launches_per_layer: dict[str, int] | None = None  # on a GPU; a TPU runs a whole program as one launch


def compile_step(fit: Fit, devices: Sequence[jax.Device]) -> CompiledStep:
    """Compiles one layer of each kind, which stands for all of that kind, since a whole model takes minutes."""
    programs = fit.programs(devices)[0].layer_by_layer()
    shapes = fit.shapes
    launches = launches_per_layer(programs) if devices[0].platform == "gpu" else None
    forward = [programs.begin, *(programs.layers[block.variant] for block in programs.blocks)]
    sample = programs.samplers[SAMPLE], shapes.max_sampled_tokens
    buckets = {"decode": bucket_for(shapes.rows, shapes.token_buckets), "prefill": shapes.max_num_batched_tokens}
    steps = {name: [*((program, tokens) for program in forward), sample] for name, tokens in buckets.items()}
    compiled = _compile(programs, list(dict.fromkeys(key for keys in steps.values() for key in keys)))
    found = {key: hlo.collectives(program) for key, program in compiled.items()}
    return CompiledStep(
        kernels_of(programs.model_context),
        max(program.memory_analysis().temp_size_in_bytes for program in compiled.values()),  # type: ignore[union-attr]
        {name: dict(sum((found[key] for key in keys), Counter())) for name, keys in steps.items()},
        launches,
    )


def launches_per_layer(programs: Programs) -> dict[str, int]:
    """Counts a full step of prompt tokens, and the worse of one decode and of a decode in every slot."""
    shapes = programs.shapes
    decodes = [bucket_for(rows, shapes.token_buckets) for rows in (1, shapes.rows)]
    added = added_launches(programs, sorted({*decodes, shapes.max_num_batched_tokens}))
    return {"decode": max(added[bucket] for bucket in decodes), "prompt": added[shapes.max_num_batched_tokens]}


def added_launches(programs: Programs, buckets: Sequence[int]) -> dict[int, int]:
    """Returns for each bucket the launches of three layers less those of two, for the kind of layer that adds most.

    What all layers share, such as the rope's angles and the plan of attention, is in both programs. With one layer
    alone, XLA would fuse that differently. A launch that neither program repeats belongs to no layer: with a third
    user, XLA may move shared work into a launch of its own.
    """
    kinds = programs.model_context.spec.kinds
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    programs = programs.with_blocks([(layer,) * count for layer in firsts for count in (2, 3)])
    compiled = _compile(programs, [(program, bucket) for bucket in buckets for program in programs.layers])

    def added(bucket: int) -> int:
        counts = [_count_alike(compiled[programs.layers[block.variant], bucket]) for block in programs.blocks]
        return max(
            sum(three[launch] - two[launch] for launch, count in (two | three).items() if count > 1)
            for two, three in batched(counts, 2)
        )

    return {bucket: added(bucket) for bucket in buckets}


def _count_alike(program: stages.Compiled) -> Counter[tuple[str, str]]:
    """Counts launches by their result and their name, without the number that XLA gives each."""
    return Counter((launch.name.partition(".")[0], launch.result) for launch in hlo.launches(program))


def _compile(programs: Programs, keys: list[tuple[Program, int]]) -> dict[tuple[Program, int], stages.Compiled]:
    try:
        return programs.compile_afresh(keys, NO_GPU if programs.model_context.device.platform == "gpu" else None)
    except Exception as error:  # Pallas and XLA have no common base for theirs
        raise Error(f"the compiler refused the step: {brief(error, 400)}") from error
