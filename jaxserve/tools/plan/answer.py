"""Says whether a model fits a slice or a host's GPUs, with its figures if so, and with remedies if not."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split, check_split
from jaxserve.runtime.startup.sizing import wanted_context
from jaxserve.tools.bench.table import align
from jaxserve.tools.plan import compiler, devices, remedies
from jaxserve.tools.plan.fit import USEFUL_CONTEXT, Fit, fit
from jaxserve.tools.plan.slices import Slice
from jaxserve.tools.serve_command import spell_serve
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.roofline import Roofline
from jaxserve.utils.errors import InvalidArgument


class Answer(NamedTuple):
    text: str
    facts: dict[str, Any]


def answer(specs: Sequence[ModelSpec], options: Options, target: Slice, *, compiling: bool) -> Answer:
    """Plans a model and perhaps a draft model, given their `specs`. Raises only for a mistake no slice would mend."""
    check_split(specs[0], options)
    wanted_context(options, specs[0])
    facts: dict[str, Any] = {"model": options.model, target.platform: target.name, "hosts": target.hosts}

    def refusal(reason: str, advice: str, **more: Any) -> Answer:
        text = f"{options.model} does not fit {target.name}: {reason}.\n{advice}"
        return Answer(text, facts | {"fits": False, "reason": reason} | more)

    try:
        fitted = fit(specs, options, target)
    except InvalidArgument as error:
        reason = str(error).partition("; ")[0]  # what follows are the server's own, unsized remedies
        advice, found = _advise(specs, options, target)
        return refusal(reason, advice, **found)

    compiled = compiler.compile_step(fitted, devices.described_devices(target)) if compiling else None
    facts |= figures(fitted, target, compiled)
    if compiled and (lacking := fitted.weights + fitted.caches + compiled.temporary - target.device_bytes) > 0:
        reason = f"the compiled step lacks {lacking / 2**30:.2f} GiB beside the pool"
        if pages := remedies.smaller_pool(fitted, target, lacking):
            return refusal(reason, f"It would with --num-pages {pages}.", remedies=[{"num_pages": pages}])
        return refusal(reason, "No pool that holds the context would leave it room.", remedies=[])
    command = serve_command(options, fitted.split, target)
    where = f"on each of its {target.hosts} hosts" if target.hosts > 1 else "there"
    text = f"{options.model} fits {target.name}.\n{table(facts, target)}\n\nRun {where}:\n{command}"
    return Answer(text, facts | {"fits": True, "command": command})


def _advise(specs: Sequence[ModelSpec], options: Options, target: Slice) -> tuple[str, dict[str, Any]]:
    """Returns the advice, and the facts in it."""
    changes = remedies.working_changes(specs, options, target)
    sentences = []
    if changes:
        sentences.append(f"It would {', or '.join(map(remedies.spell, changes))}.")
    unit = "slice" if target.platform == "tpu" else "host"
    replicas = " --data-parallel-size 1" * (options.data_parallel_size > 1)
    if smallest := remedies.smallest_fit(specs, options, target.generation):
        sentences.append(f"The smallest {unit} that would is {smallest[0].name}, with {smallest[1]}{replicas}.")
    else:
        sentences.append(f"With these options no {target.generation} {unit} would.")
        for other, split in remedies.smallest_elsewhere(specs, options, target):
            sentences.append(f"{other.name} would, with {split}{replicas}.")
    return " ".join(sentences), {"remedies": changes, "smallest_slice": smallest and smallest[0].name}


def serve_command(options: Options, split: Split, target: Slice) -> str:
    """Returns the command to run, with no keys or addresses. Chips that the split leaves idle become replicas."""
    if options.data_parallel_size == target.hosts == 1:
        sizes = range(1, target.devices // split.devices + 1)
        options = replace(options, data_parallel_size=max(size for size in sizes if target.chips % size == 0))
    cp_size = split.context if split.context > 1 else None
    options = replace(options, tensor_parallel_size=split.tensor, context_parallel_size=cp_size)
    return spell_serve(options)


def figures(fitted: Fit, target: Slice, compiled: compiler.CompiledStep | None) -> dict[str, Any]:
    """Returns the figures of one engine. Sizes are in bytes on each device."""
    shapes = fitted.shapes
    chip = CHIPS[target.generation].for_engine(fitted.options)
    length = fitted.options.max_model_len or min(shapes.context, USEFUL_CONTEXT)
    batch = min(sequences := shapes.pages // shapes.most_pages(length), shapes.rows)
    seconds = Roofline(chip, fitted.sizes[0], shapes.page_size, cp_size=fitted.split.context).seconds
    budget = shapes.max_num_batched_tokens
    chunks = [(start, min(budget, length - start)) for start in range(0, length, budget)]
    return {
        "tensor_parallel_size": fitted.split.tensor,
        "context_parallel_size": fitted.split.context,
        "compiled": compiled is not None,
        "attention": compiled and compiled.kernels["attention"],
        "kernels": compiled and compiled.kernels,
        "device_bytes": target.device_bytes,
        "weight_bytes": fitted.weights,
        "cache_bytes": fitted.caches,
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
    return "\n".join([*lines, f"{checked}. Speeds are a roofline's upper bounds."])
