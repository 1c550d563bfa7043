"""A mixture of experts. Tokens are sorted by expert and go through a grouped matmul, so none is ever dropped."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import Arrays, Axis, Linear, Matrix, Mlp, activate, stored_peaks
from jaxserve.models.sharding import TENSOR, partition
from pallas_kernels.grouped_matmul import Matrices, alignment, grouped_matmul, unsupported
from pallas_kernels.grouped_matmul.layout import rounds_lines
from pallas_kernels.grouped_matmul.routing import sort_choices
from pallas_kernels.grouped_matmul.samples import Sample, sample_groups
from pallas_kernels.matmul import Method, peaks_of

SAMPLE_SIZES = 8, 0, 168  # lines of each expert in `sample_experts`: part of a tile, none, and several tiles
MATRICES = "mlp.experts_up", "mlp.experts_down"


class GroupedLinear(Matrix):
    """A `Linear` for each expert."""

    def __init__(
        self, model_context: ModelContext, experts: Axis, inputs: Axis, outputs: Axis, quantized: bool
    ) -> None:
        super().__init__(model_context, experts, outputs, inputs, quantized)
        scale = partition(*experts, *(inputs if self.method.blocks else ()), *outputs)
        self.split = partition(*experts, *outputs, *inputs), scale, partition(*experts)


class MoE(nnx.Module):
    """Each device has a share of every expert, laid out as in `Mlp`, or with `expert_parallel` all of some.

    Either way it sees every token, and one sum over the devices gives the output.
    """

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        experts, hidden = model_context.spec.experts, {"hidden": model_context.spec.hidden_size}
        assert experts
        self.model_context, self.sizes = model_context, experts
        self.router = Linear(model_context, hidden, {"experts": experts.count}, quantized=False)
        across, within = ("whole_experts", "whole_mlp") if model_context.expert_parallel else ("experts", "mlp")
        up, down = (model_context.quantizes(kind, module) for module in MATRICES)
        self.experts_up = GroupedLinear(model_context, {across: experts.count}, hidden, {within: 2 * experts.size}, up)
        self.experts_down = GroupedLinear(model_context, {across: experts.count}, {within: experts.size}, hidden, down)
        self.shared = Mlp(model_context, experts.shared_size, kind, "mlp.shared") if experts.shared_size else None
        self.shared_gate = Linear(model_context, hidden, {"one": 1}, quantized=False) if experts.shared_size else None

    def __call__(self, x: Array, real: Array) -> Array:
        """A token that is not `real` goes to no expert, and so makes none be read."""
        weights, chosen = self._route(x)
        up, down, by_token = self.experts_up, self.experts_down, partition(self.model_context.token_axis(len(x)))
        y = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_token, by_token, by_token, Arrays(*up.split), Arrays(*down.split)),  # type: ignore[arg-type]
            out_specs=by_token,
            check_vma=False,
        )(x, jnp.where(real[:, None], chosen, self.sizes.count), weights, up.arrays, down.arrays)
        if self.shared is not None and self.shared_gate is not None:
            y += (self.shared(x) * jax.nn.sigmoid(self.shared_gate(x, jnp.float32))).astype(x.dtype)
        return y

    def _route(self, x: Array) -> tuple[Array, Array]:
        """Returns the weights and the numbers of each token's experts, both `[tokens, active]`."""
        logits, normalized = self.router(x, jnp.float32), self.sizes.normalized
        weights, chosen = lax.top_k(logits if normalized else jax.nn.softmax(logits), self.sizes.active)
        return jax.nn.softmax(weights) if normalized else weights, chosen

    def _on_one_device(self, x: Array, chosen: Array, weights: Array, up: Arrays, down: Arrays) -> Array:
        model_context, own = self.model_context, len(up[0])
        if model_context.expert_parallel:  # another device's experts sort last, with the padding
            chosen -= lax.axis_index(TENSOR) * own
            chosen = jnp.where((chosen >= 0) & (chosen < own), chosen, own)
        token, line, offsets = sort_choices(chosen, own, alignment(model_context.kernels.grouped_matmul))
        multiply = partial(
            _multiply, model_context, model_context.kernels.grouped_matmul, chosen.size // self.sizes.count
        )
        y, method = x.take(token, axis=0, mode="clip"), self.experts_up.method
        y = multiply(method, y, Matrices(up.weight, up.scale), offsets, _peaks(y, up, offsets), gated=True)
        method = self.experts_down.method
        peaks = _peaks(y, down, offsets, sliced=rounds_lines(method) and not model_context.expert_parallel)
        y = multiply(method, y, Matrices(down.weight, down.scale), offsets, peaks)
        by_token = y.take(line, axis=0, mode="clip") * weights[..., None]
        return lax.psum(jnp.where((chosen < own)[..., None], by_token, 0).sum(axis=1).astype(x.dtype), TENSOR)


