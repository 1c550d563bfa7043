"""Spreads a matrix of 4-bit weights over the devices, and multiplies by it there."""

from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.models.sharding import RULES, TENSOR, partition
from pallas_kernels.four_bit import Layout, Packed, four_bit_matmul
from pallas_kernels.four_bit.layout import Shape

if TYPE_CHECKING:
    from jaxserve.models.context import ModelContext


@dataclass(frozen=True)
class PackedMatrix:
    """Says how one matrix lies on the devices. Its arrays always come in the order of `Packed.arrays`."""

    model_context: "ModelContext"
    layout: Layout
    output_axis: str
    input_axis: str

    @classmethod
    def of(
        cls, model_context: "ModelContext", outputs: dict[str, int], inputs: dict[str, int], **form: Any
    ) -> "PackedMatrix":
        """Each axis is a name and a size. `form` has the `group` and the other arguments of `Layout.of`."""
        ((output_axis, height),) = outputs.items()
        ((input_axis, width),) = inputs.items()
        devices = model_context.mesh.shape[TENSOR]
        layout = Layout.of(
            height,
            width,
            tiled=model_context.kernels.tiles_four_bit_weights,
            output_shards=devices if RULES[output_axis] else 1,
            input_shards=devices if RULES[input_axis] else 1,
            **form,
        )
        return cls(model_context, layout, output_axis, input_axis)

    def describe(self, experts: dict[str, int]) -> list[jax.ShapeDtypeStruct | None]:
        names = {"outputs": self.output_axis, "inputs": self.input_axis, "tile": "tile"}

        def described(shape: Shape) -> jax.ShapeDtypeStruct:
            axes = {names[axis]: size for axis, size in shape.axes.items()}
            return self.model_context.describe(shape.dtype, **experts, **axes)

        return [None if shape is None else described(shape) for shape in self.layout.shapes()]

    def matmul(self, x: Array, arrays: tuple[Any, ...], dtype: DTypeLike | None) -> Array:
        """Takes `[tokens, inputs]` to `[tokens, outputs]`."""

        def multiply(x: Array, *arrays: Array) -> Array:
            # Unlike a reduction, these additions need no launch of their own.
            y = reduce(jnp.add, self.parts(x, arrays, dtype)).astype(dtype or x.dtype)
            return lax.psum(y, TENSOR) if self.layout.input_shards > 1 else y

        tokens = self.model_context.token_axis(len(x))
        splits = [None if array is None else array.sharding.spec for array in self.describe({})]
        y: Array = jax.shard_map(
            multiply,
            mesh=self.model_context.mesh,
            in_specs=(partition(tokens, self.input_axis), *splits),
            out_specs=partition(tokens, self.output_axis),
            check_vma=False,
        )(x, *arrays)
        return y

    def parts(self, x: Array, arrays: tuple[Any, ...], dtype: DTypeLike | None = None) -> Array:
        """On one device, takes `[tokens, inputs]` to `[parts, tokens, outputs]`, whose sum is the product."""
        method = self.model_context.unquantized.form
        backend = self.model_context.kernels.four_bit_matmul
        return four_bit_matmul(x, Packed(self.layout, *arrays), dtype or x.dtype, method=method, backend=backend)
