"""Turns options, a model and the machine's free memory into fixed shapes."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from jaxserve.core.defaults import make_shapes, swap_bytes
from jaxserve.core.errors import InvalidArgument
from jaxserve.core.options import Options
from jaxserve.core.shapes import Shapes
from jaxserve.models.layers import Blueprint
from jaxserve.models.sharding import total_bytes
from jaxserve.runtime.programs import SCORE_TILE, describe_page
from jaxserve.runtime.swap import staging_pages

logger = logging.getLogger(__name__)


class Memory(NamedTuple):
    """Bytes on each device, before the weights load."""

    free: int
    total: int | None  # None on a CPU, whose memory belongs to other programs too


def measure_memory(blueprint: Blueprint) -> Memory:
    stats = [device.memory_stats() for device in blueprint.mesh.local_devices]
    if all(stats):
        total = min(entry["bytes_limit"] for entry in stats)
        return Memory(total - max(entry["bytes_in_use"] for entry in stats), total)
    return Memory(free_host_memory() // len(stats), None)


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def choose_shapes(options: Options, blueprint: Blueprint, weight_bytes: int, memory: Memory) -> Shapes:
    """`options` has been through `with_defaults`."""
    assert options.max_num_batched_tokens and options.page_size and options.memory_fraction
    spec = blueprint.spec
    context = options.max_model_len or spec.context
    if not 2 <= context <= spec.context:
        raise InvalidArgument(f"--max-model-len must be from 2 to this model's {spec.context} positions, not {context}")
    page = describe_page(blueprint, options.page_size)
    page_bytes, host_page_bytes = bytes_per_device(page), total_bytes(page)
    _check_swap_space(options, host_page_bytes)
    wanted = make_shapes(options, context, options.num_pages or context, host_page_bytes)
    staging = min(staging_pages(page), wanted.host_pages, wanted.pages) * page_bytes
    needed = weight_bytes + _workspace_bytes(wanted, blueprint) + staging
    spare = memory.free - needed
    if spare < page_bytes:
        size = "--max-num-batched-tokens" if options.chunked_prefill else "--max-model-len"
        raise InvalidArgument(
            f"the weights and a step need {_gib(needed)} on each device, and {_gib(memory.free)} is free; use more "
            f"devices, bfloat16, or a lower {size} or --max-num-seqs"
        )

    pages = options.num_pages
    if pages is None:
        fraction = options.memory_fraction
        share = spare * fraction if memory.total is None else spare - memory.total * (1 - fraction)
        # The pool's shape is in the compile cache's key, so it must not follow every small change in free memory.
        pages = _round_down(int(share // page_bytes), bits=1 if memory.total is None else 6)
        pages = min(pages, wanted.slots * wanted.pages_for(context) * 2)  # full slots, and as much again to cache
        if pages * wanted.page_size < 2:
            raise InvalidArgument(f"--memory-fraction {fraction} leaves no room for the KV pool; raise it")
    elif pages * page_bytes > spare:
        raise InvalidArgument(
            f"--num-pages {pages} needs {_gib(pages * page_bytes)} on each device, and {_gib(spare)} is left after the "
            f"weights; use at most {spare // page_bytes}"
        )

    capacity = pages * wanted.page_size
    logger.info("KV pool: %d pages of %d tokens, %s on each device", pages, wanted.page_size, _gib(pages * page_bytes))
    if capacity < context:
        logger.warning("The context is cut from %d to %d tokens, which is what the KV pool holds", context, capacity)
    shapes = make_shapes(options, context, pages, host_page_bytes)
    if shapes.budget > options.max_num_batched_tokens:
        logger.info("Without chunked prefill a step must hold any prompt, so its budget is %d tokens", shapes.budget)
    if shapes.host_pages:
        logger.info("Swap space: %d pages, %s", shapes.host_pages, _gib(shapes.host_pages * host_page_bytes))
    return shapes


def _check_swap_space(options: Options, page_bytes: int) -> None:
    """It fills only as it is used, so a size that the host lacks would otherwise show as a crash under load."""
    if (wanted := swap_bytes(options)) > (free := free_host_memory()):
        raise InvalidArgument(f"--swap-space is {_gib(wanted)}, and the host has {_gib(free)} free; lower it")
    if options.preemption == "swap" and wanted < page_bytes:
        logger.warning("--swap-space holds no page of %d bytes, so preempted requests will recompute", page_bytes)


def _workspace_bytes(shapes: Shapes, blueprint: Blueprint) -> int:
    """An estimate from above of what a device holds besides weights and pool: slots, activations and logits."""
    spec = blueprint.spec
    slots = shapes.slots * (10 * spec.vocab_size + 4 * shapes.context + 4 * shapes.pages_for(shapes.context))
    activations = shapes.budget * 4 * (4 * spec.mlp_size // blueprint.mesh.size + 16 * spec.hidden_size)
    logits = max(shapes.rows, SCORE_TILE) * 4 * spec.vocab_size * 8
    return slots + activations + logits


def _round_down(number: int, bits: int) -> int:
    """Keep the leading `bits` binary digits."""
    spare_bits = max(number.bit_length() - bits, 0)
    return number >> spare_bits << spare_bits


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
