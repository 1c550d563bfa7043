"""Fills in the options that were left unset, for the server and the simulator alike."""

from bisect import bisect_right
from dataclasses import fields, replace
from typing import NamedTuple

from jaxserve.config.options import STEPS, Options
from jaxserve.core.shapes import Shapes

MOST_HOST_PAGES = 2**20  # the scheduler keeps a few numbers for each, which matters only for a toy model
# At worst every step is padded to the budget. Up to this one, an accelerator's step mostly waits for the weights.
INVARIANT_BUDGET = 256
FEWEST_STATE_SNAPSHOTS = 4
RIDGE_TOKENS = {"cpu": 6, "gpu": 256, "tpu": 256}  # see `Shapes`; on a CPU, 8 decodes take over twice the time of one
# Options that change the time of a step and the size of the pool, and that a command for a measured server needs.
_MODEL_OPTIONS = "load_format", "quantization", "kv_cache_dtype", "expert_parallel", "batch_invariant"


class Defaults(NamedTuple):
    dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    memory_fraction: float


DEFAULTS = {
    "cpu": Defaults("float32", 64, 256, 16, 0.1),
    "gpu": Defaults("bfloat16", 256, 2048, 64, 0.9),
    "tpu": Defaults("bfloat16", 256, 2048, 128, 0.9),
}


def with_defaults(options: Options, platform: str) -> Options:
    defaults = DEFAULTS[platform]
    defaults = defaults._replace(page_size=defaults.page_size * (options.context_parallel_size or 1))
    if options.batch_invariant:
        defaults = defaults._replace(max_num_batched_tokens=INVARIANT_BUDGET)
    unset = {name: value for name, value in defaults._asdict().items() if getattr(options, name) in (None, "auto")}
    return replace(options, **unset)


def batch_delay_ms(options: Options) -> float:
    """Returns how long a batch may wait to fill. A static one would sooner be full, and a dynamic one be on time."""
    if options.max_batch_delay_ms is not None:
        return options.max_batch_delay_ms
    return 1000 if options.batching == "static" else 10


def _uses_swap_space(options: Options) -> bool:
    return options.preemption == "swap" or options.role != "both"


def swap_bytes(options: Options) -> int:
    return int(options.swap_space * 2**30) if _uses_swap_space(options) else 0


def most_drafts(options: Options) -> int:
    return options.num_speculative_tokens if options.speculative else 0


def make_shapes(
    options: Options,
    context: int,
    pages: int,
    page_bytes: int,
    windows: tuple[int | None, ...] = (None,),
    state_bytes: int = 0,
) -> Shapes:
    """Returns the shapes, with the context cut to what the pool holds. `options` has been through `with_defaults`."""
    assert options.max_num_seqs and options.max_num_batched_tokens and options.page_size
    slots = options.max_num_seqs
    swap = swap_bytes(options)
    host_states = min(swap // 2 // state_bytes, 4 * slots) if state_bytes else 0
    shapes = Shapes(
        context=context,
        slots=slots,
        max_num_batched_tokens=options.max_num_batched_tokens,
        page_size=options.page_size,
        pages=pages,
        host_pages=min((swap - host_states * state_bytes) // page_bytes, MOST_HOST_PAGES),
        swaps=options.preemption == "swap",
        windows=windows,
        recurrent=state_bytes > 0,
        state_snapshots=max(slots // 2, FEWEST_STATE_SNAPSHOTS) if state_bytes and options.prefix_caching else 0,
        host_states=host_states,
        drafts=most_drafts(options),
        adapter_slots=options.adapter_slots,
    )

    def cut_to(context: int) -> Shapes:
        # Unchunked, the longest prompt has to fit beside every other slot's decode.
        least_budget = 0 if options.chunked_prefill else context + slots - 2
        return replace(shapes, context=context, max_num_batched_tokens=max(shapes.max_num_batched_tokens, least_budget))

    return cut_to(bisect_right(range(1, context + 1), pages, key=lambda tokens: cut_to(tokens).most_pages(tokens)))


def options_in_force(options: Options, shapes: Shapes, dtype: str) -> dict[str, str]:
    """Returns all that decides what the scheduler does, spelt so that `load_options` reads it back."""
    values = {entry.name: getattr(options, entry.name) for entry in fields(options) if entry.metadata["group"] == STEPS}
    values |= {name: value for name in _MODEL_OPTIONS if (value := getattr(options, name)) != getattr(Options, name)}
    if options.served_model_name:  # which hides the model's id or folder
        values |= {"model": options.model, "served_model_name": options.served_model_name}
    values |= {
        "context_parallel_size": None if options.context_parallel_size == 1 else options.context_parallel_size,
        "dtype": dtype,
        "max_model_len": shapes.context,
        "max_num_seqs": shapes.slots,
        "max_num_batched_tokens": shapes.max_num_batched_tokens,
        "page_size": shapes.page_size,
        "num_pages": shapes.pages,
    }
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in values.items()
        if value is not None
    }


def idle_options(options: Options) -> list[str]:
    """Returns a warning for each option that was set, and that another leaves with nothing to do."""
    whole_batches = options.batching != "continuous"
    batching = f"--batching {options.batching}"
    paced = options.target_tpot_ms is not None
    swaps = _uses_swap_space(options)
    counted = options.num_speculative_tokens != Options.num_speculative_tokens
    no_lora = "neither --enable-lora nor --lora-modules"
    cases = [
        ("--max-loras", options.max_loras and not options.adapter_slots, no_lora),
        ("--max-lora-rank", options.max_lora_rank and not options.adapter_slots, no_lora),
        ("--lora-target-modules", options.lora_target_modules and not options.adapter_slots, no_lora),
        ("--max-batch-delay-ms", options.max_batch_delay_ms is not None and not whole_batches, batching),
        ("--target-ttft-ms", options.target_ttft_ms is not None and whole_batches, batching),
        ("--target-tpot-ms", paced and whole_batches, batching),
        ("--target-tpot-ms", paced and not options.chunked_prefill, "--no-chunked-prefill"),
        ("--swap-space", options.swap_space != Options.swap_space and not swaps, "--preemption recompute"),
        ("--num-speculative-tokens", counted and not options.speculative, "no --speculative"),
    ]
    return [f"{name} has no effect with {cause}" for name, idle, cause in cases if idle]
