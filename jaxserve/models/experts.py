"""A mixture of experts. Tokens are sorted by expert and go through a grouped matmul, so none is ever dropped."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.models.blueprint import Blueprint
from jaxserve.models.layers import Linear, Mlp, activate
from jaxserve.models.sharding import TENSOR, partition
from pallas_kernels.grouped_matmul import Matrices, alignment, grouped_matmul, unsupported
from pallas_kernels.grouped_matmul.layout import rounds_lines
from pallas_kernels.grouped_matmul.routing import sort_choices
from pallas_kernels.grouped_matmul.samples import Sample, sample_groups
from pallas_kernels.matmul import STORED, peaks_of

type Arrays = tuple[Array, Array | None]  # the weight and the scale of an `ExpertLinear`

SAMPLE_SIZES = 8, 0, 168  # lines of each expert in `sample_experts`: part of a tile, none, and several tiles


class ExpertLinear(nnx.Module):
    """A `Linear` for each expert. The weight is `[experts, outputs, inputs]`."""

    def __init__(
        self, blueprint: Blueprint, experts: dict[str, int], inputs: dict[str, int], outputs: dict[str, int]
    ) -> None:
        stored = STORED.get(blueprint.quantization)
        self.weight = blueprint.weight(stored, **experts, **outputs, **inputs)
        self.scale = None if stored is None else blueprint.weight(jnp.float32, **experts, **outputs)
        self.split = partition(*experts, *outputs, *inputs), partition(*experts, *outputs)

    @property
    def arrays(self) -> Arrays:
        return self.weight[...], None if self.scale is None else self.scale[...]


class Mixture(nnx.Module):
    """Each device has a share of every expert, laid out as in `Mlp`, or with `whole_experts` all of some.

    Either way it sees every token, and one sum over the devices gives the output.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        experts, hidden = blueprint.spec.experts, {"hidden": blueprint.spec.hidden_size}
        assert experts
        self.blueprint, self.sizes = blueprint, experts
        self.router = Linear(blueprint, hidden, {"experts": experts.count}, quantized=False)
        across, within = ("whole_experts", "whole_mlp") if blueprint.whole_experts else ("experts", "mlp")
        self.experts_up = ExpertLinear(blueprint, {across: experts.count}, hidden, {within: 2 * experts.size})
        self.experts_down = ExpertLinear(blueprint, {across: experts.count}, {within: experts.size}, hidden)
        self.shared = Mlp(blueprint, experts.shared_size) if experts.shared_size else None
        self.shared_gate = Linear(blueprint, hidden, {"one": 1}, quantized=False) if experts.shared_size else None

    def __call__(self, x: Array, real: Array) -> Array:
        """A token that is not `real` goes to no expert, and so makes none be read."""
        weights, chosen = self._route(x)
        up, down, by_token = self.experts_up, self.experts_down, partition(self.blueprint.token_axis(len(x)))
        y = jax.shard_map(
            self._on_one_device,
            mesh=self.blueprint.mesh,
            in_specs=(by_token, by_token, by_token, up.split, down.split),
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
        blueprint, own = self.blueprint, len(up[0])
        if blueprint.whole_experts:  # another device's experts sort last, with the padding
            chosen -= lax.axis_index(TENSOR) * own
            chosen = jnp.where((chosen >= 0) & (chosen < own), chosen, own)
        token, line, offsets = sort_choices(chosen, own, alignment(blueprint.experts_kernel))
        multiply = partial(_multiply, blueprint, blueprint.experts_kernel, chosen.size // self.sizes.count)
        y = multiply(x.take(token, axis=0, mode="clip"), Matrices(*up), offsets, gated=True)
        # A device with a slice of each expert must round its activations as one with the whole would.
        sliced = rounds_lines(blueprint.method()) and not blueprint.whole_experts
        y = multiply(y, Matrices(*down), offsets, lax.pmax(peaks_of(y), TENSOR) if sliced else None)
        by_token = y.take(line, axis=0, mode="clip") * weights[..., None]
        return lax.psum(jnp.where((chosen < own)[..., None], by_token, 0).sum(axis=1).astype(x.dtype), TENSOR)


def why_unsupported(blueprint: Blueprint, backend: str) -> str | None:
    """Why a backend of the grouped matmul cannot take the experts that each device has, as "needs ...", or None."""
    reasons = (unsupported(backend, inputs, outputs, blueprint.dtype) for inputs, outputs in _matrix_sizes(blueprint))
    return next(filter(None, reasons), None)


def sample_experts(blueprint: Blueprint) -> tuple[Callable[..., Array], tuple[Sample, Sample]]:
    """An op and its arguments, with which to compare backends at each device's sizes: `op(*arguments, backend=...)`.

    The op returns `[lines, width]`, with the two matmuls' results side by side. Each has inputs of its own, since
    rounding one's result to 8 bits for the other would magnify harmless differences.
    """

    def op(up: Sample, down: Sample, *, backend: str) -> Array:
        few, _, many = SAMPLE_SIZES  # so that one has the tiles of decodes, and the other those of a prompt
        products = _multiply(blueprint, backend, few, *up, gated=True), _multiply(blueprint, backend, many, *down)
        return jnp.concatenate(products, axis=1)[: sum(SAMPLE_SIZES)]

    up, down = (
        sample_groups(
            SAMPLE_SIZES, inputs=inputs, outputs=outputs, dtype=blueprint.dtype, scheme=blueprint.quantization
        )
        for inputs, outputs in _matrix_sizes(blueprint)
    )
    return op, (up, down)


def _multiply(
    blueprint: Blueprint,
    backend: str,
    usual: int,
    x: Array,
    matrices: Matrices,
    offsets: Array,
    peaks: Array | None = None,
    *,
    gated: bool = False,
) -> Array:
    """The grouped matmul, followed if `gated` by the model's activation. The op itself can apply only SiLU."""
    activation = blueprint.spec.activation
    swiglu = gated and activation == "silu"
    method = blueprint.method()
    y = grouped_matmul(x, matrices, offsets, peaks, method=method, usual=usual, swiglu=swiglu, backend=backend)
    return activate(y, activation, gated=True) if gated and not swiglu else y


def _matrix_sizes(blueprint: Blueprint) -> list[tuple[int, int]]:
    """The inputs and outputs of an expert's two matrices, on one device."""
    experts, hidden = blueprint.spec.experts, blueprint.spec.hidden_size
    assert experts
    size = experts.size // (1 if blueprint.whole_experts else blueprint.mesh.shape[TENSOR])
    return [(hidden, 2 * size), (size, hidden)]
