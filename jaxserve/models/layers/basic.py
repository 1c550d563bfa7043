"""Building blocks. A module is built with descriptions of its weights, which `weights.py` then fills in."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import TENSOR, partition
from pallas_kernels.add_norm import NormWeights, Update, add_norm, normalize
from pallas_kernels.grouped_matmul.layout import rounds_lines
from pallas_kernels.matmul import LARGEST, STORED, matmul, peaks_of
from pallas_kernels.ragged import Rows, expand
from pallas_kernels.split_k import choose_parts, split_k

type Axis = dict[str, int]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


class AttentionMetadata(NamedTuple):
    """Where a step's tokens stand."""

    rows: Rows
    advance: Array  # [rows] how many of a row's tokens are certain
    drafts: Array  # [rows] how many after those are guesses; the rest pad a static batch
    positions: Array  # [tokens]
    prompt_sizes: Array  # [tokens] the length of the prompt of each one's request

    def locate(self) -> tuple[Array, Array, Array]:
        """For each token: its row, its index there, and whether it is no padding."""
        row, index, in_a_row = expand(self.rows.count, jnp.arange(len(self.positions)))
        return row, index, in_a_row & (index < (self.advance + self.drafts)[row])

    @property
    def real(self) -> Array:
        return self.locate()[2]


class Arrays(NamedTuple):
    """The values of a `Matrix`."""

    weight: Array
    scale: Array | None  # [*experts, outputs], or [*experts, blocks, outputs]
    input_scale: Array | None  # [*experts, 1]


class Values(nnx.Module):
    """A weight that is no matrix."""

    def __init__(self, model_context: ModelContext, dtype: DTypeLike | None = None, /, **axes: int) -> None:
        self.weight = model_context.weight(dtype, **axes)


