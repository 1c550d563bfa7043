"""Holds a weight, with its scales if it has 8 bits, and rounds it to 8 bits or widens it.

The arrays are NumPy's as a model loads, and traced ones for an update that stays on the devices.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxserve.models.codes import Codes, fuse, stack
from pallas_kernels.matmul import LARGEST

CHUNK_VALUES = 2**20  # how many values a thread rounds at once


class Stored(NamedTuple):
    """A tensor, which is `[..., outputs, inputs]` if it is quantized. Its scales are float32."""

    values: np.ndarray
    scale: np.ndarray | None = None  # [..., outputs], or [..., outputs, blocks] for equal blocks of the inputs
    input_scale: np.ndarray | None = None  # [..., outputs]; what the activations were calibrated to, if they were

    @property
    def blocks(self) -> int:
        """How many scales each output has."""
        return 1 if self.scale is None else self.scale.size // math.prod(self.values.shape[:-1])

    def widened(self) -> np.ndarray:
        if self.scale is None:
            return self.values
        by_block = self.values.astype(np.float32).reshape(*self.values.shape[:-1], self.blocks, -1)
        by_block *= self._scales_for(self.blocks)[..., None]
        return by_block.reshape(self.values.shape)

    def fits(self, dtype: DTypeLike, blocks: int | None) -> bool:
        """Returns whether `to` would keep the values and scales as they are."""
        return bool(self.values.dtype == dtype) and (blocks or 1) % self.blocks == 0

    def to(self, dtype: DTypeLike, blocks: int | None = None) -> "Stored":
        """Returns this in another type. With 8 bits, it has a scale for each output, or for each of its `blocks`."""
        if np.dtype(dtype) not in LARGEST:
            return Stored(self.widened().astype(dtype, copy=False))
        kept = self if self.fits(dtype, blocks) else _quantize(self.widened(), np.dtype(dtype), blocks or 1)
        return kept._replace(scale=kept._scales_for(blocks) if blocks else kept._scales_for(1)[..., 0])

    def _scales_for(self, blocks: int) -> np.ndarray:
        """Returns `[..., outputs, blocks]`, for a multiple of its own blocks."""
        assert self.scale is not None
        return self.scale.reshape(*self.values.shape[:-1], -1).repeat(blocks // self.blocks, axis=-1)


type Held = Stored | Codes  # any weight on the host


def block_side(size: int, blocks: int) -> int:
    """Returns the side of a published block, which is a power of two. The last block may be cut short."""
    return 1 << (-(-size // blocks) - 1).bit_length()


def with_scales(values: np.ndarray, scale: np.ndarray, input_scale: np.ndarray | None) -> Stored:
    """Spreads published scales over the outputs.

    `scale` is for the tensor, each output or each block. `input_scale` is for the tensor or each expert.
    """

    def for_each_output(array: np.ndarray) -> np.ndarray:
        array = array.astype(np.float32).reshape(*array.shape, *[1] * (values.ndim - array.ndim))
        for axis, size in enumerate(values.shape[:-1]):
            array = array.take(np.arange(size) // block_side(size, array.shape[axis]), axis)
        return array

    scale = for_each_output(scale)
    inputs = values.shape[-1]
    side = block_side(inputs, scale.shape[-1])
    scale = scale[..., np.arange(0, inputs, math.gcd(side, inputs)) // side] if scale.shape[-1] > 1 else scale[..., 0]
    return Stored(values, scale, None if input_scale is None else for_each_output(input_scale.ravel())[..., 0])


def without_codes(held: Held) -> Stored:
    """Multiplies 4-bit weights out, and leaves any others as they are."""
    return Stored(held.widened()) if isinstance(held, Codes) else held


def join_parts(parts: Sequence[Held]) -> Held:
    """Joins the outputs of a fused matrix's parts."""
    codes = _alike_codes(parts)
    return fuse(codes) if codes else _concatenate(list(map(without_codes, parts)))


def stack_experts(experts: Sequence[Held]) -> Held:
    if codes := _alike_codes(experts):
        return stack(codes)
    return _concatenate([jax.tree.map(lambda array: array[None], without_codes(expert)) for expert in experts])


def map_experts(change: Callable[[Held], Held], held: Held, count: int) -> Held:
    """Changes one expert at a time. In float32, the largest models' experts would take 45 GB for one matrix."""

    def arrays_of(weight: Held) -> dict[str, Any]:
        return {name: field for name, field in weight._asdict().items() if isinstance(field, np.ndarray)}

    stacked: dict[str, Any] = {}
    for expert in range(count):
        changed = change(held._replace(**{name: array[expert] for name, array in arrays_of(held).items()}))
        for name, array in arrays_of(changed).items():
            if expert == 0:
                stacked[name] = np.empty((count, *array.shape), array.dtype)
            stacked[name][expert] = array
    return changed._replace(**stacked)


def _alike_codes(parts: Sequence[Held]) -> list[Codes]:
    """Returns the parts if all have 4 bits in one scheme, and otherwise none."""
    codes = [part for part in parts if isinstance(part, Codes)]
    return codes if len(codes) == len(parts) and len({part.scheme for part in codes}) == 1 else []


def _concatenate(parts: Sequence[Stored]) -> Stored:
    """Joins along the first axis. The parts are multiplied out unless all are quantized to one type."""
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].values.dtype
    if any(part.scale is None or part.values.dtype != dtype for part in parts):
        return Stored(_end_to_end([part.widened() for part in parts]))
    blocks = math.lcm(*(part.blocks for part in parts))
    fields = zip(*(part.to(dtype, blocks if blocks > 1 else None) for part in parts), strict=True)
    values, *scales = (None if any(one is None for one in field) else _end_to_end(field) for field in fields)
    assert values is not None
    return Stored(values, *scales)


def _end_to_end(arrays: Sequence[Any]) -> Any:
    return arrays[0].__array_namespace__().concatenate(arrays)


def _quantize(wide: np.ndarray, dtype: np.dtype, blocks: int) -> Stored:
    rows = wide.reshape(-1, wide.shape[-1] // blocks)
    values, scale = (_round_in_chunks if isinstance(rows, np.ndarray) else _round_rows)(rows, dtype)
    return Stored(values.reshape(wide.shape), scale.reshape(*wide.shape[:-1], blocks))


def _round_rows(rows: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values and each row's scale."""
    xp = rows.__array_namespace__()
    largest = LARGEST[dtype]
    rows = rows.astype(np.float32)
    scale = xp.maximum(abs(rows).max(axis=1), 1e-30) / largest
    rows = xp.clip(rows / scale[:, None], -largest, largest)
    return (xp.rint(rows) if dtype == np.int8 else rows).astype(dtype), scale


def _round_in_chunks(rows: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    values = np.empty(rows.shape, dtype)
    scale = np.empty(len(rows), np.float32)
    step = CHUNK_VALUES // rows.shape[1] + 1

    def round_chunk(start: int) -> None:
        some = slice(start, start + step)
        values[some], scale[some] = _round_rows(rows[some], dtype)

    with ThreadPoolExecutor() as threads:
        list(threads.map(round_chunk, range(0, len(rows), step)))
    return values, scale
