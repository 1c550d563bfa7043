"""Rounds a matrix to 4 bits, with no data to calibrate on.

The function of each format takes float32 `[rows, groups, group]`. The arrays are NumPy's as a model loads, and
traced ones for an update that stays on the devices.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.models.codes import E2M1, Codes, join_nibbles, pad_columns
from pallas_kernels import round_up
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
    on_host = isinstance(wide, np.ndarray)
    step = CHUNK_VALUES // inputs + 1 if on_host else len(rows)

    def round_chunk(start: int) -> _Rounded:
        chunk = pad_columns(rows[start : start + step].astype(np.float32), round_up(inputs, group))
        chunk = (np.ascontiguousarray(chunk) if on_host else chunk).reshape(len(chunk), -1, group)
        if scale_dtype.itemsize > 1:
            rounded = _integers(chunk, scale_dtype, zero_points)
        else:
            rounded = _mxfp4(chunk) if scale_dtype == np.uint8 else _nvfp4(chunk)
        return rounded._replace(codes=join_nibbles(rounded.codes.reshape(len(chunk), -1)[:, :inputs]))

    def joined(chunks: tuple[np.ndarray, ...]) -> np.ndarray:
        return wide.__array_namespace__().concatenate(chunks).reshape(*wide.shape[:-1], *chunks[0].shape[1:])

    with ThreadPoolExecutor() as threads:
        rounded = list((threads.map if on_host else map)(round_chunk, range(0, len(rows), step)))
    codes, scale, *rest = zip(*rounded, strict=True)
    optional = (None if chunks[0] is None else joined(chunks) for chunks in rest)
    return Codes(inputs, group, joined(codes), joined(scale), *optional)


def _integers(values: np.ndarray, scale_dtype: np.dtype, zero_points: bool) -> _Rounded:
    """Tries a few grids for each group, fits the scale to each by least squares, and keeps the one that errs least.

    Large weights count for more in the error. Plain squares would clip them, and a model depends on them most.
    """
    xp = values.__array_namespace__()
    low = xp.minimum(values.min(axis=-1), 0)
    high = xp.maximum(values.max(axis=-1), 0)
    # Without zero points there is one more code below 0 than above, so the scale's sign turns the peak that way.
    span = (high - low) / TOP if zero_points else xp.where(high > -low, high, low) / -MIDDLE
    unit = xp.where(span == 0, 1, span)
    values = values / unit[..., None]
    weights = xp.square(values)
    weights += weights.mean(axis=-1, keepdims=True)
    weighted = weights * values

    def grid(stretch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each value's code less the zero point, and that point."""
        centred = xp.rint(TOP / 2 - (high + low) / unit / 2 / stretch).clip(0, TOP)
        zero = (centred if zero_points else xp.full_like(centred, MIDDLE))[..., None]
        steps = xp.rint(values / stretch[..., None])
        return xp.minimum(xp.maximum(steps, -zero), TOP - zero), zero

    stretches = xp.array(STRETCHES, np.float32)
    fits = []
    for stretch in stretches:
        steps, _ = grid(xp.full_like(unit, stretch))
        agreement = xp.einsum("rgi,rgi->rg", weighted, steps)
        scale = agreement / xp.maximum(xp.einsum("rgi,rgi->rg", weights * steps, steps), 1e-30)
        fits.append((scale, scale * agreement))  # the second is how much of the error that fit removes
    scales, gains = zip(*fits, strict=True)
    best = xp.stack(gains).argmax(axis=0)
    steps, zero = grid(stretches[best])
    scale = (xp.choose(best, scales, mode="clip") * span).astype(scale_dtype)
    return _Rounded((steps + zero).astype(np.uint8), scale, zero[..., 0].astype(np.uint8) if zero_points else None)


def _mxfp4(values: np.ndarray) -> _Rounded:
    """Takes the least power of two under which the group's peak is not clipped."""
    xp = values.__array_namespace__()
    least = np.finfo(np.float32).smallest_normal
    exponent = xp.ceil(xp.log2(xp.maximum(abs(values).max(axis=-1) / E2M1.max(), least)))
    scale = xp.ldexp(np.float32(1), exponent.astype(np.int32))
    return _Rounded(_floats(values, scale), (exponent + E8M0_BIAS).astype(np.uint8))


def _nvfp4(values: np.ndarray) -> _Rounded:
    """Takes a float32 scale for each row, under which the row's largest group has the largest 8-bit scale."""
    xp = values.__array_namespace__()
    wanted = abs(values).max(axis=-1) / E2M1.max()
    output_scale = xp.maximum(wanted.max(axis=-1, keepdims=True) / LARGEST[jnp.dtype(jnp.float8_e4m3fn)], 1e-30)
    scale = (wanted / output_scale).astype(jnp.float8_e4m3fn)
    return _Rounded(_floats(values, scale.astype(np.float32) * output_scale), scale, None, output_scale[:, 0])


def _floats(values: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Returns the nearest codes of E2M1, with ties to even. XLA cannot read the bits of its own 4-bit floats."""
    xp = values.__array_namespace__()
    values = values / xp.where(scale == 0, 1, scale)[..., None]
    sizes = abs(values)
    codes: np.ndarray = xp.signbit(values).astype(np.uint8) << 3
    for code, midpoint in enumerate((E2M1[:7] + E2M1[1:8]) / 2):
        codes += sizes >= midpoint if code % 2 else sizes > midpoint
    return codes
