"""A mixture of experts. Tokens are sorted by expert and go through a grouped matmul, so none is ever dropped."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import Linear, Matrix, Mlp, Norm, activate
from jaxserve.models.layers.router import Router
from jaxserve.models.lora import Lora
from jaxserve.models.quantization import Arrays, Axis, QuantizationMethod
from jaxserve.models.sharding import TENSOR, interleave, partition
from pallas_kernels.grouped_matmul import Clamp, alignment
from pallas_kernels.grouped_matmul.layout import gate
from pallas_kernels.grouped_matmul.routing import sort_choices

EXPERTS = "mlp.experts_up", "mlp.experts_down"
SHARED_EXPERT = "mlp.shared.up", "mlp.shared.down"


class ExpertWeights(NamedTuple):
    """All that one of the experts' two matmuls reads, or how a `shard_map` takes each of those."""

    arrays: Arrays
    bias: Any
    lora: Lora | None


class GroupedLinear(Matrix):
    """Holds a matrix for each expert."""

    def __init__(
        self, model_context: ModelContext, experts: Axis, inputs: Axis, outputs: Axis, method: QuantizationMethod
    ) -> None:
        super().__init__(model_context, method, experts, outputs, inputs)
        self.array_splits = tuple(None if array is None else array.sharding.spec for array in self.arrays)
        assert model_context.spec.experts
        # It is float32 like the scales, so that a kernel loads both alike.
        self.bias = model_context.weight(jnp.float32, **experts, **outputs) if model_context.spec.experts.bias else None

    def for_tokens(self, count: int, by_token: PartitionSpec) -> tuple[ExpertWeights, ExpertWeights]:
        """Returns the weights for a step of so many tokens, and how a `shard_map` takes them."""
        lora = None if self.lora is None else self.lora.for_tokens(count)
        weights = ExpertWeights(self.arrays, None if self.bias is None else self.bias[...], lora)
        lora_split = None if lora is None else lora.split(by_token)
        return weights, ExpertWeights(Arrays(*self.array_splits), partition(*self.axes[:2]), lora_split)


