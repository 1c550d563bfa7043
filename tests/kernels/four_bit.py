"""The kinds of 4-bit weights, and their values by the formats' own definitions."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.four_bit import Layout

KINDS = {
    "symmetric": {"group": 128, "scale_dtype": jnp.bfloat16},
    "zero_points": {"group": 32, "scale_dtype": jnp.float16, "has_zeros": True},
    "whole_rows": {"group": None, "scale_dtype": jnp.float32, "has_zeros": True},
    "mxfp4": {"group": 32, "scale_dtype": jnp.uint8},
    "nvfp4": {"group": 16, "scale_dtype": jnp.float8_e4m3fn, "has_output_scales": True},
}


def layout_of(kind, outputs, inputs, **more):
    form = KINDS[kind] | more
    return Layout.of(outputs, inputs, **form | {"group": form["group"] or inputs})


def values_of(codes, scales, zeros, output_scales):
    """Returns float64 `[*experts, outputs, inputs]`, given the arguments of `pack`."""
    codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*scales.shape, -1)
    if scales.itemsize == 1:
        values = codes.view(jnp.float4_e2m1fn).astype(float)
    else:
        values = codes - (8.0 if zeros is None else zeros[..., None].astype(float))
    scales = (scales.view(jnp.float8_e8m0fnu) if scales.dtype == np.uint8 else scales).astype(float)
    values = (values * scales[..., None]).reshape(*scales.shape[:-1], -1)
    return values if output_scales is None else values * output_scales[..., None]
