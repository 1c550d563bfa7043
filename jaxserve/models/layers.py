"""Building blocks. A module is built with descriptions of its weights, which `weights.py` then fills in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.core.model_spec import ModelSpec
from jaxserve.models.matmul import matmul
from jaxserve.models.sharding import TENSOR, placement, stored_kv_heads
from pallas_kernels.paged_attention import Sizes, paged_attention

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class Blueprint:
    """All that a module needs in order to be built."""

    spec: ModelSpec
    mesh: Mesh
    dtype: DTypeLike
    attention: str
    invariant: bool = False  # whether a token must get the same bits in any batch
    sizes: Sizes = ()  # of attention's tiles

    @property
    def device(self) -> jax.Device:
        """The first; the others are of its kind."""
        return self.mesh.devices.flat[0]

    @property
    def on_cpu(self) -> bool:
        return bool(self.device.platform == "cpu")

    @property
    def attend(self) -> Callable[..., tuple[Array, Array, Array]]:
        return partial(paged_attention, backend=self.attention, invariant=self.invariant, sizes=self.sizes)

    @property
    def head_shape(self) -> dict[str, int]:
        """What attention sees on each device."""
        spec, split = self.spec, self.mesh.shape[TENSOR]
        kv_heads = stored_kv_heads(spec, self.mesh)
        return {"heads": spec.heads // split, "kv_heads": kv_heads // split, "head_dim": spec.head_dim}

    @contextmanager
    def numerics(self) -> Iterator[None]:
        """Trace under this, whatever the host program has set. By default accelerators round float32 in matmuls."""
        with jax.enable_x64(False), jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default"):
            yield

    def weight(self, **axes: int) -> nnx.Param:
        """Describe a weight by the names and sizes of its axes."""
        sharding = placement(self.mesh, *axes)
        return nnx.Param(jax.ShapeDtypeStruct(tuple(axes.values()), self.dtype, sharding=sharding))


class Linear(nnx.Module):
    """The model's one matmul. Each argument is an axis's name and size, and the weight is `[outputs, inputs]`.

    A fused weight stays a plain matrix, since XLA's CPU backend would transpose any other shape at every step.
    """

    def __init__(self, blueprint: Blueprint, inputs: dict[str, int], outputs: dict[str, int], *, bias: bool) -> None:
        self.weight = blueprint.weight(**outputs, **inputs)
        self.bias = blueprint.weight(**outputs) if bias else None
        self.on_cpu, self.invariant = blueprint.on_cpu, blueprint.invariant

    def __call__(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """`[tokens, inputs]` to `[tokens, outputs]`."""
        y = matmul(x, self.weight[...], dtype, on_cpu=self.on_cpu, invariant=self.invariant)
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    """RMS norm, or layer norm, which also centres and has a bias."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        self.epsilon = spec.norm_epsilon
        self.weight = blueprint.weight(hidden=spec.hidden_size)
        self.bias = blueprint.weight(hidden=spec.hidden_size) if spec.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.epsilon) * self.weight[...]
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Mlp(nnx.Module):
    """With a gate, the rows of `up` are each device's share of the gate followed by its share of the rest."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        hidden = {"hidden": spec.hidden_size}
        self.activation, self.gated, self.devices = spec.activation, spec.gated_mlp, blueprint.mesh.shape[TENSOR]
        self.up = Linear(blueprint, hidden, {"mlp": (1 + self.gated) * spec.mlp_size}, bias=spec.mlp_bias)
        self.down = Linear(blueprint, {"mlp": spec.mlp_size}, hidden, bias=spec.mlp_bias)

    def __call__(self, x: Array) -> Array:
        # In float32, or a CPU would round to bfloat16 after each operation.
        activate, y = ACTIVATIONS[self.activation], self.up(x).astype(jnp.float32)
        if not self.gated:
            return self.down(activate(y).astype(x.dtype))
        gate, rest = jnp.split(y.reshape(len(x), self.devices, -1), 2, axis=-1)
        return self.down((activate(gate) * rest).astype(x.dtype).reshape(len(x), -1))
