"""Picks the attention kernel, and checks it on the real chip before any request depends on it."""

import logging
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.model_spec import ModelSpec
from jaxserve.models.layers import Blueprint
from jaxserve.models.sharding import stored_kv_heads
from pallas_kernels.paged_attention import unsupported
from pallas_kernels.paged_attention.samples import sample_batch

logger = logging.getLogger(__name__)

# (position, count) of the rows in the check: long and short decodes, a first chunk and a later one.
CHECK_ROWS = (1100, 1), (0, 1), (0, 150), (333, 70), (127, 1)
# Of a token's error to its output, since outputs shrink as contexts grow. Rounding to bfloat16 gives about 0.003, and
# one cell missing in a thousand about 0.03.
TOLERANCE = 0.015


def choose_kernel(
    asked: str, spec: ModelSpec, mesh: Mesh, page_size: int, dtype: DTypeLike, invariant: bool = False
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
        group = spec.heads // stored_kv_heads(spec, mesh)
        reason = unsupported(backend, group, spec.head_dim, page_size, dtype, invariant)
    if reason is None:
        return backend
    if asked != "auto":
        raise InvalidArgument(f"--attention {asked} {reason}; use --attention xla")
    logger.warning("Using the slower XLA attention, because the %s kernel %s", backend, reason)
    return "xla"


def check_kernel(blueprint: Blueprint, page_size: int) -> None:
    """Compare the kernel with the XLA version, at the shape that each device will see."""
    backend = blueprint.attention
    with jax.default_device(blueprint.mesh.local_devices[0]), blueprint.numerics():
        shape: dict[str, Any] = blueprint.head_shape
        sample = sample_batch(CHECK_ROWS, **shape, page_size=page_size, dtype=blueprint.dtype)
        expected = jax.jit(replace(blueprint, attention="xla", sizes=()).attend)(*sample)
        try:
            found = jax.block_until_ready(jax.jit(blueprint.attend)(*sample))
        except Exception as error:
            raise Error(
                f"the {backend} attention kernel failed; start with --attention xla ({brief(error)})"
            ) from error
    sums = np.abs(np.asarray(found[1]) - np.asarray(expected[1])).max()
    pools = np.array_equal(np.asarray(found[2], np.float32), np.asarray(expected[2], np.float32), equal_nan=True)
    difference = np.maximum(output_error(found[0], expected[0]), sums) if pools else np.inf
    if not difference <= TOLERANCE:  # NaN fails too
        raise Error(
            f"the {backend} attention kernel differs from the XLA version by {difference:.3g} on this device; "
            "start with --attention xla"
        )
    logger.info("The %s attention kernel agrees with the XLA version, to %.1e", backend, difference)


def output_error(found: Array, expected: Array) -> float:
    """The worst token's, to compare with `TOLERANCE`."""
    one, other = (np.asarray(output, np.float32).reshape(len(output), -1) for output in (found, expected))
    return float((np.linalg.norm(one - other, axis=1) / (np.linalg.norm(other, axis=1) + 1e-9)).max())
