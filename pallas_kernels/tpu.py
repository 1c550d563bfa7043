"""What the TPU kernels of the dense and the grouped matmul share."""

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

LANES = 128
INTERPRETER = pltpu.InterpretParams(detect_races=True)


def unsupported_type(dtype: DTypeLike) -> str | None:
    """Returns why a kernel cannot take activations of this type, or None."""
    name = jnp.dtype(dtype).name
    return None if name in ("bfloat16", "float32") else f"needs bfloat16 or float32, not {name}"
