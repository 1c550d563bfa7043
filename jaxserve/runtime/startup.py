"""From a `Start` message to a warm runner. Whatever can be refused is refused before the weights load."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxserve.core.defaults import idle_options, with_defaults
from jaxserve.core.errors import Error, brief
from jaxserve.core.families import FAMILIES
from jaxserve.core.messages import Ready, Start
from jaxserve.core.options import Options
from jaxserve.models.checkpoint import RandomWeights, Safetensors, Source
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers import Blueprint
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.models.weights import load_weights, settle_head
from jaxserve.runtime import compile_cache
from jaxserve.runtime.invariance import keep_agreeing_programs
from jaxserve.runtime.kernel_choice import check_kernel, choose_kernel
from jaxserve.runtime.programs import Programs
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.sizing import bytes_per_device, choose_shapes, measure_memory

logger = logging.getLogger(__name__)

CPU_INFO = Path("/proc/cpuinfo")


def start_runner(start: Start) -> tuple[Runner, Ready]:
    devices = _devices()
    platform = devices[0].platform
    options, spec = defaults_here(start.options, platform), start.spec
    assert options.page_size
    for warning in idle_options(options):
        logger.warning(warning)
    compile_cache.use_cache(options.compilation_cache_dir)
    dtype = jnp.dtype(options.dtype)
    mesh = make_mesh(spec, devices, options.tensor_parallel_size)
    attention = choose_kernel(options.attention, spec, mesh, options.page_size, dtype, options.batch_invariant)
    logger.info("Running on %d x %s in %s, with %s attention", mesh.size, devices[0].device_kind, dtype, attention)

    source: Source
    if options.load_format == "dummy":
        source = RandomWeights(options.seed or 0, dtype)
    else:
        source = Safetensors(start.shards, FAMILIES[spec.family])
        spec = settle_head(spec, source)
    blueprint = Blueprint(spec, mesh, dtype, attention, options.batch_invariant)
    model = Decoder(blueprint)
    shapes = choose_shapes(options, blueprint, bytes_per_device(model), measure_memory(blueprint))
    programs = Programs(blueprint, shapes, start.vocab_size, processed_logprobs=options.logprobs_mode != "raw_logprobs")
    if attention == platform:
        check_kernel(blueprint, shapes.page_size)
    try:
        load_weights(model, blueprint, source)
        runner = Runner(model, programs)
        if options.batch_invariant:
            keep_agreeing_programs(runner, programs)
    except jax.errors.JaxRuntimeError as error:
        remedy = "lower --memory-fraction, and see that no other program is on the device"
        if "RESOURCE_EXHAUSTED" not in str(error) or "vmem" in str(error).lower():
            remedy = "try --attention xla" if attention != "xla" else "this is a bug"
        raise Error(f"the device refused the model; {remedy} ({brief(error, 400)})") from error
    kv_bytes = total_bytes(programs.page) // shapes.page_size
    return runner, Ready(shapes, platform, attention, mesh.size, options.dtype, total_bytes(model), kv_bytes)


def _devices() -> Sequence[jax.Device]:
    try:
        return jax.devices()
    except (RuntimeError, AssertionError) as error:  # the second is for a JAX_PLATFORMS that has no plug-in
        remedy = "check JAX_PLATFORMS, the [tpu] or [cuda] extra, and that no other program is on it"
        raise Error(f"JAX cannot use the accelerator; {remedy} ({brief(repr(error))})") from error


def defaults_here(options: Options, platform: str) -> Options:
    """On a CPU with no instructions for bfloat16, it gains little or loses, and is not worth its rounding."""
    if options.dtype == "auto" and CPU_INFO.exists() and "avx512_bf16" in CPU_INFO.read_text().split():
        options = replace(options, dtype="bfloat16")
    return with_defaults(options, platform)
