"""Puts 4-bit weights in a device's order. It takes NumPy's arrays, or JAX's to do so on the devices."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from pallas_kernels.four_bit.layout import TILE_COLUMNS, TILE_INPUTS, TILE_OUTPUTS, WORD, Layout, Packed


def pack(
    layout: Layout,
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None = None,
    output_scales: np.ndarray | None = None,
) -> Packed:
    """Returns the whole matrix's arrays, as `layout.shapes` describes them after any axis of experts.

    Args:
        codes: uint8 `[*experts, outputs, inputs / 2]`, with each even input's code in the low nibble.
        scales: `[*experts, outputs, groups]`. They are repeated if the layout has more groups.
        zeros: uint8, in the same shape.
        output_scales: float32 `[*experts, outputs]`.
    """
    matrices = codes.reshape(-1, *codes.shape[-2:])
    dtype, axes = layout.shapes()[0]
    if isinstance(matrices, np.ndarray):
        words = np.empty((len(matrices), *axes.values()), dtype)
        with ThreadPoolExecutor() as threads:
            list(threads.map(partial(_pack_codes, layout), matrices, words))
    else:
        words = _pack_on_devices(layout, matrices)
    return Packed(
        layout,
        words.reshape(*codes.shape[:-2], *words.shape[1:]),
        _by_group(layout, scales),
        None if zeros is None else _by_group(layout, zeros),
        None if output_scales is None else _pad_shares(output_scales, -1, layout.output_shards, layout.padded_outputs),
    )


def _pack_codes(layout: Layout, codes: np.ndarray, words: np.ndarray) -> None:
    """Fills `words` with one matrix, a few outputs at a time, so that the transposition stays in the cache."""
    codes = np.ascontiguousarray(_padded(layout, codes))
    for start in range(0, len(codes), TILE_OUTPUTS):
        rows = codes[start : start + TILE_OUTPUTS]
        if layout.tiled:
            words[start // TILE_OUTPUTS] = _tiles(rows)
        else:
            words[:, start : start + TILE_OUTPUTS] = rows.view("<u4").T


def _pack_on_devices(layout: Layout, codes: Array) -> Array:
    """Takes `[matrices, outputs, inputs / 2]` to each matrix's words."""
    words = _padded(layout, codes).view(np.uint32)
    if not layout.tiled:
        return words.swapaxes(1, 2)
    words = words.reshape(len(codes), -1, TILE_OUTPUTS, words.shape[2] * WORD // TILE_INPUTS, TILE_INPUTS // WORD)
    shifts = 4 * np.arange(WORD, dtype=np.uint32)
    nibbles = words.swapaxes(2, 3)[..., None] >> shifts & 15  # [..., outputs, nibbles, columns]
    halfwords = (nibbles << shifts[: TILE_INPUTS // WORD, None]).sum(axis=-2).astype(np.uint16)
    return halfwords.reshape(*halfwords.shape[:3], -1)


def _padded(layout: Layout, codes: Any) -> Any:
    codes = _pad_shares(codes, -2, layout.output_shards, layout.padded_outputs)
    return _pad_shares(codes, -1, layout.input_shards, layout.padded_inputs // 2)


def _tiles(rows: np.ndarray) -> np.ndarray:
    """Takes the codes of `TILE_OUTPUTS` outputs to uint16 `[inputs / 32, 64 * 8]`."""
    by_nibble = rows.view("<u4").reshape(TILE_OUTPUTS, -1, TILE_INPUTS // TILE_COLUMNS).T  # [nibbles, tiles, outputs]
    pairs = np.ascontiguousarray(by_nibble).view(np.uint8).astype("<u4")  # two neighbouring columns in each
    spread = (pairs | pairs << 12) & 0x000F000F
    halfwords = (spread[0] | spread[1] << 4 | spread[2] << 8 | spread[3] << 12).view("<u2")
    return np.asarray(halfwords)


def _by_group(layout: Layout, values: np.ndarray) -> np.ndarray:
    values = values.repeat(layout.inputs * layout.input_shards // layout.group // values.shape[-1], axis=-1)
    values = _pad_shares(values, -1, layout.input_shards, layout.groups)
    values = _pad_shares(values, -2, layout.output_shards, layout.padded_outputs)
    if layout.tiled:
        values = values.reshape(*values.shape[:-2], -1, TILE_OUTPUTS, values.shape[-1])
    return values.swapaxes(-1, -2).copy()


def _pad_shares(values: np.ndarray, axis: int, shards: int, size: int) -> np.ndarray:
    """Pads each device's share of the axis to `size`, with zeros."""
    if values.shape[axis] == shards * size:
        return values
    shape = list(values.shape)
    shape[axis] = size - shape[axis] // shards
    xp = values.__array_namespace__()
    padding = xp.zeros(shape, values.dtype)
    return xp.concatenate([part for share in xp.split(values, shards, axis) for part in (share, padding)], axis)