class Matrix(nnx.Module):
    """A weight `[*experts, outputs, inputs]`, with its scales if it is quantized. Each axis is a name and a size."""

    def __init__(
        self, model_context: ModelContext, experts: Axis, outputs: Axis, inputs: Axis, quantized: bool
    ) -> None:
        self.method, scaling = model_context.method(quantized), model_context.scaling
        weight = model_context.describe(STORED.get(self.method.scheme), **experts, **outputs, **inputs)
        blocks = {}
        if scaling.block:  # a block that two devices would share is cut into smaller ones with the same scale
            side = math.gcd(scaling.block, weight.sharding.shard_shape(weight.shape)[-1])
            blocks = {axis: size // side for axis, size in inputs.items()}
        static = scaling.static_activations and rounds_lines(self.method)
        self.weight = nnx.Param(weight)
        self.scale = model_context.weight(jnp.float32, **experts, **blocks, **outputs) if quantized else None
        self.input_scale = model_context.weight(jnp.float32, **experts, one=1) if static else None

    @property
    def arrays(self) -> Arrays:
        scales = (None if scale is None else scale[...] for scale in (self.scale, self.input_scale))
        return Arrays(self.weight[...], *scales)


def stored_peaks(input_scale: Array, dtype: DTypeLike, measured: Array) -> Array:
    """Returns what each token's activations are rounded by. An `input_scale` of 0 says that the weights had none."""
    return jnp.where(input_scale > 0, input_scale * LARGEST[jnp.dtype(dtype)], measured)


class Linear(Matrix):
    """The model's one matmul.

    A fused weight stays a plain matrix, since XLA's CPU backend would transpose any other shape at every step.
    """

    def __init__(
        self, model_context: ModelContext, inputs: Axis, outputs: Axis, *, bias: bool = False, quantized: bool
    ) -> None:
        super().__init__(model_context, {}, outputs, inputs, quantized)
        self.bias = model_context.weight(**outputs) if bias else None

    def __call__(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """`[tokens, inputs]` to `[tokens, outputs]`."""
        weight, scale, input_scale = self.arrays
        peaks = None if input_scale is None else stored_peaks(input_scale, weight.dtype, peaks_of(x))
        y = matmul(x, weight, scale, dtype, self.method, peaks)
        return y if self.bias is None else y + self.bias[...]


class OutputLinear(Linear):
    """A sublayer's last matmul. A GPU splits its inputs to fill the chip, and the norm's kernel sums the parts."""

    def __init__(self, model_context: ModelContext, inputs: Axis, *, bias: bool = False, quantized: bool) -> None:
        super().__init__(
            model_context, inputs, {"hidden": model_context.spec.hidden_size}, bias=bias, quantized=quantized
        )
        self.splits = model_context.kernels.fused_add_norm and model_context.mesh.size == 1

    def parts(self, x: Array) -> Array:
        """`[tokens, inputs]` to `[parts, tokens, hidden]`, whose sum is the product."""
        weight, scale, _ = self.arrays
        count = choose_parts(len(x), len(weight), x.shape[1], self.method) if self.splits else 1
        if count == 1:
            return self(x)[None]
        y = split_k(x, weight, scale, self.method, count)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype) / count


class Norm(nnx.Module):
    """RMS norm, or layer norm, which also centres and has a bias. It is over a token, or over each head."""

    def __init__(self, model_context: ModelContext, *, of_heads: bool = False) -> None:
        self.model_context, spec = model_context, model_context.spec
        axis = {"head_dim": spec.head_dim} if of_heads else {"hidden": spec.hidden_size}
        self.weight = model_context.weight(**axis)
        self.bias = model_context.weight(**axis) if spec.norm == "layer" else None

    @property
    def weights(self) -> NormWeights:
        spec, bias = self.model_context.spec, None if self.bias is None else self.bias[...]
        return NormWeights(self.weight[...], bias, spec.norm_epsilon, int(spec.norm == "rms_plus_one"))

    def __call__(self, x: Array) -> Array:
        return normalize(x, self.weights)

    def after_adding(self, residual: Array, update: Update) -> tuple[Array, Array]:
        """Returns the residual stream with the update added, and its norm, both `[tokens, hidden]`."""
        model_context = self.model_context
        op, tokens = partial(add_norm, backend=model_context.kernels.add_norm), model_context.token_axis(len(residual))
        if model_context.kernels.fused_add_norm:  # XLA cannot split a kernel over devices itself
            by_token, whole = partition(tokens), partition()
            splits = by_token, Update(partition("parts", tokens), whole), whole  # type: ignore[arg-type]
            op = jax.shard_map(op, mesh=model_context.mesh, in_specs=splits, out_specs=by_token, check_vma=False)
        total, normed = op(residual, update, self.weights)
        return model_context.spread(total), model_context.spread(normed)


class Mlp(nnx.Module):
    """With a gate, the rows of `up` are each device's share of the gate followed by its share of the rest."""

    def __init__(self, model_context: ModelContext, size: int, kind: LayerKind, name: str = "mlp") -> None:
        spec = model_context.spec
        hidden = {"hidden": spec.hidden_size}
        self.activation, self.gated, self.devices = spec.activation, spec.gated_mlp, model_context.mesh.shape[TENSOR]
        up, down = (model_context.quantizes(kind, f"{name}.{matrix}") for matrix in ("up", "down"))
        self.up = Linear(model_context, hidden, {"mlp": (1 + self.gated) * size}, bias=spec.mlp_bias, quantized=up)
        self.down = OutputLinear(model_context, {"mlp": size}, bias=spec.mlp_bias, quantized=down)

    def __call__(self, x: Array) -> Array:
        return self.down(self._activations(x))

    def parts(self, x: Array) -> Array:
        return self.down.parts(self._activations(x))

    def _activations(self, x: Array) -> Array:
        y = activate(self.up(x).reshape(len(x), self.devices, -1), self.activation, self.gated)
        return y.reshape(len(x), -1)


def activate(x: Array, activation: str, gated: bool) -> Array:
    """In float32, or a CPU would round to bfloat16 after each operation. A gate is the first half of the last axis."""
    gate, *rest = jnp.split(x.astype(jnp.float32), 1 + gated, axis=-1)
    y = ACTIVATIONS[activation](gate)
    return (y * rest[0] if gated else y).astype(x.dtype)
