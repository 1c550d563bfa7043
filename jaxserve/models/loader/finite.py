"""Refuses weights that are not finite."""

import math

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.models.codes import Codes
from jaxserve.models.loader.sources import Name
from jaxserve.models.stored import Held
from jaxserve.utils.errors import InvalidArgument


def check_finite(name: Name, stored: Held, dtype: DTypeLike) -> None:
    """Raises unless the tensor is finite both as it is stored and once it has been converted to `dtype`.

    One NaN among the weights would spoil every request, and pass every health check.
    """
    factors = (stored.float_scale, stored.output_scale) if isinstance(stored, Codes) else stored  # any code is finite
    check_largest(name, math.prod(_largest_magnitude(factor) for factor in factors if factor is not None), dtype)


def check_largest(name: Name, largest: float, dtype: DTypeLike) -> None:
    """Raises unless a tensor's largest magnitude, which is NaN if it has one, is finite in `dtype`."""
    wide = np.dtype(dtype if np.dtype(dtype).itemsize > 1 else np.float32)  # which 8-bit scales are widened to
    if largest <= float(jnp.finfo(wide).max):
        return
    fault = "NaN" if math.isnan(largest) else "an infinity" if math.isinf(largest) else f"a value too large for {wide}"
    layer = "" if name.layer is None else f" of layer {name.layer}"
    raise InvalidArgument(f"the weights are not finite: {name.module}.{name.kind}{layer} holds {fault}")


def _largest_magnitude(values: np.ndarray) -> float:
    """Returns NaN if there is one. Compares bit patterns, which is far quicker than `isfinite` for narrow floats.

    As signed integers the largest pattern is the positive value furthest from zero, and as unsigned ones the negative
    value. In both orders infinity comes after every number, and NaN after that.
    """
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return float(np.iinfo(values.dtype).max)
    ends = [values.view(f"{kind}{values.itemsize}").max().view(values.dtype) for kind in "iu"]
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return float(np.abs(np.array(ends).astype(np.float64)).max())
