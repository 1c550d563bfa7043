"""`jaxserve bench kernels` checks, times and tunes the attention kernel."""

from argparse import Namespace
from dataclasses import replace

from jaxserve.cli.parser import given_model_options
from jaxserve.config.sources import load_options
from jaxserve.families.registry import describe_model
from jaxserve.hub.repository import Repository
from jaxserve.models.context import ModelContext
from jaxserve.processing.model_config import read_config
from jaxserve.runtime.startup import tile_file
from jaxserve.runtime.startup.start import choose_model_context
from jaxserve.tools.bench.table import align
from jaxserve.tools.sim.chips import one_device
from jaxserve.tools.tune.search import search
from jaxserve.tools.tune.timing import Bench, Limits, measure_limits
from jaxserve.utils.errors import Error, InvalidArgument, brief
from pallas_kernels.paged_attention import size_choices


def run(arguments: Namespace) -> None:
    options = replace(load_options(given_model_options(arguments), serving=True), batch_invariant=False)
    if options.attention.endswith("-interpret"):
        raise InvalidArgument(f"--attention {options.attention} is an interpreter, whose times say nothing of a chip")
    spec = describe_model(read_config(Repository(options.model, options.revision, options.download_dir)))
    model_context, options = choose_model_context(options, spec)
    assert options.page_size and options.max_num_seqs
    if path := arguments.tune and tile_file.tile_path(options):
        tile_file.entries_to_keep(path)

    sizes = () if arguments.tune else tile_file.saved_sizes(model_context, options)
    with model_context.numerics():
        bench = Bench(model_context, options.page_size // model_context.cp_size, options.max_num_seqs)
        try:
            times = bench.time(sizes)
        except Exception as error:
            raise Error(
                f"the {model_context.kernels.attention} attention kernel failed: {brief(error, 400)}"
            ) from error
        columns: dict[str, list[float] | list[float | None]] = {}
        if arguments.tune:
            columns["Untuned"] = times
            choices = size_choices(model_context.kernels.attention, model_context.head_shapes[0].rank)
            sizes, times = search(bench.time, times, choices)
        columns["jaxserve"] = times
        if model_context.device.platform == "tpu" and not spec.latent:  # JAX has no latent kernel
            columns["JAX's kernel"] = bench.time_peer()
        floors = bench.floors(_limits(model_context))

    rows = [["Microseconds a call", *columns, "Share of the limit"]]
    for name, ours, (floor, bound), *cells in zip(bench.cases, times, floors, *columns.values(), strict=True):
        rows.append([name, *(f"{cell * 1e6:,.0f}" if cell else "-" for cell in cells), f"{floor / ours:.0%} {bound}"])
    print(align(rows))
    print("Every timed call agrees with the XLA version. jaxserve's times include the KV write.")
    print("Tile sizes:", ", ".join(f"{name}={value}" for name, value in sizes) or "the kernel's own")
    if path:
        tile_file.save_sizes(path, model_context.with_kernels(attention_tiles=sizes), options)
        print(f"Saved in {path}, for `serve` with the same {'--tile-file, ' * bool(options.tile_file)}chip and heads.")


def _limits(model_context: ModelContext) -> Limits:
    kind = model_context.device.device_kind
    chip = one_device(kind) if model_context.dtype == "bfloat16" else None
    limits = Limits(chip.bandwidth_tb * 1e12, chip.tflops * 1e12) if chip else measure_limits(model_context)
    figures = f"{limits.bytes / 1e9:,.0f} GB/s and {limits.operations / 1e9:,.0f} GFLOP/s"
    print(f"The limits of one {kind}, as {'published' if chip else 'measured'}: {figures}")
    return limits