def _peaks(lines: Array, arrays: Arrays, offsets: Array, *, sliced: bool = False) -> Array | None:
    """Returns `[lines, 1]` to round the lines by, or None if the matmul can measure that itself.

    A device with a slice of each expert must round its activations as one with the whole would.
    """
    measured = lax.pmax(peaks_of(lines), TENSOR) if sliced else None
    if arrays.input_scale is None:
        return measured
    expert = (jnp.arange(len(lines))[:, None] >= offsets[1:-1]).sum(axis=1)
    return stored_peaks(
        arrays.input_scale[expert], arrays.weight.dtype, peaks_of(lines) if measured is None else measured
    )


def why_unsupported(model_context: ModelContext, backend: str) -> str | None:
    """Why a backend of the grouped matmul cannot take the experts that each device has, as "needs ...", or None."""
    reasons = (
        unsupported(backend, one.inputs, one.outputs, model_context.dtype, one.block) for one in _forms(model_context)
    )
    return next(filter(None, reasons), None)


def sample_experts(model_context: ModelContext) -> tuple[Callable[..., Array], tuple[Sample, Sample]]:
    """An op and its arguments, with which to compare backends at each device's sizes: `op(*arguments, backend=...)`.

    The op returns `[lines, width]`, with the two matmuls' results side by side. Each has inputs of its own, since
    rounding one's result to 8 bits for the other would magnify harmless differences.
    """

    def op(up: Sample, down: Sample, *, backend: str) -> Array:
        few, _, many = SAMPLE_SIZES  # so that one has the tiles of decodes, and the other those of a prompt
        multiply = partial(_multiply, model_context, backend)
        products = multiply(few, forms[0].method, *up, gated=True), multiply(many, forms[1].method, *down)
        return jnp.concatenate(products, axis=1)[: sum(SAMPLE_SIZES)]

    forms, sample = _forms(model_context), partial(sample_groups, SAMPLE_SIZES, dtype=model_context.dtype)
    up, down = (
        sample(inputs=inputs, outputs=outputs, scheme=method.scheme, block=block)
        for inputs, outputs, method, block in forms
    )
    return op, (up, down)


def _multiply(
    model_context: ModelContext,
    backend: str,
    usual: int,
    method: Method,
    x: Array,
    matrices: Matrices,
    offsets: Array,
    peaks: Array | None = None,
    *,
    gated: bool = False,
) -> Array:
    """The grouped matmul, followed if `gated` by the model's activation. The op itself can apply only SiLU."""
    activation = model_context.spec.activation
    swiglu = gated and activation == "silu"
    y = grouped_matmul(x, matrices, offsets, peaks, method=method, usual=usual, swiglu=swiglu, backend=backend)
    return activate(y, activation, gated=True) if gated and not swiglu else y


class _Form(NamedTuple):
    """What a kernel sees of an expert's matrix."""

    inputs: int
    outputs: int
    method: Method
    block: int | None


def _forms(model_context: ModelContext) -> list[_Form]:
    """Describes an expert's two matrices on one device. Each counts as quantized if it is in any layer."""
    spec, forms = model_context.spec, []
    assert spec.experts
    size = spec.experts.size // (1 if model_context.expert_parallel else model_context.mesh.shape[TENSOR])
    for module, inputs, outputs in zip(MATRICES, (spec.hidden_size, size), (2 * size, spec.hidden_size), strict=True):
        quantized = any(model_context.quantizes(kind, module) for kind in spec.kinds if kind.sparse)
        block = math.gcd(model_context.scaling.block, inputs) if quantized and model_context.scaling.block else None
        forms.append(_Form(inputs, outputs, model_context.method(quantized), block))
    return forms
