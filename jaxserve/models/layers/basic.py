"""The building blocks. A module is built with descriptions of its weights, which the loader then fills in."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.lora import Lora
from jaxserve.models.quantization import Arrays, Axis, QuantizationMethod
from jaxserve.models.sharding import TENSOR, interleave, partition
from pallas_kernels.add_norm import NormWeights, Update, add_norm, normalize
from pallas_kernels.ragged import Rows, expand

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class AttentionMetadata(NamedTuple):
    """Says which request each of a step's tokens belongs to, and at which position."""

    rows: Rows
    advance: Array  # [rows] how many of a row's tokens are certain
    drafts: Array  # [rows] how many after those are drafts; the rest pad a static batch
    positions: Array  # [tokens]
    prompt_sizes: Array  # [tokens] the length of the prompt of each token's request
    section: Array | int = 0  # of each page, where the layer has only some of a page's heads

    def locate(self) -> tuple[Array, Array, Array]:
        """Returns each token's row, its index in that row, and whether it is real and not padding."""
        row, index, in_a_row = expand(self.rows.count, jnp.arange(len(self.positions)))
        return row, index, in_a_row & (index < (self.advance + self.drafts)[row])

    @property
    def real(self) -> Array:
        return self.locate()[2]


@runtime_checkable
class ReordersRows(Protocol):
    """A module that holds some of its weights' rows in another order than checkpoints do."""

    def row_orders(self) -> dict[str, np.ndarray]:
        """Returns, for each such child module, the checkpoint's row that each of its own rows comes from."""


class Weight(nnx.Module):
    """Holds a weight that is not a matrix."""

    def __init__(self, model_context: ModelContext, dtype: DTypeLike | None = None, /, **axes: int) -> None:
        self.weight = model_context.weight(dtype, **axes)


class Matrix(nnx.Module):
    """Holds `[*experts, outputs, inputs]` as the arrays that its quantization method describes."""

    weight: nnx.Param
    lora: Lora | None = None  # which only the programs of steps with adapters set

    def __init__(
        self, model_context: ModelContext, method: QuantizationMethod, experts: Axis, outputs: Axis, inputs: Axis
    ) -> None:
        self.shape = *experts.values(), *outputs.values(), *inputs.values()  # which packed arrays do not have
        self.axes = *experts, *outputs, *inputs
        self.method = method.for_matrix(model_context, outputs, inputs)
        for name, array in self.method.describe(model_context.describe, experts, outputs, inputs)._asdict().items():
            setattr(self, name, None if array is None else nnx.Param(array))

    @property
    def params(self) -> Arrays:
        return Arrays(*(getattr(self, name) for name in Arrays._fields))

    @property
    def arrays(self) -> Arrays:
        return values_of(self.params)


def values_of(params: Arrays) -> Arrays:
    """Returns what the parameters hold, which is their descriptions until they are loaded."""
    return Arrays(*(None if param is None else param.get_value() for param in params))


class Linear(Matrix):
    """The model's one matmul, which is not quantized unless it is given a method.

    A fused weight stays a plain matrix, since XLA's CPU backend would transpose any other shape at every step.
    """

    def __init__(
        self,
        model_context: ModelContext,
        inputs: Axis,
        outputs: Axis,
        method: QuantizationMethod | None = None,
        *,
        bias: bool = False,
    ) -> None:
        super().__init__(model_context, method or model_context.unquantized, {}, outputs, inputs)
        self.bias = model_context.weight(**outputs) if bias else None

    def __call__(self, x: Array, dtype: DTypeLike | None = None, tokens: Array | None = None) -> Array:
        """Takes `[rows, inputs]` to `[rows, outputs]`. The rows are the step's first tokens, or else these `tokens`."""
        y = self.method.matmul(x, self.arrays, dtype)
        if self.lora is not None:
            y += self.lora.product(x, y.dtype, tokens)
        return y if self.bias is None else y + self.bias[...]

    def some_outputs(self, x: Array, outputs: Array, tokens: Array) -> Array:
        """Takes `[rows, inputs]` to the float32 `[rows, count]` that `outputs` lists, in a matrix with no scales."""
        y = (x[:, None].astype(jnp.float32) * self.weight[...][outputs]).sum(axis=-1)
        if self.lora is not None:
            y += jnp.take_along_axis(self.lora.product(x, y.dtype, tokens), outputs, axis=1, mode="clip")
        return y

    def rows(self, ids: Array) -> Array:
        """Looks `[tokens]` up in an embedding, and returns `[tokens, inputs]`."""
        rows = self.weight[...][ids]
        return rows if self.lora is None else rows + self.lora.rows(ids)


