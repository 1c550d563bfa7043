"""Picks each op's kernel, and finds out whether it works here before any request depends on it.

A kernel can fail in three ways: it may not take the model's shape, it may fail its check on the chip, and the
compiler may refuse it in the real step. With `--attention auto` it then gives way to its op's next backend, and last to
XLA. The hosts of a slice share what they find, so all choose alike. A kernel that the user names is never replaced.
"""

import logging
import re
from collections.abc import Callable

import jax

from jaxserve.config.options import Options
from jaxserve.models.context import ModelContext
from jaxserve.runtime.compile.programs import Programs, in_every_bucket
from jaxserve.runtime.devices import gather
from jaxserve.runtime.startup.ops import ATTENTION, OPS, TOLERANCE, Op, ops_with_kernels
from jaxserve.runtime.startup.tile_file import saved_sizes
from jaxserve.utils.errors import Error, InvalidArgument, brief

logger = logging.getLogger(__name__)

AUTOMATIC = {"cpu": "xla", "gpu": "gpu", "tpu": "tpu"}  # what `--attention auto` tries first on each platform
INTERPRET = "-interpret"
ON_CHIP_MEMORY = re.compile("[vs]mem|sflag|shared memory", re.IGNORECASE)
OUT_OF_MEMORY = "lower --memory-fraction, and see that no other program is on the device"


def choose_kernels(model_context: ModelContext, options: Options) -> ModelContext:
    """Gives each op the first of its backends that takes the model's shape. It touches no device."""
    attention = _resolve_attention(model_context, options)
    if attention != "xla" and (reason := _why_not_on_this_device(attention, model_context)):
        if options.attention != "auto":
            raise InvalidArgument(f"--attention {attention} {reason}; use --attention xla")
        logger.warning("Using the slower XLA versions, because each %s kernel %s", attention, reason)
        return model_context
    for op in OPS:
        if op.used_by(model_context):
            model_context = _first_supported(op, _backends(op, attention), model_context, options)
    return model_context


def check_kernels(model_context: ModelContext, options: Options) -> ModelContext:
    """Returns a context whose every kernel agrees with its XLA version, on every host."""
    for op in ops_with_kernels(model_context):
        while op.backend(model_context) != "xla" and not op.backend(model_context).endswith(INTERPRET):
            if not (fault := _on_any_host(fault_in_check(op, model_context, options.page_size or 0), model_context)):
                break
            model_context = _give_way(op, fault, model_context, options)
    return model_context


def fault_in_check(op: Op, model_context: ModelContext, page_size: int) -> str | None:
    """Returns how the op's kernel fails its check on this host, or None if it passes."""
    try:
        with jax.default_device(model_context.mesh.local_devices[0]), model_context.numerics():
            difference = op.error(model_context, page_size)
    except Exception as error:  # Pallas, Mosaic and XLA have no common base for theirs
        return f"failed its check ({brief(error)})"
    if not difference <= TOLERANCE:  # NaN fails too
        return f"differs from the XLA version by {difference:.3g} on this device"
    logger.info("The %s %s kernel agrees with the XLA version, to %.1e", op.backend(model_context), op.name, difference)
    return None


def compile_with_fallback[T](
    model_context: ModelContext,
    options: Options,
    programs_for: Callable[[ModelContext], Programs],
    build: Callable[[Programs], T],
) -> T:
    """Returns what `build` makes of the first programs that the compiler accepts, on every host."""
    while True:
        refusal = None
        try:
            built = build(programs_for(model_context))
        except Error:
            raise
        except Exception as error:
            refusal = brief(error, 400), is_out_of_memory(error)
            logger.debug("The compiler refused the step", exc_info=True)
        if not (shared := _on_any_host(refusal, model_context)):
            return built
        cause, out_of_memory = shared
        if out_of_memory or not ops_with_kernels(model_context):
            raise device_refusal(cause, out_of_memory, remedy="this is a bug")
        for op, own_cause in _culprits(model_context, cause, programs_for):
            model_context = _give_way(op, f"was refused by the compiler ({own_cause})", model_context, options)
        model_context = check_kernels(model_context, options)


def device_refusal(cause: str, out_of_memory: bool, remedy: str) -> Error:
    """Returns the error that ends the start. `remedy` is for any other cause than a lack of memory."""
    return Error(f"the device refused the model; {OUT_OF_MEMORY if out_of_memory else remedy} ({cause})")


