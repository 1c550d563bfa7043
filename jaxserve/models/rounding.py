"""Rounds a matrix to 4 bits, with no data to calibrate on. Each function takes float32 `[rows, groups, group]`."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.models.codes import E2M1, Codes, join_nibbles, pad_columns
from pallas_kernels.four_bit.layout import MIDDLE
from pallas_kernels.matmul import LARGEST

CHUNK_VALUES = 2**17  # how many values a thread rounds at once, which is few enough to stay in its cache
TOP = 15  # the largest code
STRETCHES = 1.03, 1.0, 0.97, 0.94  # the grids that are tried, as shares of a group's range
E8M0_BIAS = 127


class _Rounded(NamedTuple):
    codes: np.ndarray  # one in each byte
    scale: np.ndarray
    zero: np.ndarray | None = None
    output_scale: np.ndarray | None = None


def round_to_codes(wide: np.ndarray, group: int, scale_dtype: np.dtype, *, zero_points: bool) -> Codes:
    """Rounds `[*experts, outputs, inputs]` to the format that the scales' type stands for."""
    inputs = wide.shape[-1]
    rows = wide.reshape(-1, inputs)
    group = min(group, inputs)
    step = CHUNK_VALUES // inputs + 1

    def round_chunk(start: int) -> _Rounded:
        chunk = pad_columns(rows[start : start + step].astype(np.float32), inputs + -inputs % group)
        chunk = np.ascontiguousarray(chunk).reshape(len(chunk), -1, group)
        if scale_dtype.itemsize > 1:
            rounded = _integers(chunk, scale_dtype, zero_points)
        else:
            rounded = _mxfp4(chunk) if scale_dtype == np.uint8 else _nvfp4(chunk)
        return rounded._replace(codes=join_nibbles(rounded.codes.reshape(len(chunk), -1)[:, :inputs]))

    def joined(chunks: tuple[np.ndarray, ...]) -> np.ndarray:
        return np.concatenate(chunks).reshape(*wide.shape[:-1], *chunks[0].shape[1:])

    with ThreadPoolExecutor() as threads:
        codes, scale, *rest = zip(*threads.map(round_chunk, range(0, len(rows), step)), strict=True)
    optional = (None if chunks[0] is None else joined(chunks) for chunks in rest)
    return Codes(inputs, group, joined(codes), joined(scale), *optional)


def _integers(values: np.ndarray, scale_dtype: np.dtype, zero_points: bool) -> _Rounded:
    """Tries a few grids for each group, fits the scale to each by least squares, and keeps the one that errs least.

    Large weights count for more in the error. Plain squares would clip them, and a model depends on them most.
    """
    low = np.minimum(values.min(axis=-1), 0)
    high = np.maximum(values.max(axis=-1), 0)
    # Without zero points there is one more code below 0 than above, so the scale's sign turns the peak that way.
    span = (high - low) / TOP if zero_points else np.where(high > -low, high, low) / -MIDDLE
    unit = np.where(span == 0, 1, span)
    values = values / unit[..., None]
    weights = np.square(values)
    weights += weights.mean(axis=-1, keepdims=True)
    weighted = weights * values

    def grid(stretch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each value's code less the zero point, and that point."""
        centred = np.rint(TOP / 2 - (high + low) / unit / 2 / stretch).clip(0, TOP)
        zero = (centred if zero_points else np.full_like(centred, MIDDLE))[..., None]
        steps = np.rint(values / stretch[..., None])
        return np.minimum(np.maximum(steps, -zero, out=steps), TOP - zero, out=steps), zero

    stretches = np.array(STRETCHES, np.float32)
    fits = []
    for stretch in stretches:
        steps, _ = grid(np.full_like(unit, stretch))
        agreement = np.einsum("rgi,rgi->rg", weighted, steps)
        scale = agreement / np.maximum(np.einsum("rgi,rgi->rg", weights * steps, steps), 1e-30)
        fits.append((scale, scale * agreement))  # the second is how much of the error that fit removes
    scales, gains = zip(*fits, strict=True)
    best = np.argmax(gains, axis=0)
    steps, zero = grid(stretches[best])
    scale = (np.choose(best, scales) * span).astype(scale_dtype)
    return _Rounded((steps + zero).astype(np.uint8), scale, zero[..., 0].astype(np.uint8) if zero_points else None)


def _mxfp4(values: np.ndarray) -> _Rounded:
    """Takes the least power of two under which the group's peak is not clipped."""
    least = np.finfo(np.float32).smallest_normal
    exponent = np.ceil(np.log2(np.maximum(np.abs(values).max(axis=-1) / E2M1.max(), least)))
    return _Rounded(_floats(values, np.exp2(exponent)), (exponent + E8M0_BIAS).astype(np.uint8))


def _nvfp4(values: np.ndarray) -> _Rounded:
    wanted = np.abs(values).max(axis=-1) / E2M1.max()
    output_scale = np.maximum(wanted.max(axis=-1, keepdims=True) / LARGEST[jnp.dtype(jnp.float8_e4m3fn)], 1e-30)
    scale = (wanted / output_scale).astype(jnp.float8_e4m3fn)
    return _Rounded(_floats(values, scale.astype(np.float32) * output_scale), scale, None, output_scale[:, 0])


def _floats(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Returns the codes of E2M1, a type that saturates."""
    codes: np.ndarray = (values / np.where(scale == 0, 1, scale)[..., None]).astype(jnp.float4_e2m1fn).view(np.uint8)
    return codes
