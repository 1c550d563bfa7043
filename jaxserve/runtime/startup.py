"""From a `Start` message to a warm runner. Whatever can be refused is refused before the weights load."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxserve.core.defaults import idle_options, with_defaults
from jaxserve.core.errors import Error, brief
from jaxserve.core.messages import Ready, Start
from jaxserve.core.model_spec import ModelSpec
from jaxserve.core.options import Options
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers import Blueprint
from jaxserve.models.matmul import STORED
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.models.weights import check_weights, list_targets, load_weights, open_source
from jaxserve.runtime import compile_cache
from jaxserve.runtime.invariance import keep_agreeing_programs
from jaxserve.runtime.kernel_choice import check_delta_kernel, check_kernel, choose_delta_kernel, choose_kernel
from jaxserve.runtime.processor import processor_flags
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.sizing import bytes_per_device, choose_shapes, measure_memory
from jaxserve.runtime.tile_file import saved_sizes

logger = logging.getLogger(__name__)


def choose_blueprint(
    options: Options, spec: ModelSpec, devices: Sequence[jax.Device] | None = None
) -> tuple[Blueprint, Options]:
    """How the model runs on this machine, and the options with this machine's defaults."""
    split = options.tensor_parallel_size or (devices and len(devices)) or None
    devices = devices or _devices()
    options = defaults_here(options, devices[0].platform)
    assert options.page_size
    dtype, mesh = jnp.dtype(options.dtype), make_mesh(spec, devices, split)
    invariant, kv_dtype = options.batch_invariant, STORED.get(options.kv_cache_dtype)
    attention = choose_kernel(options.attention, spec, mesh, options.page_size, dtype, invariant, kv_dtype)
    logger.info("Running on %d x %s in %s, with %s attention", mesh.size, devices[0].device_kind, dtype, attention)
    scheme = spec.quantization if options.quantization == "auto" else options.quantization
    if {scheme, options.kv_cache_dtype} != {"none", "auto"}:
        logger.info("Quantization is %s, and the pool is in %s", scheme, jnp.dtype(kv_dtype or dtype))
    delta = choose_delta_kernel(options.attention, attention, spec, dtype)
    return Blueprint(spec, mesh, dtype, attention, invariant, (), scheme, kv_dtype, delta), options


def start_runner(start: Start, devices: Sequence[jax.Device] | None = None) -> tuple[Runner, Ready]:
    blueprint, options = choose_blueprint(start.options, start.spec, devices)
    blueprint = replace(blueprint, sizes=saved_sizes(blueprint, options))
    mesh, attention, platform = blueprint.mesh, blueprint.attention, blueprint.device.platform
    for warning in idle_options(options):
        logger.warning(warning)
    compile_cache.use_cache(options.compilation_cache_dir)

    source, spec = open_source(start.weights, start.spec, options.seed or 0, blueprint.dtype)
    blueprint = replace(blueprint, spec=spec)
    model = Decoder(blueprint)
    check_weights(targets := list_targets(model, blueprint), source)
    shapes = choose_shapes(options, blueprint, bytes_per_device(model), measure_memory(blueprint))
    programs = Programs(blueprint, shapes, start.vocab_size, processed_logprobs=options.logprobs_mode != "raw_logprobs")
    if attention == platform:
        check_kernel(blueprint, shapes.page_size)
    if blueprint.delta == platform:
        check_delta_kernel(blueprint)
    try:
        load_weights(targets, source)
        runner = Runner(model, programs)
        if options.batch_invariant:
            keep_agreeing_programs(runner, programs)
    except jax.errors.JaxRuntimeError as error:
        remedy = "lower --memory-fraction, and see that no other program is on the device"
        if "RESOURCE_EXHAUSTED" not in str(error) or "vmem" in str(error).lower():
            remedy = "try --attention xla" if attention != "xla" else "this is a bug"
        raise Error(f"the device refused the model; {remedy} ({brief(error, 400)})") from error
    kv_bytes = total_bytes(programs.kinds[0].item) * len(shapes.windows) // shapes.page_size
    return runner, Ready(shapes, platform, attention, mesh.size, options.dtype, total_bytes(model), kv_bytes)


def _devices() -> Sequence[jax.Device]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:  # the second is for a JAX_PLATFORMS that has no plug-in
        remedy = "check JAX_PLATFORMS, the [tpu] or [cuda] extra, and that no other program is on it"
        raise Error(f"JAX cannot use the accelerator; {remedy} ({brief(repr(error))})") from error


def defaults_here(options: Options, platform: str) -> Options:
    """On a CPU with no instructions for bfloat16, it gains little or loses, and is not worth its rounding."""
    if options.dtype == "auto" and "avx512_bf16" in processor_flags():
        options = replace(options, dtype="bfloat16")
    return with_defaults(options, platform)
