"""The quantization methods. Each describes a matrix's arrays, makes them from a stored weight, and multiplies by them.

A matrix is `[*experts, outputs, inputs]`, and each of its axes is given as a name and a size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.config.model import Scaling
from jaxserve.models.sharding import TENSOR
from jaxserve.models.stored import Held, Stored, without_codes
from pallas_kernels.grouped_matmul import GroupedWeights, grouped_matmul
from pallas_kernels.grouped_matmul.layout import group_of_rows
from pallas_kernels.matmul import LARGEST, STORED, Method, choose_parts, matmul, peaks_of, split_k

if TYPE_CHECKING:
    from jaxserve.models.context import ModelContext

type Axis = dict[str, int]
type Describe = Callable[..., jax.ShapeDtypeStruct]  # `ModelContext.describe`


class Arrays(NamedTuple):
    """A matrix's arrays, or their descriptions. With 4 bits, the layout gives the shapes that are not given here."""

    weight: Any
    scale: Any = None  # [*experts, outputs], or [*experts, blocks, outputs]
    input_scale: Any = None  # [*experts, 1]
    zero: Any = None  # this and the rest are for 4-bit weights, and mean what they do in `Codes`
    output_scale: Any = None
    input_order: Any = None  # [*experts, orders, inputs]
    order_of_output: Any = None  # [*experts, outputs]


@dataclass(frozen=True)
class QuantizationMethod:
    """The method that does not quantize, and the base of those that do."""

    form: Method  # which selects the form of the kernels

    def for_matrix(self, model_context: "ModelContext", outputs: Axis, inputs: Axis) -> "QuantizationMethod":
        """Returns the method that a matrix of these sizes keeps, and makes all its other calls on."""
        return self

    def describe(self, array: Describe, experts: Axis, outputs: Axis, inputs: Axis) -> Arrays:
        return Arrays(array(**experts, **outputs, **inputs))

    def block_size(self, inputs: int) -> int | None:
        """Returns how many of a device's inputs share a scale, or None if all do."""
        return None

    def blocks(self, described: Arrays) -> int | None:
        """Returns how many scales each output has, or None if the inputs are not cut into blocks."""
        return None

    def has_same_type(self, stored: Held, described: Arrays) -> bool:
        """Returns whether a weight comes quantized to this method's type, though perhaps with other scales."""
        return isinstance(stored, Stored) and stored.values.dtype == described.weight.dtype

    def keeps(self, stored: Held, described: Arrays) -> bool:
        """Returns whether `convert` would keep the weight's values as they are."""
        return isinstance(stored, Stored) and stored.fits(described.weight.dtype, self.blocks(described))

    def convert(self, stored: Held, described: Arrays) -> Held:
        """Returns the weight as this method holds it, which is also how a converted checkpoint does."""
        return without_codes(stored).to(described.weight.dtype, self.blocks(described))

    def device_arrays(self, converted: Any) -> Arrays:
        """Returns the values for the arrays that `describe` gave, given what `convert` returned."""
        return Arrays(converted.values, converted.scale)

    def matmul(self, x: Array, arrays: Arrays, dtype: DTypeLike | None) -> Array:
        """Takes `[tokens, inputs]` to `[tokens, outputs]`."""
        return matmul(x, arrays.weight, arrays.scale, dtype, self.form, None)

    def split_matmul(self, x: Array, arrays: Arrays) -> Array | None:
        """Returns float32 `[parts, tokens, outputs]`, whose sum is the product, or None if one part is best."""
        parts = choose_parts(len(x), len(arrays.weight), x.shape[1], self.form)
        return split_k(x, arrays.weight, arrays.scale, self.form, parts) if parts > 1 else None

    def grouped_matmul(self, x: Array, arrays: Arrays, offsets: Array, *, sliced: bool, **settings: Any) -> Array:
        """Multiplies rows that are sorted by expert. If `sliced`, this device has only a share of the inputs."""
        peaks = self._grouped_peaks(x, arrays, offsets, sliced)
        return grouped_matmul(
            x, GroupedWeights(arrays.weight, arrays.scale), offsets, peaks, method=self.form, **settings
        )

    def _grouped_peaks(self, x: Array, arrays: Arrays, offsets: Array, sliced: bool) -> Array | None:
        """Returns `[rows, 1]` to round the activations by, or None to leave that to the kernel."""
        return None


