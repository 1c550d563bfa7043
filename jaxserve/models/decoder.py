"""The one decoder, for every family: `stem.embed`, then each layer, then `stem.logits`."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.models.attention import Attention
from jaxserve.models.layers import Blueprint, Linear, Mlp, Norm
from jaxserve.models.sharding import TENSOR, placement
from pallas_kernels.paged_attention import Rows


class Stem(nnx.Module):
    """Everything outside the layers. Both ends are one module, because they may share a matrix."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        self.mesh = blueprint.mesh
        split = blueprint.mesh.shape[TENSOR]
        hidden, vocab = {"hidden": spec.hidden_size}, {"vocab": math.ceil(spec.vocab_size / split) * split}
        self.tokens = Linear(blueprint, hidden, vocab, bias=False)
        self.positions = None if spec.rope else Linear(blueprint, hidden, {"positions": spec.context}, bias=False)
        self.norm = Norm(blueprint)
        self.head = None if spec.tied_head else Linear(blueprint, hidden, vocab, bias=False)

    def embed(self, ids: Array, positions: Array) -> Array:
        """`[tokens]` to `[tokens, hidden]`."""
        x = self.tokens.weight[...][ids]
        return x if self.positions is None else x + self.positions.weight[...][positions]

    def logits(self, x: Array, vocab_size: int) -> Array:
        """`[tokens, hidden]` to float32 `[tokens, vocab_size]`, without the rows that only pad the vocabulary."""
        logits = (self.tokens if self.head is None else self.head)(self.norm(x), jnp.float32)
        # Split first and whole after, or XLA gathers the head's weights in place of its logits.
        logits = lax.with_sharding_constraint(logits, placement(self.mesh, "tokens", "vocab"))
        return lax.with_sharding_constraint(logits, placement(self.mesh))[:, :vocab_size]


class Layer(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.attention_norm = Norm(blueprint)
        self.attention = Attention(blueprint)
        self.mlp_norm = Norm(blueprint)
        self.mlp = Mlp(blueprint)

    def __call__(self, x: Array, pool: Array, positions: Array, rows: Rows) -> tuple[Array, Array]:
        attended, pool = self.attention(self.attention_norm(x), pool, positions, rows)
        x += attended
        return x + self.mlp(self.mlp_norm(x)), pool


class Decoder(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.stem = Stem(blueprint)
        self.layers = nnx.List([Layer(blueprint) for _ in range(blueprint.spec.layers)])