class SomeRows(Linear):
    """Holds the rows that its parent's `row_orders` names, of a matrix that checkpoints store with `stored_rows`."""

    def __init__(self, model_context: ModelContext, inputs: Axis, outputs: Axis, stored_rows: int) -> None:
        super().__init__(model_context, inputs, outputs)
        self.stored_rows = stored_rows


class OutputLinear(Linear):
    """A sublayer's last matmul. Where the `add_norm` kernel can sum its parts, it is split to fill the chip."""

    def __init__(
        self, model_context: ModelContext, inputs: Axis, method: QuantizationMethod, *, bias: bool = False
    ) -> None:
        super().__init__(model_context, inputs, {"hidden": model_context.spec.hidden_size}, method, bias=bias)
        self.splits = model_context.kernels.fused_add_norm and model_context.mesh.size == 1

    def parts(self, x: Array) -> Array:
        """Takes `[tokens, inputs]` to `[parts, tokens, hidden]`, whose sum is the product."""
        y = self.method.split_matmul(x, self.arrays) if self.splits else None
        if y is None:
            return self(x)[None]
        if self.lora is not None:
            y += self.lora.product(x, y.dtype) / len(y)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype) / len(y)


class Norm(nnx.Module):
    """RMS norm, or layer norm, which also centres and has a bias. Given a `head_dim`, that is its size."""

    def __init__(self, model_context: ModelContext, head_dim: int | None = None) -> None:
        spec = model_context.spec
        self.model_context = model_context
        axis = {"head_dim": head_dim} if head_dim else {"hidden": spec.hidden_size}
        self.weight = model_context.weight(**axis)
        self.bias = model_context.weight(**axis) if spec.norm == "layer" else None

    @property
    def weights(self) -> NormWeights:
        spec = self.model_context.spec
        bias = None if self.bias is None else self.bias[...]
        return NormWeights(self.weight[...], bias, spec.norm_epsilon, int(spec.norm == "rms_plus_one"))

    def __call__(self, x: Array) -> Array:
        return normalize(x, self.weights)

    def after_adding(self, residual: Array, update: Update) -> tuple[Array, Array]:
        """Returns the residual stream with the update added, and its norm, both `[tokens, hidden]`."""
        model_context = self.model_context
        op = partial(add_norm, backend=model_context.kernels.add_norm)
        if model_context.kernels.fused_add_norm:  # XLA cannot split a kernel over devices itself
            tokens = model_context.token_axis(len(residual))
            splits = partition(tokens), Update(partition("parts", tokens), partition()), partition()  # type: ignore[arg-type]
            op = jax.shard_map(op, mesh=model_context.mesh, in_specs=splits, out_specs=splits[0], check_vma=False)
        total, normed = op(residual, update, self.weights)
        return model_context.spread(total), model_context.spread(normed)


class Mlp(nnx.Module):
    """The feed-forward sublayer. With a gate, `up` has each device's share of the gate and then of the rest."""

    QUANTIZABLE = "mlp.up", "mlp.down"

    def __init__(
        self, model_context: ModelContext, kind: LayerKind, size: int, paths: tuple[str, ...] = QUANTIZABLE
    ) -> None:
        spec = model_context.spec
        self.model_context = model_context
        self.size = size
        up, down = (model_context.method(kind, path) for path in paths)
        outputs = {"mlp": (1 + spec.gated_mlp) * size}
        self.up = Linear(model_context, {"hidden": spec.hidden_size}, outputs, up, bias=spec.mlp_bias)
        self.down = OutputLinear(model_context, {"mlp": size}, down, bias=spec.mlp_bias)

    def row_orders(self) -> dict[str, np.ndarray]:
        return {"up": interleave([self.size] * (1 + self.model_context.spec.gated_mlp), self.model_context.mesh)}

    def __call__(self, x: Array) -> Array:
        return self.down(self._activations(x))

    def parts(self, x: Array) -> Array:
        return self.down.parts(self._activations(x))

    def _activations(self, x: Array) -> Array:
        spec = self.model_context.spec
        by_device = self.up(x).reshape(len(x), self.model_context.mesh.shape[TENSOR], -1)
        return activate(by_device, spec.activation, spec.gated_mlp).reshape(len(x), -1)


def activate(x: Array, activation: str, gated: bool) -> Array:
    """Applies the activation in float32, to round only once. A gate is the first half of the last axis."""
    gate, *rest = jnp.split(x.astype(jnp.float32), 1 + gated, axis=-1)
    y = ACTIVATIONS[activation](gate)
    return (y * rest[0] if gated else y).astype(x.dtype)
