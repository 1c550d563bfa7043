"""Turns options, a model and the machine's free memory into fixed shapes."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.core.defaults import RIDGE_TOKENS, make_shapes, swap_bytes
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import TENSOR, total_bytes
from jaxserve.runtime.compile.programs import SCORE_TILE
from jaxserve.runtime.devices import gather
from jaxserve.runtime.startup.draft_prices import with_draft_prices
from jaxserve.runtime.step.adapters import list_sites
from jaxserve.runtime.step.caches import cache_kinds, one_page, one_state
from jaxserve.utils.errors import InvalidArgument

logger = logging.getLogger(__name__)

LESS_LORA = "a lower --max-loras or --max-lora-rank, or fewer --lora-target-modules"


class FreeMemory(NamedTuple):
    """Counts the bytes on each device, before the weights load."""

    free: int
    total: int | None  # None on a CPU, whose memory belongs to other programs too
    host: float = math.inf  # the most that the swap space could have


def measure_memory(model_context: ModelContext) -> FreeMemory:
    """Returns the least that any host has, so that they all choose the same shapes."""
    stats = [device.memory_stats() for device in model_context.mesh.local_devices]
    host = free_host_memory()
    own = FreeMemory(host // len(stats), None)
    if all(stats):
        total = min(entry["bytes_limit"] for entry in stats)
        own = FreeMemory(total - max(entry["bytes_in_use"] for entry in stats), total)
    return FreeMemory(*min(gather(own[:2], model_context.mesh)))._replace(host=host)


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def wanted_context(options: Options, spec: ModelSpec) -> int:
    context = options.max_model_len or spec.context
    if not 2 <= context <= spec.context:
        raise InvalidArgument(f"--max-model-len must be from 2 to this model's {spec.context} positions, not {context}")
    return context


def choose_shapes(
    options: Options, models: Sequence[ModelContext], weights: Sequence[int], memory: FreeMemory
) -> Shapes:
    """Sizes the pool for a model and perhaps its draft model, whose `weights` take so many bytes on each device."""
    assert options.max_num_batched_tokens and options.page_size and options.memory_fraction
    model_context = models[0]
    weight_bytes = sum(weights)
    adapter_bytes = _adapter_bytes(model_context)
    budget = options.max_num_batched_tokens
    context = wanted_context(options, model_context.spec)
    page = [one_page(model, options.page_size) for model in models]
    state = one_state(model_context)
    windows = model_context.layout.windows
    page_bytes = bytes_per_device(page)
    host_page_bytes = total_bytes(page)
    _check_swap_space(options, host_page_bytes, memory.host)
    if state and options.num_pages is None:
        share = _share(options, memory, memory.free - weight_bytes - adapter_bytes)
        options = _fit_states(options, bytes_per_device(state), share)

    def shapes_with(pages: int) -> Shapes:
        return make_shapes(options, context, pages, host_page_bytes, windows, total_bytes(state))

    wanted = shapes_with(options.num_pages or context * len(windows))
    needed = weight_bytes + _workspace_bytes(wanted, model_context) + wanted.slots * bytes_per_device(state)
    needed += adapter_bytes + sum(_copied_bytes(wanted, model) for model in models)
    spare = memory.free - needed
    if spare < page_bytes:
        remedies = _remedies(options, model_context, weight_bytes, needed, memory.free)
        raise InvalidArgument(
            f"the weights and a step need {_gib(needed)} on each device, and {_gib(memory.free)} is free; use "
            f"{', or '.join(remedies)}"
        )

    pages = options.num_pages
    if pages is None:
        # The pool's shape is in the compile cache's key, so it must not follow every small change in free memory.
        pages = _round_down(int(_share(options, memory, spare) // page_bytes), bits=1 if memory.total is None else 6)
        pages = min(pages, wanted.slots * wanted.most_pages(context) * 2)  # full slots, and as much again to cache
        if pages < wanted.most_pages(2):
            smaller = f", or make the adapters' {_gib(adapter_bytes)} less with {LESS_LORA}" if adapter_bytes else ""
            raise InvalidArgument(
                f"--memory-fraction {options.memory_fraction} leaves no room for the KV pool; raise it{smaller}"
            )
    elif pages < (fewest := wanted.most_pages(2)):
        raise InvalidArgument(f"--num-pages {pages} is too few, since the shortest request takes {fewest}")
    elif pages * page_bytes > spare:
        raise InvalidArgument(
            f"--num-pages {pages} needs {_gib(pages * page_bytes)} on each device, and {_gib(spare)} is left after the "
            f"weights; use at most {spare // page_bytes}"
        )

    shapes = shapes_with(pages)
    logger.info("KV pool: %d pages of %d tokens, %s on each device", pages, wanted.page_size, _gib(pages * page_bytes))
    if shapes.context < context:
        message = "The context is cut from %d to %d tokens, which is what the KV pool holds"
        logger.warning(message, context, shapes.context)
    if shapes.max_num_batched_tokens > budget:
        message = "Without chunked prefill a step must hold any prompt, so its budget is %d tokens"
        logger.info(message, shapes.max_num_batched_tokens)
    if shapes.host_pages:
        logger.info("Swap space: %d pages, %s", shapes.host_pages, _gib(shapes.host_pages * host_page_bytes))
    return with_draft_prices(replace(shapes, ridge_tokens=RIDGE_TOKENS[model_context.device.platform]), models)


def _remedies(options: Options, model_context: ModelContext, weight_bytes: int, needed: int, free: int) -> list[str]:
    """Returns the ways to make room that could save enough. `plan` sizes each one exactly."""
    width = np.dtype(model_context.dtype).itemsize
    lacking = needed - free
    unquantized = weight_bytes if model_context.quantization == "none" else 0
    adapter_bytes = _adapter_bytes(model_context)
    step = "--max-num-batched-tokens" if options.chunked_prefill else "--max-model-len"
    savings = {
        "--dtype bfloat16": unquantized * (1 - 2 / width),
        "--quantization int8": unquantized * (1 - 1 / width),
        f"a lower {step} or --max-num-seqs": needed - weight_bytes - adapter_bytes,
        LESS_LORA: adapter_bytes,
    }
    return ["more devices", *(remedy for remedy, saved in savings.items() if saved > max(lacking, 0))]


def _adapter_bytes(model_context: ModelContext) -> int:
    """Returns the bytes of the banks, and of one adapter on its way into them."""
    return bytes_per_device([(site.layout.bank, site.layout.factors) for site in list_sites(model_context)])


def _share(options: Options, memory: FreeMemory, spare: int) -> float:
    """Returns how much of the `spare` bytes the caches may take."""
    assert options.memory_fraction
    fraction = options.memory_fraction
    return max(spare * fraction if memory.total is None else spare - memory.total * (1 - fraction), 0)


def _fit_states(options: Options, state_bytes: int, share: float) -> Options:
    """Cuts the slots until their recurrent states, with half a snapshot each, take at most half of `share`."""
    assert options.max_num_seqs
    slots = _round_down(max(int(share / 3 // state_bytes), 1), bits=2)
    if slots >= options.max_num_seqs:
        return options
    message = "--max-num-seqs is cut from %d to %d, since each request has a recurrent state of %s on each device"
    logger.warning(message, options.max_num_seqs, slots, _gib(state_bytes))
    return replace(options, max_num_seqs=slots)


def _copied_bytes(shapes: Shapes, model_context: ModelContext) -> int:
    """Returns the bytes of the state snapshots, and of what is on its way to or from the host."""
    kinds = zip(cache_kinds(model_context, shapes), (shapes.pages, shapes.slots), strict=True)
    counts = ((kind.device_capacity + min(kind.staging, kind.capacity, most), kind.item) for kind, most in kinds)
    return sum(count * bytes_per_device(item) for count, item in counts)


def _check_swap_space(options: Options, page_bytes: int, free: float) -> None:
    """Refuses a size that the host lacks. The space fills only as it is used, so that would crash under load."""
    if (wanted := swap_bytes(options)) > free:
        raise InvalidArgument(
            f"--swap-space is {_gib(wanted)}, and the host has {_gib(free)} free for each engine; lower it"
        )
    if options.preemption == "swap" and wanted < page_bytes:
        logger.warning("--swap-space holds no page of %d bytes, so preempted requests will recompute", page_bytes)


def _workspace_bytes(shapes: Shapes, model_context: ModelContext) -> int:
    """Estimates from above what a device holds besides weights and pool: slots, activations and logits."""
    spec = model_context.spec
    entries = shapes.pages_for(shapes.context) * len(shapes.windows)
    slots = shapes.slots * (10 * spec.vocab_size + 4 * shapes.context + 4 * entries)
    split = model_context.mesh.shape[TENSOR]
    experts = 0
    if spec.experts:
        one_expert = spec.experts.size * split**model_context.expert_parallel + spec.hidden_size * split
        experts = spec.experts.active * one_expert
    recurrent = (2 + spec.delta.by_channel) * sum(spec.delta.widths) if spec.delta else 0
    widest = max(*(kind.mlp_size for kind in spec.kinds), experts, recurrent)
    if spec.latent:  # whose folded queries are far wider than its heads
        widest = max(widest, spec.heads * (spec.head_dim + spec.latent.rank))
    embeddings = 2 * spec.layers * spec.layer_embedding_size
    activations = shapes.max_num_batched_tokens * 4 * (4 * widest // split + 16 * spec.hidden_size + embeddings)
    logits = max(shapes.max_sampled_tokens, SCORE_TILE) * 4 * spec.vocab_size * 8
    return slots + activations + logits


def _round_down(number: int, bits: int) -> int:
    """Keeps the leading `bits` binary digits."""
    spare_bits = max(number.bit_length() - bits, 0)
    return number >> spare_bits << spare_bits


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
