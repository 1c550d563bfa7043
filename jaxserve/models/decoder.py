"""The one decoder, for every family: `stem.embed`, then each layer, then `stem.logits`."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import Blueprint
from jaxserve.models.layers.attention import Attention
from jaxserve.models.layers.basic import Linear, Mlp, Norm, Tokens
from jaxserve.models.layers.gated_delta import DeltaNet
from jaxserve.models.layers.moe import Mixture
from jaxserve.models.sharding import TENSOR, placement
from pallas_kernels.add_norm import Update

type Cache = Any  # what a layer keeps between steps: a pool of pages, or each slot's recurrent state


class Stem(nnx.Module):
    """Everything outside the layers. Both ends are one module, because they may share a matrix."""

    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        self.mesh, self.embedding_scale = blueprint.mesh, spec.embedding_scale
        split = blueprint.mesh.shape[TENSOR]
        table = partial(Linear, blueprint, {"hidden": spec.hidden_size}, quantized=False)
        vocab = {"vocab": math.ceil(spec.vocab_size / split) * split}
        self.tokens = table(vocab)
        self.positions = None if spec.rope else table({"positions": spec.context})
        self.norm = Norm(blueprint)
        self.head = None if spec.tied_head else table(vocab)

    def embed(self, ids: Array, positions: Array) -> Array:
        """`[tokens]` to `[tokens, hidden]`."""
        x = self.tokens.weight[...][ids] * self.embedding_scale
        return x if self.positions is None else x + self.positions.weight[...][positions]

    def logits(self, x: Array, vocab_size: int) -> Array:
        """`[tokens, hidden]` to float32 `[tokens, vocab_size]`, without the rows that only pad the vocabulary."""
        logits = (self.tokens if self.head is None else self.head)(self.norm(x), jnp.float32)
        # Split first and whole after, or XLA gathers the head's weights in place of its logits.
        logits = lax.with_sharding_constraint(logits, placement(self.mesh, "tokens", "vocab"))
        return lax.with_sharding_constraint(logits, placement(self.mesh))[:, :vocab_size]


class Layer(nnx.Module):
    def __init__(self, blueprint: Blueprint, kind: LayerKind) -> None:
        self.blueprint, spec = blueprint, blueprint.spec
        self.attention_norm = Norm(blueprint)
        self.attention = DeltaNet(blueprint, kind) if kind.recurrent else Attention(blueprint, kind)
        self.after_attention_norm = Norm(blueprint) if spec.after_norms else None
        self.mlp_norm = Norm(blueprint)
        self.mlp = Mixture(blueprint, kind) if kind.sparse else Mlp(blueprint, spec.mlp_size, kind)
        self.after_mlp_norm = Norm(blueprint) if spec.after_norms else None

    def __call__(self, residual: Array, update: Update, cache: Cache, tokens: Tokens) -> tuple[Array, Update, Cache]:
        """A layer adds the update of the one before it, and leaves its own to the next, so that sum and norm fuse."""
        residual, x = self.attention_norm.after_adding(residual, update)
        parts, cache = self.attention(x, cache, tokens)
        residual, x = self.mlp_norm.after_adding(residual, _update(parts, self.after_attention_norm))
        parts = self.mlp(x, tokens.real)[None] if isinstance(self.mlp, Mixture) else self.mlp.parts(x)
        return residual, _update(parts, self.after_mlp_norm), cache


def _update(parts: Array, norm: Norm | None) -> Update:
    return Update(parts, None if norm is None else norm.weights)


class Decoder(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        self.stem = Stem(blueprint)
        self.layers = nnx.List([Layer(blueprint, kind) for kind in blueprint.spec.kinds])
