"""Building blocks. A module is built with descriptions of its weights, which `weights.py` then fills in."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.core.model_spec import ModelSpec
from jaxserve.models.sharding import placement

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

    @property
    def precision(self) -> str:
        """By default an accelerator multiplies float32 matrices with fewer bits."""
        return "highest" if self.dtype == jnp.float32 else "default"

    def weight(self, **axes: int) -> nnx.Param:
        """Describe a weight by the names and sizes of its axes."""
        sharding = placement(self.mesh, *axes)
        return nnx.Param(jax.ShapeDtypeStruct(tuple(axes.values()), self.dtype, sharding=sharding))


class Linear(nnx.Module):
    """The model's one matmul. The weight is `[*outputs, inputs]`."""

    def __init__(self, blueprint: Blueprint, inputs: dict[str, int], outputs: dict[str, int], *, bias: bool) -> None:
        self.weight = blueprint.weight(**outputs, **inputs)
        self.bias = blueprint.weight(**outputs) if bias else None

    def __call__(self, x: Array, dtype: DTypeLike | None = None) -> Array:
        """`[tokens, inputs]` to `[tokens, *outputs]`."""
        y = jnp.einsum("ti,...i->t...", x, self.weight[...], preferred_element_type=dtype)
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
    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        hidden, inner = {"hidden": spec.hidden_size}, {"mlp": spec.mlp_size}
        self.activation, self.gated = spec.activation, spec.gated_mlp
        self.up = Linear(blueprint, hidden, {"parts": 2 if self.gated else 1} | inner, bias=spec.mlp_bias)
        self.down = Linear(blueprint, inner, hidden, bias=spec.mlp_bias)

    def __call__(self, x: Array) -> Array:
        parts = self.up(x)  # [tokens, gate and up, mlp]
        y = ACTIVATIONS[self.activation](parts[:, 0])
        return self.down(y * parts[:, 1] if self.gated else y)
