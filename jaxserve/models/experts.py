"""A mixture of experts. Tokens are sorted by expert and go through a grouped matmul, so none is ever dropped."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.models.blueprint import Blueprint
from jaxserve.models.grouped import Grouped, grouped_matmul
from jaxserve.models.layers import Linear, Mlp, activate
from jaxserve.models.sharding import TENSOR, partition
from pallas_kernels.matmul import STORED, peaks_of


class Matrices(nnx.Module):
    """A `Linear` for each expert. The weight is `[experts, inputs, outputs]`, as `ragged_dot` takes it."""

    def __init__(
        self, blueprint: Blueprint, experts: dict[str, int], inputs: dict[str, int], outputs: dict[str, int]
    ) -> None:
        stored = STORED.get(blueprint.quantization)
        self.weight = blueprint.weight(stored, **experts, **inputs, **outputs)
        self.scale = None if stored is None else blueprint.weight(jnp.float32, **experts, **outputs)
        self.split = partition(*experts, *inputs, *outputs), partition(*experts, *outputs)

    @property
    def stack(self) -> Grouped:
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
        self.experts_up = Matrices(blueprint, {across: experts.count}, hidden, {within: 2 * experts.size})
        self.experts_down = Matrices(blueprint, {across: experts.count}, {within: experts.size}, hidden)
        self.shared = Mlp(blueprint, experts.shared_size) if experts.shared_size else None
        self.shared_gate = Linear(blueprint, hidden, {"one": 1}, quantized=False) if experts.shared_size else None

    def __call__(self, x: Array, real: Array) -> Array:
        """A token that is not `real` goes to no expert, and so makes none be read."""
        weights, chosen = lax.top_k(jax.nn.softmax(self.router(x, jnp.float32)), self.sizes.active)
        if self.sizes.normalized:
            weights /= weights.sum(axis=-1, keepdims=True)
        up, down, by_token = self.experts_up, self.experts_down, partition(self.blueprint.token_axis(len(x)))
        y = jax.shard_map(
            self._on_one_device,
            mesh=self.blueprint.mesh,
            in_specs=(by_token, by_token, by_token, up.split, down.split),
            out_specs=by_token,
            check_vma=False,
        )(x, jnp.where(real[:, None], chosen, self.sizes.count), weights, up.stack, down.stack)
        if self.shared is not None and self.shared_gate is not None:
            y += (self.shared(x) * jax.nn.sigmoid(self.shared_gate(x, jnp.float32))).astype(x.dtype)
        return y

    def _on_one_device(self, x: Array, chosen: Array, weights: Array, up: Grouped, down: Grouped) -> Array:
        own, usual = len(up[0]), chosen.size // self.sizes.count
        if self.blueprint.whole_experts:  # another device's experts sort last, with the padding, and give zeros
            chosen -= lax.axis_index(TENSOR) * own
            chosen = jnp.where(chosen < 0, own, chosen)
        order = jnp.argsort(chosen.ravel())
        sizes = (chosen.ravel() == jnp.arange(own)[:, None]).sum(axis=1)
        on_tpu = self.blueprint.attention == "tpu" or self.blueprint.device.platform == "tpu"
        multiply = partial(grouped_matmul, sizes=sizes, usual=usual, method=self.blueprint.method(), on_tpu=on_tpu)
        y = activate(multiply(x[order // self.sizes.active], up), self.blueprint.spec.activation, gated=True)
        # A device with a slice of each expert must round its activations as one with the whole would.
        rounds = self.blueprint.quantization in ("w8a8", "fp8") and not self.blueprint.whole_experts
        y = multiply(y, down, lax.pmax(peaks_of(y), TENSOR) if rounds else None)
        by_token = y[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return lax.psum((by_token * weights[..., None]).sum(axis=1).astype(x.dtype), TENSOR)
