"""What to do about a model that does not fit. Each remedy has been sized before it is given, so each one works."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options, flag
from jaxserve.config.parallel import Split
from jaxserve.core.defaults import with_defaults
from jaxserve.tools.plan.fit import USEFUL_CONTEXT, Fit, fit
from jaxserve.tools.plan.slices import GPUS, TPUS, Slice, slices_of
from jaxserve.utils.errors import InvalidArgument

type Change = dict[str, Any]  # of options; None leaves one out

SMALL_STEP = {"max_num_batched_tokens": 512, "max_num_seqs": 32}
ANY_SPLIT: Change = {"tensor_parallel_size": None, "context_parallel_size": None, "data_parallel_size": 1}


def working_changes(specs: Sequence[ModelSpec], options: Options, target: Slice) -> list[Change]:
    """Returns each single change of options that makes the model fit, or else one minimal set of them."""

    def works(changes: Sequence[Change]) -> bool:
        return _try(specs, replace(options, **_merged(changes)), target) is not None

    changes = list(_changes(specs[0], options, target))
    if singles := [change for change in changes if works([change])]:
        return singles
    if not works(changes) and {"quantization": "int8"} in changes:  # four bits cost the most quality, so they come last
        changes[changes.index({"quantization": "int8"})] = {"quantization": "int4"}
    if not works(changes):
        return []
    for change in changes[::-1]:
        if works(fewer := [other for other in changes if other is not change]):
            changes = fewer
    return [_merged(changes)]


def _changes(spec: ModelSpec, options: Options, target: Slice) -> Iterator[Change]:
    """Yields the changes that might help, the least costly first."""
    for name, value in (ANY_SPLIT | {"num_pages": None}).items():
        if getattr(options, name) != value:
            yield {name: value}
    usual, filled = (with_defaults(one, target.platform) for one in (Options(), options))
    if (filled.memory_fraction or 0) < (usual.memory_fraction or 0):
        yield {"memory_fraction": None}
    if not options.chunked_prefill:
        yield {"chunked_prefill": True}
    if options.dtype == "float32":
        yield {"dtype": "bfloat16"}
    for name, value in SMALL_STEP.items():
        if getattr(filled, name) > value:
            yield {name: value}
    if (spec.quantization if options.quantization == "auto" else options.quantization) == "none":
        yield {"quantization": "int8"}
    if options.kv_cache_dtype == "auto":
        yield {"kv_cache_dtype": "int8"}
    if (options.max_model_len or 0) > USEFUL_CONTEXT:
        yield {"max_model_len": None}
    if options.draft_model or options.mtp:
        yield {"speculative": None}


def _merged(changes: Sequence[Change]) -> Change:
    return {name: value for change in changes for name, value in change.items()}


def _try(specs: Sequence[ModelSpec], options: Options, target: Slice) -> Fit | None:
    try:
        return fit(specs if options.speculative else specs[:1], options, target)
    except InvalidArgument:
        return None


def spell(change: Change) -> str:
    """Returns words such as "with --quantization int8 and without --num-pages"."""
    given = [flag(name) + f" {value}" * (value is not True) for name, value in change.items() if value is not None]
    dropped = [flag(name) for name, value in change.items() if value is None]
    parts = {"with": " ".join(given), "without": " or ".join(dropped)}
    return " and ".join(f"{word} {flags}" for word, flags in parts.items() if flags)


def smallest_fit(specs: Sequence[ModelSpec], options: Options, generation: str) -> tuple[Slice, Split] | None:
    """Returns the smallest slice that fits one replica, in any split. Context parallelism can add to the pool."""
    for target in slices_of(generation):
        for cp_size in None, 2, 4, 8:
            if fitted := _try(specs, replace(replace(options, **ANY_SPLIT), context_parallel_size=cp_size), target):
                return target, fitted.split
    return None


def smallest_elsewhere(specs: Sequence[ModelSpec], options: Options, target: Slice) -> list[tuple[Slice, Split]]:
    """Returns the smallest fit in each other generation of the same kind of chip that has one."""
    others = [name for name in (GPUS if target.platform == "gpu" else TPUS) if name != target.generation]
    return [found for name in others if (found := smallest_fit(specs, options, name))]


def smaller_pool(fitted: Fit, target: Slice, lacking: int) -> int | None:
    """Returns the most pages that free so many bytes and still hold the context, or None if none do."""
    whole_page = fitted.shapes.page_size * sum(size.kv_bytes * size.page_share for size in fitted.sizes)
    pages = fitted.shapes.pages - math.ceil(lacking * fitted.split.devices / whole_page)
    return pages if pages > 0 and _try(fitted.specs, replace(fitted.options, num_pages=pages), target) else None
