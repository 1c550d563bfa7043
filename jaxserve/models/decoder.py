"""The one decoder, for every family: `stem.embed`, then each layer, then `stem.logits`."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.attention import Attention, describe_pool
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Mlp, Norm
from jaxserve.models.layers.gated_delta import DeltaNet, describe_state
from jaxserve.models.layers.moe import MoE
from jaxserve.models.sharding import TENSOR, placement
from pallas_kernels.add_norm import Update

type Cache = Any  # what a layer keeps between steps: a pool of pages, or each slot's recurrent state


def describe_cache(model_context: ModelContext, kind: LayerKind, size: int, page_size: int) -> Cache:
    return describe_state(model_context, size) if kind.recurrent else describe_pool(model_context, size, page_size)


class EmbeddingAndHead(nnx.Module):
    """Everything outside the layers. Both ends are one module, because they may share a matrix."""

    def __init__(self, model_context: ModelContext) -> None:
        spec = model_context.spec
        self.mesh, self.embedding_scale = model_context.mesh, spec.embedding_scale
        split = model_context.mesh.shape[TENSOR]
        table = partial(Linear, model_context, {"hidden": spec.hidden_size}, quantized=False)
        vocab = {"vocab": math.ceil(spec.vocab_size / split) * split}
        self.tokens = table(vocab)
        self.positions = None if spec.rope else table({"positions": spec.context})
        self.norm = Norm(model_context)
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
    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        self.model_context, spec = model_context, model_context.spec
        self.attention_norm = Norm(model_context)
        self.attention = DeltaNet(model_context, kind) if kind.recurrent else Attention(model_context, kind)
        self.after_attention_norm = Norm(model_context) if spec.after_norms else None
        self.mlp_norm = Norm(model_context)
        self.mlp = MoE(model_context, kind) if kind.sparse else Mlp(model_context, spec.mlp_size, kind)
        self.after_mlp_norm = Norm(model_context) if spec.after_norms else None

    def __call__(
        self, residual: Array, update: Update, cache: Cache, tokens: AttentionMetadata
    ) -> tuple[Array, Update, Cache]:
        """A layer adds the update of the one before it, and leaves its own to the next, so that sum and norm fuse."""
        residual, x = self.attention_norm.after_adding(residual, update)
        parts, cache = self.attention(x, cache, tokens)
        residual, x = self.mlp_norm.after_adding(residual, _update(parts, self.after_attention_norm))
        parts = self.mlp(x, tokens.real)[None] if isinstance(self.mlp, MoE) else self.mlp.parts(x)
        return residual, _update(parts, self.after_mlp_norm), cache


def _update(parts: Array, norm: Norm | None) -> Update:
    return Update(parts, None if norm is None else norm.weights)


class Decoder(nnx.Module):
    def __init__(self, model_context: ModelContext) -> None:
        self.stem = EmbeddingAndHead(model_context)
        self.layers = nnx.List([Layer(model_context, kind) for kind in model_context.spec.kinds])
