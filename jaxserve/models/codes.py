"""Holds a matrix of 4-bit weights on the host, in one form for every published format and every kind of device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxserve.config.model import Scheme
from pallas_kernels.four_bit.layout import MIDDLE

E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)  # the value of each code
BY_OUTPUT = "codes", "scale", "zero", "output_scale", "order_of_output"  # the fields that have an axis of outputs


class Codes(NamedTuple):
    """A matrix `[*experts, outputs, inputs]`. The scales' type says what a code means, as in `four_bit/layout.py`.

    GPTQ's activation order scatters each group among the inputs. Here a group's inputs are neighbours, and
    `input_order` says which input each column belongs to. The parts of a fused matrix may each have their own order.
    """

    inputs: int
    group: int  # how many inputs share a scale; the last group may have fewer
    codes: np.ndarray  # uint8 [*experts, outputs, inputs / 2], with each even column in the low nibble
    scale: np.ndarray  # [*experts, outputs, groups]
    zero: np.ndarray | None = None  # uint8, in the same shape
    output_scale: np.ndarray | None = None  # float32 [*experts, outputs]
    input_order: np.ndarray | None = None  # int32 [*experts, orders, inputs]
    order_of_output: np.ndarray | None = None  # uint8 [*experts, outputs], if there are several orders

    @property
    def scheme(self) -> Scheme:
        return "int4" if self.scale.itemsize > 1 else "mxfp4" if self.scale.dtype == np.uint8 else "nvfp4"

    @property
    def orders(self) -> int:
        return 0 if self.input_order is None else self.input_order.shape[-2]

    @property
    def float_scale(self) -> np.ndarray:
        """The groups' scales in a floating-point type, which E8M0 is not stored as."""
        return self.scale.view(jnp.float8_e8m0fnu) if self.scale.dtype == np.uint8 else self.scale

    def widened(self) -> np.ndarray:
        """Returns the weights in float32, with the inputs in their own order."""
        codes = split_nibbles(self.codes)[..., : self.inputs]
        group = np.arange(self.inputs) // self.group
        scale = self.float_scale.astype(np.float32)
        if self.output_scale is not None:
            scale *= self.output_scale[..., None]
        if self.scheme != "int4":
            values = E2M1[codes]
        else:
            values = codes.astype(np.float32)
            values -= MIDDLE if self.zero is None else self.zero.take(group, axis=-1)
        values *= scale.take(group, axis=-1)
        if self.input_order is None:
            return values
        columns = np.split(np.argsort(self.input_order), self.orders, axis=-2)
        in_each_order = [np.take_along_axis(values, one, axis=-1) for one in columns]
        chosen = self.order_of_output
        return in_each_order[0] if chosen is None else np.choose(chosen[..., None], in_each_order)

    def take_outputs(self, rows: np.ndarray) -> "Codes":
        arrays = {name: array for name in BY_OUTPUT if (array := getattr(self, name)) is not None}
        return self._replace(**{name: array.take(rows, self.codes.ndim - 2) for name, array in arrays.items()})

    def with_zeros(self) -> "Codes":
        """Returns the same weights with zero points, which are written out if they were implied."""
        return self._replace(zero=np.full(self.scale.shape, MIDDLE, np.uint8)) if self.zero is None else self

    def with_orders(self, count: int) -> "Codes":
        """Returns the same weights with at least so many orders. No output uses the further ones."""
        if count <= self.orders:
            return self
        *experts, outputs, _ = self.codes.shape
        order = np.tile(np.arange(self.inputs, dtype=np.int32), (*experts, count, 1))
        if self.input_order is not None:
            order[..., : self.orders, :] = self.input_order
        chosen = self.order_of_output
        if chosen is None and count > 1:
            chosen = np.zeros((*experts, outputs), np.uint8)
        return self._replace(input_order=order, order_of_output=chosen)

    def regrouped(self, inputs: int, group: int) -> "Codes":
        """Returns the matrix padded to so many inputs, in whole groups that each lie within one of its own."""
        source = np.minimum(np.arange(0, inputs, group) // self.group, self.scale.shape[-1] - 1)
        scale = self.scale.take(source, axis=-1)
        zero = None if self.zero is None else self.zero.take(source, axis=-1)
        order = self.input_order
        if order is not None:
            padding = np.tile(np.arange(self.inputs, inputs, dtype=np.int32), (*order.shape[:-1], 1))
            order = np.concatenate([order, padding], axis=-1)
        codes = pad_columns(self.codes, inputs // 2)
        return self._replace(inputs=inputs, group=group, codes=codes, scale=scale, zero=zero, input_order=order)


def split_nibbles(words: np.ndarray) -> np.ndarray:
    """Returns a uint8 for each nibble along the last axis, the least significant first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype("<u2")
    nibbles: np.ndarray = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return nibbles


def join_nibbles(nibbles: np.ndarray) -> np.ndarray:
    """Undoes `split_nibbles`, into bytes. An odd nibble at the end is paired with 0."""
    even = pad_columns(nibbles, nibbles.shape[-1] + nibbles.shape[-1] % 2)
    pairs = (np.ascontiguousarray(even) if isinstance(even, np.ndarray) else even).view("<u2")
    joined: np.ndarray = (pairs | pairs >> 4).astype(np.uint8)
    return joined


def pad_columns(array: np.ndarray, size: int) -> np.ndarray:
    missing = size - array.shape[-1]
    return array.__array_namespace__().pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def distinct_orders(orders: Sequence[np.ndarray | None]) -> list[bytes]:
    """Returns the orders of a fused matrix's parts, each once, or none if every part has its inputs in place."""
    if all(order is None for order in orders):
        return []
    return list(dict.fromkeys(map(_order_key, orders)))


def _order_key(order: np.ndarray | None) -> bytes:
    return b"" if order is None else order.tobytes()


def fuse(parts: Sequence[Codes]) -> Codes:
    """Joins the outputs of matrices that have one order each, or none."""
    if len(parts) == 1:
        return parts[0]
    orders = distinct_orders([part.input_order for part in parts])
    if not orders:
        return _joined(parts, np.concatenate)
    numbers = [orders.index(_order_key(part.input_order)) for part in parts]
    parts = [part.with_orders(1) for part in parts]
    fused = _joined(parts, np.concatenate)
    assert fused.input_order is not None
    chosen = np.repeat(np.array(numbers, np.uint8), [len(part.codes) for part in parts])
    return fused._replace(
        input_order=fused.input_order[np.unique(numbers, return_index=True)[1]],
        order_of_output=chosen if len(orders) > 1 else None,
    )


def stack(experts: Sequence[Codes]) -> Codes:
    """Gives the matrices an axis of experts. Each gets as many orders as any has."""
    most = max(expert.orders for expert in experts)
    return _joined([expert.with_orders(most) for expert in experts], np.stack)


def _joined(parts: Sequence[Codes], join: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Codes:
    """Joins each of the parts' arrays, once they agree on having zero points and on their scales' type."""
    if any(part.zero is not None for part in parts):
        parts = [part.with_zeros() for part in parts]
    if len({part.scale.dtype for part in parts}) > 1:
        parts = [part._replace(scale=part.scale.astype(np.float32)) for part in parts]

    fields = zip(*(part[2:] for part in parts), strict=True)
    codes, scale, *rest = (None if field[0] is None else join(field) for field in fields)
    assert codes is not None and scale is not None
    return Codes(parts[0].inputs, parts[0].group, codes, scale, *rest)
