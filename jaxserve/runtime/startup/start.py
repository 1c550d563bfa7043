"""Builds a warm runner from a `Start` message. Whatever can be refused is refused before the weights load."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxserve.config.model import LayerType, ModelSpec
from jaxserve.config.options import Options
from jaxserve.config.parallel import choose_split, tensor_sizes, with_split
from jaxserve.core.defaults import idle_options, most_drafts, with_defaults
from jaxserve.core.messages import Ready, Start, Weights
from jaxserve.core.shapes import Shapes
from jaxserve.families.adapters import lora_limits
from jaxserve.models.context import ModelContext
from jaxserve.models.draft_head import build_model
from jaxserve.models.loader.load import check_all_read, check_weights, list_targets, load_weights, open_source
from jaxserve.models.loader.published import Published
from jaxserve.models.sharding import TENSOR, make_mesh, total_bytes
from jaxserve.runtime.compile import program_cache
from jaxserve.runtime.compile.head_programs import make_programs
from jaxserve.runtime.device_model import DeviceModel
from jaxserve.runtime.devices import check_alike, processor_flags, together
from jaxserve.runtime.kv_codec import digest
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.startup import kernel_choice
from jaxserve.runtime.startup.invariance import keep_agreeing_programs
from jaxserve.runtime.startup.ops import kernels_of, ops_with_kernels
from jaxserve.runtime.startup.sizing import bytes_per_device, choose_shapes, measure_memory
from jaxserve.runtime.startup.tile_file import saved_sizes
from jaxserve.utils.errors import Error, InvalidArgument, brief
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import STORED

logger = logging.getLogger(__name__)


def choose_model_context(
    options: Options, spec: ModelSpec, devices: Sequence[jax.Device] | None = None
) -> tuple[ModelContext, Options]:
    """Returns how the model runs on this machine, and the options with this machine's defaults."""
    chosen = bool(devices)
    devices = devices or _devices()
    hosts = len({device.process_index for device in devices})
    platform = devices[0].platform
    if platform == "cpu" and hosts == 1 and not chosen:  # its devices are one processor, so none is used unasked
        options = replace(options, tensor_parallel_size=options.tensor_parallel_size or 1)
    all_of_them = hosts > 1 or (chosen and not options.tensor_parallel_size)
    split = choose_split(spec, options, len(devices), all_of_them=all_of_them)
    options = defaults_here(with_split(options, spec, split, platform), platform)
    model_context = replace(_on_mesh(options, spec, make_mesh(devices, split)), lora=lora_limits(options, spec))
    message = "Running on %d x %s in %s, with %s attention"
    logger.info(message, split.devices, devices[0].device_kind, model_context.dtype, model_context.kernels.attention)
    if model_context.expert_parallel:
        logger.info("Each device has whole experts")
    if {model_context.quantization, options.kv_cache_dtype} != {"none", "auto"}:
        pool = jnp.dtype(model_context.kv_dtype or model_context.dtype)
        logger.info("Quantization is %s, and the pool is in %s", model_context.quantization, pool)
    return model_context, options


def _on_mesh(options: Options, spec: ModelSpec, mesh: Mesh) -> ModelContext:
    assert options.page_size and options.max_num_batched_tokens
    spec, scheme = spec.held_as(options.quantization)
    in_xla = ModelContext(
        spec,
        mesh,
        jnp.dtype(options.dtype),
        Kernels(mesh.devices.flat[0].platform),
        invariant=options.batch_invariant,
        quantization=scheme,
        kv_dtype=STORED.get(options.kv_cache_dtype),
        drafts=most_drafts(options),
        expert_parallel=bool(options.expert_parallel),
        # By default, this is at least a step with a decode in every slot.
        max_replicated_tokens=options.max_num_batched_tokens // 4,
    )
    return kernel_choice.choose_kernels(in_xla, options)


def draft_model_context(options: Options, spec: ModelSpec, target: ModelContext) -> ModelContext:
    """Returns how a draft model or head runs. It reads through the target's widest page table, and no further."""
    if (size := target.mesh.shape[TENSOR]) not in (sizes := tensor_sizes(spec, options.expert_parallel)):
        remedy = f"its heads allow a --tensor-parallel-size of {', '.join(map(str, sizes))}"
        raise InvalidArgument(f"the draft model cannot be split over the target's {size} devices; {remedy}")
    windows = target.layout.windows
    if widest := max(windows, key=lambda window: window or math.inf):
        windowed: tuple[LayerType, ...] = ("sliding_attention",)
        spec = replace(spec, layer_types=windowed * spec.layers, window=min(widest, spec.window or widest))
    model_context = _on_mesh(replace(options, batch_invariant=False), spec, target.mesh)
    target_spec = target.spec if spec.draft_head else None
    return replace(model_context, borrowed_table=windows.index(widest), target_spec=target_spec)


