"""Puts the step through the real compiler of a TPU or a GPU, for devices that are only described."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import stages

from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.blocks import cut_blocks, make_blocks
from jaxserve.runtime.compile.programs import Key, Programs
from jaxserve.runtime.startup.ops import kernels_of
from jaxserve.tools.plan import hlo
from jaxserve.tools.plan.devices import NO_GPU
from jaxserve.tools.plan.fit import Fit
from jaxserve.utils.errors import Error, brief


@dataclass(frozen=True)
class Compiled:
    kernels: dict[str, str]  # the backend of each op
    temporary: int  # bytes on each device, of the program that needs most
    collectives: dict[str, dict[str, int]]  # of a full step of decodes, and of prompt tokens
    launches_per_layer: dict[str, int] | None = None  # on a GPU; a TPU runs a whole program as one launch


def compile_step(fit: Fit, devices: Sequence[jax.Device]) -> Compiled:
    """One layer of each kind stands for all of that kind, since a whole model takes minutes."""
    programs, shapes = fit.programs(devices)[0], fit.shapes
    launches = launches_per_layer(programs) if devices[0].platform == "gpu" else None
    programs.blocks = cut_blocks(programs.model_context.spec, programs.model_context.layout, 1)
    ends = Key("sample", shapes.max_sampled_tokens)
    steps = {
        name: [Key("begin", tokens), *(Key("layers", tokens, block.variant) for block in programs.blocks), ends]
        for name, tokens in (
            ("decode", bucket_for(shapes.rows, shapes.token_buckets)),
            ("prefill", shapes.max_num_batched_tokens),
        )
    }
    compiled = _compile(programs, sorted({key for keys in steps.values() for key in keys}))
    found = {key: hlo.collectives(program) for key, program in compiled.items()}
    return Compiled(
        kernels_of(programs.model_context),
        max(program.memory_analysis().temp_size_in_bytes for program in compiled.values()),  # type: ignore[union-attr]
        {name: dict(sum((found[key] for key in keys), Counter())) for name, keys in steps.items()},
        launches,
    )


def launches_per_layer(programs: Programs) -> dict[str, int]:
    """For `decode`, the larger count of one decode and of a decode in every slot. For `prompt`, a full step's."""
    shapes = programs.shapes
    decodes = [bucket_for(rows, shapes.token_buckets) for rows in (1, shapes.rows)]
    added = added_launches(programs, sorted({*decodes, shapes.max_num_batched_tokens}))
    return {"decode": max(added[bucket] for bucket in decodes), "prompt": added[shapes.max_num_batched_tokens]}


def added_launches(programs: Programs, buckets: Sequence[int]) -> dict[int, int]:
    """For each bucket, the launches of three layers less those of two, for the kind of layer that adds the most.

    What all layers share, such as the rope's angles and the plan of attention, is in both programs. With one layer
    alone, XLA would fuse that differently.
    """
    model_context = programs.model_context
    kinds = model_context.spec.kinds
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    runs = [(layer,) * count for layer in firsts for count in (2, 3)]
    programs.blocks = make_blocks(model_context.spec, model_context.layout, runs)
    compiled = _compile(programs, [Key("layers", size, block.variant) for size in buckets for block in programs.blocks])

    def added(bucket: int) -> int:
        counts = [len(hlo.launches(compiled[Key("layers", bucket, block.variant)])) for block in programs.blocks]
        return max(three - two for two, three in zip(counts[::2], counts[1::2], strict=True))

    return {bucket: added(bucket) for bucket in buckets}


def _compile(programs: Programs, keys: list[Key]) -> dict[Key, stages.Compiled]:
    try:
        return programs.compile_afresh(keys, NO_GPU if programs.model_context.device.platform == "gpu" else None)
    except Exception as error:  # Pallas and XLA have no common base for theirs
        raise Error(f"the compiler refused the step: {brief(error, 400)}") from error
