"""The one decoder, for every family: `stem.embed`, then each layer, then `stem.logits`."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.attention import Attention
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Mlp, Norm
from jaxserve.models.layers.gated_delta import DeltaNet
from jaxserve.models.layers.latent_attention import LatentAttention
from jaxserve.models.layers.moe import MoE
from jaxserve.models.sharding import TENSOR, placement
from pallas_kernels.add_norm import Update

type Cache = Any  # what a layer keeps between steps: a pool of pages, or each slot's recurrent state


class EmbeddingAndHead(nnx.Module):
    """Holds everything outside the layers. Both ends are one module, because they may share a matrix."""

    def __init__(self, model_context: ModelContext) -> None:
        spec = model_context.spec
        self.model_context = model_context
        devices = model_context.mesh.shape[TENSOR]
        self.padded_vocab_size = math.ceil(spec.vocab_size / devices) * devices
        table = partial(Linear, model_context, {"hidden": spec.hidden_size})
        self.tokens = table({"vocab": self.padded_vocab_size})
        self.positions = None if spec.rope or spec.latent else table({"positions": spec.context})
        self.norm = Norm(model_context)
        self.head = None if spec.tied_head else table({"vocab": self.padded_vocab_size})

    def row_orders(self) -> dict[str, np.ndarray]:
        """Pads the vocabulary by repeating its first rows. The padding is never read."""
        order = np.arange(self.padded_vocab_size) % self.model_context.spec.vocab_size
        return {"tokens": order, "head": order}

    def embed(self, ids: Array, positions: Array) -> Array:
        """Takes `[tokens]` to `[tokens, hidden]`."""
        x = self.tokens.weight[...][ids] * self.model_context.spec.embedding_scale
        return x if self.positions is None else x + self.positions.weight[...][positions]

    def logits(self, x: Array, vocab_size: int) -> Array:
        """Takes `[tokens, hidden]` to float32 `[tokens, vocab_size]`, without the rows that only pad the vocabulary."""
        logits = (self.tokens if self.head is None else self.head)(self.norm(x), jnp.float32)
        # Split first and whole after, or XLA gathers the head's weights in place of its logits.
        logits = lax.with_sharding_constraint(logits, placement(self.model_context.mesh, "tokens", "vocab"))
        return lax.with_sharding_constraint(logits, placement(self.model_context.mesh))[:, :vocab_size]


class Layer(nnx.Module):
    """Runs attention or its recurrent stand-in, and then an MLP or a mixture of experts."""

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context = model_context
        self.attention_norm = Norm(model_context)
        self.attention = _attention_class(kind)(model_context, kind)
        self.after_attention_norm = Norm(model_context) if spec.after_norms else None
        self.mlp_norm = Norm(model_context)
        self.mlp = MoE(model_context, kind) if kind.sparse else Mlp(model_context, kind, spec.mlp_size)
        self.after_mlp_norm = Norm(model_context) if spec.after_norms else None

    def __call__(
        self, residual: Array, update: Update, cache: Cache, metadata: AttentionMetadata
    ) -> tuple[Array, Update, Cache]:
        """A layer adds the update of the one before it, and leaves its own to the next, so that sum and norm fuse."""
        residual, x = self.attention_norm.after_adding(residual, update)
        parts, cache = self.attention(x, cache, metadata)
        residual, x = self.mlp_norm.after_adding(residual, _update(parts, self.after_attention_norm))
        parts = self.mlp(x, metadata.real)[None] if isinstance(self.mlp, MoE) else self.mlp.parts(x)
        return residual, _update(parts, self.after_mlp_norm), cache


def describe_cache(model_context: ModelContext, kind: LayerKind, size: int, page_size: int) -> Cache:
    """Returns the shapes of a layer's cache, for `size` pages or, if the layer is recurrent, for `size` slots."""
    return _attention_class(kind).describe_cache(model_context, kind, size, page_size)


def quantizable_modules(kind: LayerKind) -> tuple[str, ...]:
    """Returns the paths of a layer's matrices that may be quantized."""
    return *_attention_class(kind).QUANTIZABLE, *(MoE.QUANTIZABLE if kind.sparse else Mlp.QUANTIZABLE)


def _attention_class(kind: LayerKind) -> type[Attention] | type[LatentAttention] | type[DeltaNet]:
    return DeltaNet if kind.recurrent else LatentAttention if kind.latent else Attention


def _update(parts: Array, norm: Norm | None) -> Update:
    return Update(parts, None if norm is None else norm.weights)


class Decoder(nnx.Module):
    """Holds the whole model. The names of its modules are also those in a converted checkpoint."""

    def __init__(self, model_context: ModelContext) -> None:
        self.stem = EmbeddingAndHead(model_context)
        self.layers = nnx.List([Layer(model_context, kind) for kind in model_context.spec.kinds])