def tapped_for(draft: ModelSpec | None, target: ModelContext) -> ModelContext:
    """Has the target's layers return what its draft head reads, if it has one."""
    return replace(target, taps=draft.draft_head.taps) if draft and draft.draft_head else target


class _OpenedModel:
    """A model whose weights have been checked, and not yet read. On a `restart` it keeps the first engine's spec."""

    def __init__(
        self, model_context: ModelContext, weights: Weights, options: Options, *, restart: bool = False
    ) -> None:
        self._source, spec = open_source(weights, model_context.spec, options.seed or 0, model_context.dtype)
        spec = model_context.spec if restart else spec  # these weights may be an update, and stored in another way
        tiles = saved_sizes(model_context, options)
        self.model_context = replace(model_context, spec=spec).with_kernels(attention_tiles=tiles)
        self.model = build_model(self.model_context)
        self._targets = list_targets(self.model, self.model_context)
        check_weights(self._targets, self._source)
        if spec.draft_head and spec.draft_head.form == "eagle3" and isinstance(self._source, Published):
            check_all_read(self._targets, self._source)

    def load(self, shapes: Shapes, vocab_size: int, options: Options) -> DeviceModel:
        """Loads the weights and compiles. An op's kernels all read the same weights, so those are loaded only once."""
        digests = load_weights(self._targets, self._source)
        processed = options.logprobs_mode != "raw_logprobs"
        check_alike({"the weights": digest(digests)}, self.model_context.mesh)
        programs_for = partial(make_programs, shapes=shapes, vocab_size=vocab_size, processed_logprobs=processed)
        build = partial(DeviceModel, self.model, digests=digests)
        return kernel_choice.compile_with_fallback(self.model_context, options, programs_for, build)


def start_runner(start: Start, devices: Sequence[jax.Device] | None = None) -> tuple[Runner, Ready]:
    model_context, options = choose_model_context(start.options, start.spec, devices)
    model_context = tapped_for(start.draft.spec if start.draft else None, model_context)
    for warning in idle_options(options):
        logger.warning(warning)
    with together(model_context.mesh):
        program_cache.use_cache(options.compilation_cache_dir)
        opened = [_OpenedModel(model_context, start.weights, options, restart=start.restart)]
        if start.draft:
            draft = draft_model_context(options, start.draft.spec, opened[0].model_context)
            opened.append(_OpenedModel(draft, start.draft.weights, options))
    model_contexts = [one.model_context for one in opened]
    memory = measure_memory(model_context)
    if not start.restart:  # the first engine looks for the swap space of all
        memory = memory._replace(host=memory.host / options.data_parallel_size)
    for name in "spec", "dtype", "kernels", "lora":
        check_alike({f"the model's {name}": digest([getattr(one, name) for one in model_contexts])}, model_context.mesh)
    with together(model_context.mesh):
        shapes = choose_shapes(options, model_contexts, [bytes_per_device(one.model) for one in opened], memory)
    for one in opened:
        one.model_context = kernel_choice.check_kernels(one.model_context, options)
    try:
        device_models = [one.load(shapes, start.vocab_size, options) for one in opened]
        runner = Runner(*device_models)
        if options.batch_invariant:
            keep_agreeing_programs(runner)
    except jax.errors.JaxRuntimeError as error:
        remedy = "try --attention xla" if ops_with_kernels(model_context) else "this is a bug"
        raise kernel_choice.device_refusal(brief(error, 400), kernel_choice.is_out_of_memory(error), remedy) from error
    return runner, _ready(device_models, shapes, options)


def _ready(device_models: Sequence[DeviceModel], shapes: Shapes, options: Options) -> Ready:
    model_context = device_models[0].programs.model_context
    kernels = kernels_of(model_context)
    for draft in device_models[1:]:
        kernels |= {f"draft_{op}": backend for op, backend in kernels_of(draft.programs.model_context).items()}
    page_bytes = total_bytes([device_model.programs.kinds.pages.item for device_model in device_models])
    return Ready(
        shapes,
        model_context.device.platform,
        model_context.kernels.attention,
        model_context.mesh.size,
        options.dtype,
        weight_bytes=total_bytes(device_models[0].model),
        kv_bytes_per_token=page_bytes * len(shapes.windows) // shapes.page_size,
        kernels=kernels,
        spec=model_context.spec,
    )


def _devices() -> Sequence[jax.Device]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:  # the second is for a JAX_PLATFORMS that has no plug-in
        remedy = "check JAX_PLATFORMS, the [tpu] or [cuda] extra, and that no other program is on it"
        raise Error(f"JAX cannot use the accelerator; {remedy} ({brief(repr(error))})") from error


def defaults_here(options: Options, platform: str) -> Options:
    """Fills in the defaults. A CPU takes bfloat16 only if it has instructions for it, and else gains nothing by it."""
    if options.dtype == "auto" and "avx512_bf16" in processor_flags():
        options = replace(options, dtype="bfloat16")
    return with_defaults(options, platform)
