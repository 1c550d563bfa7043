"""What `plan` says of a model that fits."""

from typing import Any

from jaxserve.tools.bench.table import align
from jaxserve.tools.plan.compiler import CompiledStep
from jaxserve.tools.plan.fit import USEFUL_CONTEXT, Fit
from jaxserve.tools.plan.slices import Slice
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.roofline import Roofline


def figures(fit: Fit, target: Slice, compiled: CompiledStep | None) -> dict[str, Any]:
    """Returns the figures of one engine. Sizes are in bytes on each device."""
    shapes = fit.shapes
    chip = CHIPS[target.generation]
    length = fit.options.max_model_len or min(shapes.context, USEFUL_CONTEXT)
    batch = min(sequences := shapes.pages // shapes.most_pages(length), shapes.rows)
    seconds = Roofline(chip.for_engine(fit.options), fit.sizes[0], shapes.page_size, cp_size=fit.split.context).seconds
    budget = shapes.max_num_batched_tokens
    chunks = [(start, min(budget, length - start)) for start in range(0, length, budget)]
    return {
        "tensor_parallel_size": fit.split.tensor,
        "context_parallel_size": fit.split.context,
        "compiled": compiled is not None,
        "attention": compiled and compiled.kernels["attention"],
        "kernels": compiled and compiled.kernels,
        "device_bytes": target.device_bytes,
        "weight_bytes": fit.weights,
        "cache_bytes": fit.caches,
        "temporary_bytes": compiled and compiled.temporary,
        "pages": shapes.pages,
        "page_size": shapes.page_size,
        "max_model_len": shapes.context,
        "sequence_length": length,
        "sequences": sequences,
        "collectives": compiled and compiled.collectives,
        "launches_per_layer": compiled and compiled.launches_per_layer,
        "decode_batch": batch,
        "modelled_one_stream_tokens_per_s": 1 / seconds(shapes.work([length - 1])),
        "modelled_decode_tokens_per_s": batch / seconds(shapes.work([length - 1] * batch)),
        "modelled_prefill_tokens_per_s": length / sum(seconds(shapes.work([], [chunk])) for chunk in chunks),
    }


def table(found: dict[str, Any], target: Slice) -> str:
    unit = "a chip" if target.devices == target.chips else "a device (two a chip)"
    length = found["sequence_length"]
    sizes = {"Memory": "device", "  weights": "weight", "  KV pool and slots": "cache", "  a step's own": "temporary"}
    rows = [
        [f"{title} {unit}, GiB" if name == "device" else title, f"{size / 2**30:.2f}"]
        for title, name in sizes.items()
        if (size := found[f"{name}_bytes"]) is not None
    ]
    counts = {
        f"Pages of {found['page_size']} tokens": "pages",
        "Longest context": "max_model_len",
        f"Sequences of {length:,} tokens": "sequences",
        "Modelled decode, one stream, tokens/s": "modelled_one_stream_tokens_per_s",
        f"Modelled decode, {found['decode_batch']} streams, tokens/s": "modelled_decode_tokens_per_s",
        "Modelled prefill, tokens/s": "modelled_prefill_tokens_per_s",
    }
    rows += [[title, f"{found[name]:,.0f}"] for title, name in counts.items()]
    lines = [align(rows)]
    for step, collectives in (found["collectives"] or {}).items():
        listed = ", ".join(f"{count} {name}" for name, count in collectives.items())
        lines.append(f"Collectives in a {step} step: {listed or 'none'}")
    if launches := found["launches_per_layer"]:
        lines.append(f"Launches per layer: {launches['decode']} in a decode step, {launches['prompt']} with a prompt")
    checked = f"Compiled with {found['attention']} attention" if found["compiled"] else "Not compiled"
    return "\n".join([*lines, f"{checked}. Speeds are a roofline's upper bounds, in which collectives are free."])