def is_out_of_memory(error: Exception) -> bool:
    """Whether the device's main memory is short, as opposed to a kernel outgrowing the memory on the chip.

    XLA gives both the same status, so only its message can tell them apart. An error that wraps XLA's has another
    status or none, and quotes that one.
    """
    exhausted = "RESOURCE_EXHAUSTED:" in f"{getattr(error, 'error_code_string', '')}: {error}"
    return exhausted and not ON_CHIP_MEMORY.search(str(error))


def _culprits(
    model_context: ModelContext, cause: str, programs_for: Callable[[ModelContext], Programs]
) -> list[tuple[Op, str]]:
    """Returns the ops whose kernel is refused when it is the only one in a layer, with the causes; or else all ops.

    A compiler's message need not name the kernel, so this does not read it.
    """
    candidates = ops_with_kernels(model_context)
    found = []
    for op in candidates if len(candidates) > 1 else ():
        alone = model_context if op is ATTENTION else model_context.with_kernels(attention_tiles=())
        for other in candidates:
            alone = alone if other is op else other.on(alone, "xla")
        if own_cause := _on_any_host(_refusal_of_a_layer(programs_for(alone)), model_context):
            found.append((op, own_cause))
    return found or [(op, cause) for op in candidates]


def _refusal_of_a_layer(programs: Programs) -> str | None:
    programs = programs.layer_by_layer()
    try:
        programs.compile_afresh(in_every_bucket([*programs.layers, programs.commit_states]))
    except Exception as error:
        return brief(error, 400)
    return None


def _give_way(op: Op, fault: str, model_context: ModelContext, options: Options) -> ModelContext:
    """Moves the op to its next backend, or raises if the user named this one."""
    backend = op.backend(model_context)
    if options.attention != "auto":
        raise Error(f"the {backend} {op.name} kernel {fault}; start with --attention auto or --attention xla")
    backends = _backends(op, _resolve_attention(model_context, options))
    later = backends[backends.index(backend) + 1 :]
    model_context = _first_supported(op, later, model_context, options, f"{backend} kernel {fault}")
    return model_context.with_kernels(attention_tiles=saved_sizes(model_context, options))


def _first_supported(
    op: Op, backends: list[str], model_context: ModelContext, options: Options, *faults: str
) -> ModelContext:
    """Moves the op to the first of `backends` that takes the model. `faults` say why those before them gave way."""
    reasons = list(faults)
    chosen = "xla"
    for backend in backends if options.attention == "auto" else backends[:1]:
        if (reason := op.why_unsupported(model_context, backend, options.page_size or 0)) is None:
            chosen = backend
            break
        if op.required and options.attention != "auto":
            where, remedy = ("", "xla") if op is ATTENTION else (f"in the {op.name} op, ", "auto")
            raise InvalidArgument(f"{where}--attention {options.attention} {reason}; use --attention {remedy}")
        reasons.append(f"{backend} kernel {reason}")
    if reasons:
        logger.warning("Using the slower %s form of %s, because the %s", chosen, op.name, ", and the ".join(reasons))
    return op.on(model_context, chosen)


def _resolve_attention(model_context: ModelContext, options: Options) -> str:
    return AUTOMATIC[model_context.device.platform] if options.attention == "auto" else options.attention


def _backends(op: Op, attention: str) -> list[str]:
    compiled = attention.removesuffix(INTERPRET)
    return [backend + attention.removeprefix(compiled) for backend in op.backends.get(compiled, ())]


def _why_not_on_this_device(attention: str, model_context: ModelContext) -> str | None:
    device = model_context.device
    platform = "cpu" if attention.endswith(INTERPRET) else attention.partition("-")[0]
    if device.platform != platform:
        return f"runs on a {platform.upper()}, and JAX is using a {device.platform.upper()}"
    if attention == "gpu" and getattr(device, "compute_capability", None) != "9.0":
        return f"needs a Hopper GPU, and this is {device.device_kind}"
    if attention == "gpu-interpret" and model_context.mesh.size > 1:
        return "runs on one device only"  # the interpreter's devices do not wait for one another
    return None


def _on_any_host[T](fault: T | None, model_context: ModelContext) -> T | None:
    """Returns the first host's fault, if any host has one."""
    return next(filter(None, gather(fault, model_context.mesh)), None)