class ChannelScaled(QuantizationMethod):
    """The weights have 8 bits, and a scale for each output."""

    def describe(self, array: Describe, experts: Axis, outputs: Axis, inputs: Axis) -> Arrays:
        weight = array(STORED[self.form.scheme], **experts, **outputs, **inputs)
        return Arrays(weight, array(jnp.float32, **experts, **outputs))


class DynamicActivations(ChannelScaled):
    """The activations are rounded to 8 bits too, each token by its own largest value."""

    def _grouped_peaks(self, x: Array, arrays: Arrays, offsets: Array, sliced: bool) -> Array | None:
        # A device with a slice of each expert must round its activations as one with the whole would.
        return lax.pmax(peaks_of(x), TENSOR) if sliced else None


class StaticActivations(DynamicActivations):
    """The activations are rounded by a calibrated `input_scale`. Where the weights came with none, it is 0."""

    def describe(self, array: Describe, experts: Axis, outputs: Axis, inputs: Axis) -> Arrays:
        described = super().describe(array, experts, outputs, inputs)
        return described._replace(input_scale=array(jnp.float32, **experts, one=1))

    def device_arrays(self, converted: Stored) -> Arrays:
        values, scale, by_output = converted
        if by_output is None:
            by_output = np.zeros(values.shape[:-1], np.float32)
        # A fused matrix's parts see the same inputs, and so were calibrated alike.
        return Arrays(values, scale, by_output.max(axis=-1, keepdims=True))

    def matmul(self, x: Array, arrays: Arrays, dtype: DTypeLike | None) -> Array:
        peaks = self._calibrated(arrays.input_scale, peaks_of(x))
        return matmul(x, arrays.weight, arrays.scale, dtype, self.form, peaks)

    def _grouped_peaks(self, x: Array, arrays: Arrays, offsets: Array, sliced: bool) -> Array | None:
        measured = super()._grouped_peaks(x, arrays, offsets, sliced)
        if arrays.input_scale is None:  # as in the samples with which a kernel is checked
            return measured
        expert = group_of_rows(offsets, len(x))
        return self._calibrated(arrays.input_scale[expert], peaks_of(x) if measured is None else measured)

    def _calibrated(self, input_scale: Array, measured: Array) -> Array:
        return jnp.where(input_scale > 0, input_scale * LARGEST[jnp.dtype(STORED[self.form.scheme])], measured)


@dataclass(frozen=True)
class BlockScaled(QuantizationMethod):
    """The weights have 8 bits, and each output has a scale for each `block` of inputs. Activations are not rounded."""

    block: int

    def describe(self, array: Describe, experts: Axis, outputs: Axis, inputs: Axis) -> Arrays:
        weight = array(STORED[self.form.scheme], **experts, **outputs, **inputs)
        side = self.block_size(weight.sharding.shard_shape(weight.shape)[-1])
        blocks = {axis: size // side for axis, size in inputs.items()}
        return Arrays(weight, array(jnp.float32, **experts, **blocks, **outputs))

    def block_size(self, inputs: int) -> int:
        # A block that two devices would share is cut into smaller ones with the same scale.
        return math.gcd(self.block, inputs)

    def blocks(self, described: Arrays) -> int:
        return int(described.scale.shape[-2])

    def device_arrays(self, converted: Stored) -> Arrays:
        assert converted.scale is not None
        return Arrays(converted.values, converted.scale.swapaxes(-1, -2))


def choose_method(form: Method, scaling: Scaling) -> QuantizationMethod:
    """Returns the method for the scheme that `form` names, which has 8 bits or is `none`."""
    if form.scheme == "none":
        return QuantizationMethod(form)
    if scaling.block:
        return BlockScaled(form._replace(blocks=True), scaling.block)
    if form.scheme == "int8":
        return ChannelScaled(form)
    return StaticActivations(form) if scaling.static_activations else DynamicActivations(form)
