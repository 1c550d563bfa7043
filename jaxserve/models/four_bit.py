"""The quantization method for 4-bit weights, in any of their schemes. Activations are not rounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.config.model import Scaling, Scheme
from jaxserve.models.codes import Codes
from jaxserve.models.packed import PackedMatrix
from jaxserve.models.quantization import Arrays, Axis, Describe, QuantizationMethod
from jaxserve.models.rounding import round_to_codes
from jaxserve.models.sharding import RULES, TENSOR
from jaxserve.models.stored import Held
from pallas_kernels import round_up
from pallas_kernels.four_bit import Packed, pack
from pallas_kernels.four_bit.layout import WORD
from pallas_kernels.grouped_matmul import GroupedWeights, grouped_matmul
from pallas_kernels.grouped_matmul.layout import gate, group_of_rows

if TYPE_CHECKING:
    from jaxserve.models.context import ModelContext

SMALLEST_GROUP = 16  # that a stored group is cut into; below it, the scales would take more room than padding does
PADDED_GROUP = 64  # the most inputs to whose multiple a device's share is padded


@dataclass(frozen=True)
class FourBit(QuantizationMethod):
    """The weights stay packed on the devices, and the activations are padded and put in order to suit them.

    If a fused matrix's parts have different activation orders, it is multiplied once in each, and every output takes
    its own order's product. That is slow and exact. Tools give parts with the same inputs the same order.
    """

    scheme: Scheme
    scaling: Scaling
    orders: int  # how many activation orders a matrix has room for
    inputs: int = 0  # this and the next are set by `for_matrix`
    _packed: PackedMatrix | None = None

    @property
    def packed(self) -> PackedMatrix:
        assert self._packed
        return self._packed

    @property
    def _padded_inputs(self) -> int:
        return self.packed.layout.inputs * self.packed.layout.input_shards

    @property
    def _group(self) -> int:
        """How many inputs share a scale in the checkpoint."""
        return min(self.scaling.block or self.inputs, self.inputs)

    def for_matrix(self, model_context: "ModelContext", outputs: Axis, inputs: Axis) -> "FourBit":
        ((axis, width),) = inputs.items()
        shards = model_context.mesh.shape[TENSOR] if RULES[axis] else 1
        share = width // shards
        block = self.scaling.block
        if block is None or block >= width:  # one group, which padding only lengthens
            share = round_up(share, WORD)
            block = share
        elif math.gcd(block, share) < min(block, SMALLEST_GROUP):
            share = round_up(share, math.gcd(block, PADDED_GROUP))
        packed = PackedMatrix.of(
            model_context,
            outputs,
            {axis: share * shards},
            group=block,
            scale_dtype=jnp.dtype(self.scaling.scale_dtype),
            has_zeros=self.scaling.zero_points,
            has_output_scales=self.scheme == "nvfp4",
        )
        return replace(self, inputs=width, _packed=packed)

    def describe(self, array: Describe, experts: Axis, outputs: Axis, inputs: Axis) -> Arrays:
        codes, scale, zero, output_scale = self.packed.describe(experts)
        padded = dict.fromkeys(inputs, self._padded_inputs)
        input_order = array(jnp.int32, **experts, parts=self.orders, **padded) if self.orders else None
        order_of_output = array(jnp.uint8, **experts, **outputs) if self.orders > 1 else None
        return Arrays(codes, scale, None, zero, output_scale, input_order, order_of_output)

    def has_same_type(self, stored: Held, described: Arrays) -> bool:
        return isinstance(stored, Codes)

    def keeps(self, stored: Held, described: Arrays) -> bool:
        if not isinstance(stored, Codes) or stored.scheme != self.scheme or stored.orders > self.orders:
            return False
        scale_dtype = self.packed.layout.scale_dtype
        return (
            (stored.group == self.inputs or stored.group % self._group == 0)
            and scale_dtype in (stored.scale.dtype, np.float32)
            and (stored.zero is None or self.scaling.zero_points)
        )

    def convert(self, stored: Held, described: Arrays) -> Held:
        if self.keeps(stored, described):
            return stored
        scale_dtype = self.packed.layout.scale_dtype
        return round_to_codes(stored.widened(), self._group, scale_dtype, zero_points=self.scaling.zero_points)

    def device_arrays(self, converted: Codes) -> Arrays:
        layout = self.packed.layout
        held = converted.with_zeros() if layout.has_zeros else converted
        held = held.with_orders(self.orders).regrouped(self._padded_inputs, layout.group)
        packed = pack(layout, held.codes, held.scale.astype(layout.scale_dtype), held.zero, held.output_scale)
        codes, scale, zero, output_scale = packed.arrays
        return Arrays(codes, scale, None, zero, output_scale, held.input_order, held.order_of_output)

    def matmul(self, x: Array, arrays: Arrays, dtype: DTypeLike | None) -> Array:
        products = [self.packed.matmul(one, _packed_arrays(arrays), dtype) for one in self._in_each_order(x, arrays)]
        return _own_products(products, arrays.order_of_output)

    def split_matmul(self, x: Array, arrays: Arrays) -> Array | None:
        if self.orders > 1:
            return None
        (ordered,) = self._in_each_order(x, arrays)
        return self.packed.parts(ordered, _packed_arrays(arrays))

    def grouped_matmul(self, x: Array, arrays: Arrays, offsets: Array, *, sliced: bool, **settings: Any) -> Array:
        """Runs on one device. With several orders the gate is applied here, once each output has its product."""
        layout = self.packed.layout
        matrices = GroupedWeights(Packed(layout, *_packed_arrays(arrays)))

        def multiply(rows: Array, **changes: Any) -> Array:
            return grouped_matmul(rows, matrices, offsets, method=self.form, **settings | changes)

        if layout.input_shards > 1 and (self.orders or self._padded_inputs > self.inputs):
            x = lax.all_gather(x, TENSOR, axis=1, tiled=True)  # this device's columns are not of its own inputs
        x = self._padded(x) if x.shape[1] == self.inputs else x
        if not self.orders:
            if x.shape[1] > layout.inputs:
                x = lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * layout.inputs, layout.inputs, axis=1)
            return multiply(x)
        expert = group_of_rows(offsets, len(x))
        orders = arrays.input_order.swapaxes(0, 1)
        in_each_order = [jnp.take_along_axis(x, order[expert], axis=1, mode="clip") for order in orders]
        if self.orders == 1:
            return multiply(*in_each_order)
        products = [multiply(rows, swiglu=False, clamp=None) for rows in in_each_order]
        y = _own_products(products, arrays.order_of_output[expert])
        if not settings.get("swiglu"):
            return y
        first, second = jnp.split(y, 2, axis=1)
        return gate(first, second, settings.get("clamp"))

    def _padded(self, x: Array) -> Array:
        missing = self._padded_inputs - self.inputs
        return jnp.pad(x, ((0, 0), (0, missing))) if missing else x

    def _in_each_order(self, x: Array, arrays: Arrays) -> list[Array]:
        """Returns the padded activations once for each activation order, or as they are if there is none."""
        x = self._padded(x)
        return [x.take(order, axis=1, mode="clip") for order in arrays.input_order] if self.orders else [x]


def _packed_arrays(arrays: Arrays) -> tuple[Any, ...]:
    return arrays.weight, arrays.scale, arrays.zero, arrays.output_scale


def _own_products(products: Sequence[Array], order_of_output: Array | None) -> Array:
    """Takes each output from the product in its own activation order."""
    y = products[0]
    for order, product in enumerate(products[1:], start=1):
        y = jnp.where(order_of_output == order, product, y)
    return y
