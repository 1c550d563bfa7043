"""Rounds weights to 8 bits on the host, with a scale for each output, and back."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.matmul import LARGEST

PIECE = 2**20  # values that a thread rounds at once


class Stored(NamedTuple):
    """`[..., outputs, inputs]`, and if it is quantized a float32 `[..., outputs]` to multiply it by."""

    values: np.ndarray
    scale: np.ndarray | None = None

    def widened(self) -> np.ndarray:
        return self.values if self.scale is None else self.values.astype(np.float32) * self.scale[..., None]

    def to(self, dtype: DTypeLike) -> "Stored":
        if self.values.dtype == dtype:
            return self
        if np.dtype(dtype) in LARGEST:
            return _quantize(self.widened(), np.dtype(dtype))
        return Stored(self.widened().astype(dtype, copy=False))


def with_scales(values: np.ndarray, scale: np.ndarray) -> Stored:
    """`scale` is for the tensor, each output or each block. Blocks are multiplied out, as the matmul has none."""
    scale = scale.astype(np.float32).reshape(*scale.shape, *[1] * (values.ndim - scale.ndim))
    for axis, (size, blocks) in enumerate(zip(values.shape, scale.shape, strict=True)):
        if blocks > 1:  # a block's side is a power of two, and the last may be cut short
            scale = scale.take(np.arange(size) >> (-(-size // blocks) - 1).bit_length(), axis)
    if scale.shape[-1] > 1:
        return Stored(values.astype(np.float32) * scale)
    return Stored(values, np.broadcast_to(scale[..., 0], values.shape[:-1]))


def concatenate(parts: Sequence[Stored]) -> Stored:
    """Along the first axis."""
    if len(parts) == 1:
        return parts[0]
    scales = [part.scale for part in parts if part.scale is not None]
    if len(scales) == len(parts) and len({part.values.dtype for part in parts}) == 1:
        return Stored(np.concatenate([part.values for part in parts]), np.concatenate(scales))
    return Stored(np.concatenate([part.widened() for part in parts]))


def _quantize(wide: np.ndarray, dtype: np.dtype) -> Stored:
    lines, largest = wide.reshape(-1, wide.shape[-1]), LARGEST[dtype]
    values, scale, step = np.empty(lines.shape, dtype), np.empty(len(lines), np.float32), PIECE // lines.shape[1] + 1

    def piece(start: int) -> None:
        some, part = slice(start, start + step), lines[start : start + step].astype(np.float32)
        scale[some] = np.maximum(np.abs(part).max(axis=1), 1e-30) / largest
        part = np.clip(part / scale[some, None], -largest, largest)
        values[some] = np.rint(part) if dtype == np.int8 else part

    with ThreadPoolExecutor() as threads:
        list(threads.map(piece, range(0, len(lines), step)))
    return Stored(values.reshape(wide.shape), scale.reshape(wide.shape[:-1]))