class MoE(nnx.Module):
    """Each device has a slice of every expert, laid out as in `Mlp`, or with expert parallelism all of some experts.

    Either way it sees every token, and one sum over the devices gives the output.
    """

    QUANTIZABLE = *EXPERTS, *SHARED_EXPERT

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        experts = model_context.spec.experts
        assert experts
        self.model_context = model_context
        self.sizes = experts
        hidden = {"hidden": model_context.spec.hidden_size}
        self.router = Router(model_context, experts)
        across, within = ("whole_experts", "whole_mlp") if model_context.expert_parallel else ("experts", "mlp")
        up, down = (model_context.method(kind, path) for path in EXPERTS)
        self.experts_up = GroupedLinear(model_context, {across: experts.count}, hidden, {within: 2 * experts.size}, up)
        self.experts_down = GroupedLinear(model_context, {across: experts.count}, {within: experts.size}, hidden, down)
        self.shared = Mlp(model_context, kind, experts.shared_size, SHARED_EXPERT) if experts.shared_size else None
        gated = experts.shared_size and experts.shared_gate
        self.shared_gate = Linear(model_context, hidden, {"one": 1}) if gated else None

    def row_orders(self) -> dict[str, np.ndarray]:
        size = self.sizes.size
        rows = np.arange(2 * size)
        if self.sizes.interleaved:
            rows = rows.reshape(size, 2).T.ravel()
        if not self.model_context.expert_parallel:
            rows = rows[interleave([size, size], self.model_context.mesh)]
        return {"experts_up": rows}

    def __call__(self, x: Array, real: Array) -> Array:
        """Takes `[tokens, hidden]`. A token that is not `real` goes to no expert, so no weights are read for it."""
        y = self._through_experts(x, *self.router.choose(x), real)
        if self.shared is None:
            return y
        share = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x, jnp.float32))
        return y + (self.shared(x) * share).astype(x.dtype)

    def _through_experts(self, x: Array, weights: Array, chosen: Array, real: Array) -> Array:
        by_token = partition(self.model_context.token_axis(len(x)))
        chosen = jnp.where(real[:, None], chosen, self.sizes.count)
        up, up_split = self.experts_up.for_tokens(len(x), by_token)
        down, down_split = self.experts_down.for_tokens(len(x), by_token)
        y: Array = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_token, by_token, by_token, up_split, down_split),
            out_specs=by_token,
            check_vma=False,
        )(x, chosen, weights, up, down)
        return y

    def _on_one_device(self, x: Array, chosen: Array, weights: Array, up: ExpertWeights, down: ExpertWeights) -> Array:
        model_context = self.model_context
        backend = model_context.kernels.grouped_matmul
        local_experts = len(up.arrays.weight)
        if model_context.expert_parallel:  # another device's experts sort last, with the padding
            chosen -= lax.axis_index(TENSOR) * local_experts
            chosen = jnp.where((chosen >= 0) & (chosen < local_experts), chosen, local_experts)
        token, row, offsets = sort_choices(chosen, local_experts, alignment(backend))
        multiply = partial(multiply_experts, model_context, backend, chosen.size // self.sizes.count)
        unquantized = partial(multiply, model_context.unquantized, offsets=offsets)
        rows = x.take(token, axis=0, mode="clip")
        inner = multiply(self.experts_up.method, rows, up.arrays, offsets, gated=up.lora is None, bias=up.bias)
        if up.lora is not None:
            inner = _activate(model_context, inner + up.lora.by_expert(rows, token, offsets, unquantized))
        y = multiply(self.experts_down.method, inner, down.arrays, offsets, sliced=not model_context.expert_parallel)
        if down.lora is not None:
            y += down.lora.by_expert(inner, token, offsets, unquantized)
        by_token = y.take(row, axis=0, mode="clip")
        if down.bias is not None:  # of the devices that have slices of an expert, only the first adds it
            adds = model_context.expert_parallel or lax.axis_index(TENSOR) == 0
            by_token += jnp.where(adds, down.bias.take(chosen, axis=0, mode="clip"), 0)
        by_token *= weights[..., None]
        return lax.psum(jnp.where((chosen < local_experts)[..., None], by_token, 0).sum(axis=1).astype(x.dtype), TENSOR)


class NormedMoE(MoE):
    """The router and the experts each norm the residual stream themselves, and both outputs are normed apart."""

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        super().__init__(model_context, kind)
        self.router_norm = Norm(model_context)
        self.routed_norm = Norm(model_context)
        self.after_routed_norm = Norm(model_context)
        self.after_shared_norm = Norm(model_context)

    def from_residual(self, residual: Array, x: Array, real: Array) -> Array:
        """Takes the residual stream, and its norm `x` for the shared MLP. Both are `[tokens, hidden]`."""
        assert self.shared is not None
        choice = self.router.choose(self.router_norm(residual) * residual.shape[1] ** -0.5)
        routed = self._through_experts(self.routed_norm(residual), *choice, real)
        return self.after_shared_norm(self.shared(x)) + self.after_routed_norm(routed)


def multiply_experts(
    model_context: ModelContext,
    backend: str,
    usual: int,
    method: QuantizationMethod,
    x: Array,
    arrays: Arrays,
    offsets: Array,
    *,
    gated: bool = False,
    sliced: bool = False,
    bias: ArrayLike | None = None,
) -> Array:
    """Runs the grouped matmul, followed if `gated` by the experts' activation. The op itself has only SwiGLU."""
    clamp = _clamp(model_context) if gated else None
    swiglu = gated and (clamp is not None or model_context.spec.activation == "silu")
    y = method.grouped_matmul(
        x, arrays, offsets, sliced=sliced, usual=usual, bias=bias, swiglu=swiglu, clamp=clamp, backend=backend
    )
    return _activate(model_context, y) if gated and not swiglu else y


def _activate(model_context: ModelContext, y: Array) -> Array:
    if (clamp := _clamp(model_context)) is None:
        return activate(y, model_context.spec.activation, gated=True)
    gates, gated = jnp.split(y, 2, axis=1)
    return gate(gates, gated, clamp)


def _clamp(model_context: ModelContext) -> Clamp | None:
    assert model_context.spec.experts
    clamped = model_context.spec.experts.clamped_gate
    return None if clamped is None else Clamp(clamped.gain, clamped.limit)
