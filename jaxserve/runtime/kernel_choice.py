"""Picks the attention kernel, and checks it on the real chip before any request depends on it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.model_spec import ModelSpec
from jaxserve.models.blueprint import Blueprint
from jaxserve.models.sharding import CONTEXT, TENSOR, stored_kv_heads
from pallas_kernels import gated_delta
from pallas_kernels.gated_delta import samples as delta_samples
from pallas_kernels.paged_attention import View, unsupported
from pallas_kernels.paged_attention.samples import sample_batch

logger = logging.getLogger(__name__)

# (position, count) of the rows in the check: long and short decodes, a first chunk and a later one.
CHECK_ROWS = (1100, 1), (0, 1), (0, 150), (333, 70), (127, 1)
# Of a token's error to its output, since outputs shrink as contexts grow. Rounding to bfloat16 gives about 0.003, and
# one cell missing in a thousand about 0.03.
TOLERANCE = 0.015

type Op = Callable[..., Any]


def choose_kernel(
    asked: str,
    spec: ModelSpec,
    mesh: Mesh,
    page_size: int,
    dtype: DTypeLike,
    invariant: bool = False,
    kv_dtype: DTypeLike | None = None,
) -> str:
    device = mesh.devices.flat[0]
    backend = device.platform if asked == "auto" else asked
    if backend in ("cpu", "xla"):
        return "xla"
    platform = "cpu" if backend.endswith("-interpret") else backend
    reason: str | None
    if device.platform != platform:
        reason = f"runs on a {platform.upper()}, and JAX is using a {device.platform.upper()}"
    elif backend == "gpu" and getattr(device, "compute_capability", None) != "9.0":
        reason = f"needs a Hopper GPU, and this is {device.device_kind}"
    elif backend == "gpu-interpret" and mesh.size > 1:
        reason = "runs on one device only"  # the interpreter's devices do not wait for one another
    else:
        group, cells = spec.heads // stored_kv_heads(spec, mesh), page_size // mesh.shape[CONTEXT]
        reason = unsupported(backend, group, spec.head_dim, cells, dtype, invariant, kv_dtype=kv_dtype)
        if reason and cells < page_size:
            reason += f" (each stripe has {cells} of a page's {page_size} tokens)"
    if reason is None:
        return backend
    if asked != "auto":
        raise InvalidArgument(f"--attention {asked} {reason}; use --attention xla")
    logger.warning("Using the slower XLA attention, because the %s kernel %s", backend, reason)
    return "xla"


def choose_delta_kernel(asked: str, attention: str, spec: ModelSpec, dtype: DTypeLike, invariant: bool = False) -> str:
    """The recurrent layers follow attention, where they can."""
    if spec.delta is None:
        return "xla"
    reason = gated_delta.unsupported(attention, spec.delta.key_dim, spec.delta.value_dim, dtype, invariant)
    if reason is None:
        return attention
    if asked != "auto":
        raise InvalidArgument(f"in recurrent layers, --attention {asked} {reason}; use --attention auto")
    logger.warning("Using the slower XLA recurrent layers, because the %s kernel %s", attention, reason)
    return "xla"


def check_kernel(blueprint: Blueprint, page_size: int) -> None:
    """Compare the kernel with the XLA version, at the shape that each device will see."""
    last_stripe = View(blueprint.stripes - 1, blueprint.stripes)
    shape: dict[str, Any] = blueprint.head_shape | {"page_size": page_size, "view": last_stripe}

    def difference(found: Any, expected: Any) -> float:
        sums = np.abs(np.asarray(found[1]) - np.asarray(expected[1])).max()
        pools = zip(jax.tree.leaves(found[2]), jax.tree.leaves(expected[2]), strict=True)
        same = all(np.array_equal(_wide(one), _wide(other), equal_nan=True) for one, other in pools)
        return float(np.maximum(output_error(found[0], expected[0]), sums)) if same else np.inf

    with jax.default_device(blueprint.mesh.local_devices[0]), blueprint.numerics():
        sample = sample_batch(CHECK_ROWS, **shape, dtype=blueprint.dtype, kv_dtype=blueprint.kv_dtype)
        define = replace(blueprint, attention="xla", tiles=()).attend
        _compare(f"{blueprint.attention} attention", blueprint.attend, define, sample, difference)


def check_delta_kernel(blueprint: Blueprint) -> None:
    sizes, split = blueprint.spec.delta, blueprint.mesh.shape[TENSOR]
    assert sizes

    def difference(found: Any, expected: Any) -> float:
        states = (np.nan_to_num(_wide(results[1])) for results in (found, expected))  # a spare slot's is NaN
        return float(np.maximum(output_error(found[0], expected[0]), output_error(*states)))

    with jax.default_device(blueprint.mesh.local_devices[0]), blueprint.numerics():
        sample = delta_samples.sample_batch(
            CHECK_ROWS,
            key_heads=sizes.key_heads // split,
            heads=sizes.heads // split,
            key_dim=sizes.key_dim,
            value_dim=sizes.value_dim,
            dtype=blueprint.dtype,
        )
        kernel, define = (
            partial(gated_delta.gated_delta, backend=backend) for backend in (blueprint.delta_kernel, "xla")
        )
        _compare(f"{blueprint.delta_kernel} gated delta", kernel, define, sample, difference)


def _compare(name: str, kernel: Op, define: Op, sample: Sequence[Any], measure: Callable[[Any, Any], float]) -> None:
    expected = jax.jit(define)(*sample)
    try:
        found = jax.block_until_ready(jax.jit(kernel)(*sample))
    except Exception as error:
        raise Error(f"the {name} kernel failed; start with --attention xla ({brief(error)})") from error
    if not (difference := measure(found, expected)) <= TOLERANCE:  # NaN fails too
        raise Error(
            f"the {name} kernel differs from the XLA version by {difference:.3g} on this device; "
            "start with --attention xla"
        )
    logger.info("The %s kernel agrees with the XLA version, to %.1e", name, difference)


def _wide(array: Array) -> np.ndarray:
    return np.asarray(array, np.float64)


def output_error(found: Any, expected: Any) -> float:
    """The worst token's, to compare with `TOLERANCE`."""
    one, other = (np.asarray(output, np.float32).reshape(len(output), -1) for output in (found, expected))
    return float((np.linalg.norm(one - other, axis=1) / (np.linalg.norm(other, axis=1) + 1e-9)).max())
