"""The one decoder, for every family: `stem.embed`, then each layer, then `stem.logits`."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind, ModelSpec
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.attention import Attention
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Mlp, Norm, Weight
from jaxserve.models.layers.gated_delta import DeltaNet
from jaxserve.models.layers.latent_attention import LatentAttention
from jaxserve.models.layers.layer_embedding import EmbeddingGate, LayerEmbeddings
from jaxserve.models.layers.moe import MoE, NormedMoE
from jaxserve.models.sharding import padded_rows, placement
from pallas_kernels.add_norm import Update, add

type Cache = Any  # what a layer keeps between steps: a pool of pages, or each slot's recurrent state


class EmbeddingAndHead(nnx.Module):
    """Holds everything outside the layers. Both ends are one module, because they may share a matrix."""

    def __init__(self, model_context: ModelContext) -> None:
        spec = model_context.spec
        self.model_context = model_context
        vocab = {"vocab": len(padded_rows(spec.vocab_size, model_context.mesh))}
        table = partial(Linear, model_context, {"hidden": spec.hidden_size})
        self.tokens = table(vocab)
        self.positions = None if spec.rope or spec.latent else table({"positions": spec.context})
        self.layer_embeddings = LayerEmbeddings(model_context, vocab) if spec.layer_embedding_size else None
        self.norm = Norm(model_context)
        self.head = None if spec.tied_head else table(vocab)
        self.score = Weight(model_context, one=1, hidden=spec.hidden_size) if spec.score_head else None

    @property
    def output(self) -> Linear:
        """The matrix that makes the logits."""
        return self.tokens if self.head is None else self.head

    def row_orders(self) -> dict[str, np.ndarray]:
        """Pads the vocabulary. The padding is never read."""
        order = padded_rows(self.model_context.spec.vocab_size, self.model_context.mesh)
        return {"tokens": order, "head": order}

    def embed(self, ids: Array, positions: Array) -> tuple[Array, Array | None]:
        """Takes `[tokens]` to `[tokens, hidden]`, and to the layers' own embeddings `[tokens, layers, size]` if any."""
        spec = self.model_context.spec
        for token, other in spec.embedded_as:
            ids = jnp.where(ids == token, other, ids)
        x = self.tokens.rows(ids) * spec.embedding_scale
        if self.positions is not None:
            x += self.positions.rows(positions)
        return x, None if self.layer_embeddings is None else self.layer_embeddings(ids, x)

    def logits(self, x: Array, vocab_size: int, tokens: Array | None = None) -> Array:
        """Takes `[rows, hidden]` to float32 `[rows, vocab_size]`, without the logits that only pad the vocabulary.

        `tokens` says which of the step's tokens each row is, and so which adapter it has.
        """
        logits = self._capped(self.output(self.norm(x), jnp.float32, tokens))
        return gather_logits(logits, self.model_context)[:, :vocab_size]

    def some_logits(self, states: Array, ids: Array, tokens: Array) -> Array:
        """Takes normed `[rows, hidden]` to the float32 logits of `[rows, count]` ids, or to a classifier's score."""
        if self.score is not None:
            return (states.astype(jnp.float32) * self.score.weight[...]).sum(axis=-1, keepdims=True)
        return self._capped(self.output.some_outputs(states, ids, tokens))

    def _capped(self, logits: Array) -> Array:
        cap = self.model_context.spec.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits


def gather_logits(logits: Array, model_context: ModelContext) -> Array:
    """Gives every device all the logits. Unless they are first pinned as split, XLA gathers the head's weights."""
    split = lax.with_sharding_constraint(logits, placement(model_context.mesh, "tokens", "vocab"))
    whole: Array = lax.with_sharding_constraint(split, placement(model_context.mesh))
    return whole


class Layer(nnx.Module):
    """Runs attention or its recurrent stand-in, and then an MLP or a mixture of experts."""

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context = model_context
        self.attention_norm = Norm(model_context)
        self.attention = _attention_class(kind)(model_context, kind)
        self.after_attention_norm = Norm(model_context) if spec.after_norms else None
        self.mlp_norm = Norm(model_context)
        mixture = NormedMoE if spec.experts and spec.experts.own_norms else MoE
        self.mlp = mixture(model_context, kind) if kind.sparse else Mlp(model_context, kind, kind.mlp_size)
        self.after_mlp_norm = Norm(model_context) if spec.after_norms else None
        self.embedding = EmbeddingGate(model_context, kind) if spec.layer_embedding_size else None
        self.residual_scale = Weight(model_context, one=1) if spec.layer_scales else None

    def __call__(
        self, residual: Array, update: Update, cache: Cache, metadata: AttentionMetadata, embedding: Array | None
    ) -> tuple[Array, Update, Cache]:
        """A layer adds the update of the one before it, and leaves its own to the next, so that sum and norm fuse."""
        return self.from_normed(*self.attention_norm.after_adding(residual, update), cache, metadata, embedding)

    def from_normed(
        self, residual: Array, x: Array, cache: Cache, metadata: AttentionMetadata, embedding: Array | None
    ) -> tuple[Array, Update, Cache]:
        """Runs all of the layer after its first norm, whose result is `x`."""
        parts, cache = self.attention(x, cache, metadata)
        residual, x = self.mlp_norm.after_adding(residual, _update(parts, self.after_attention_norm))
        update = _update(self._feed_forward(residual, x, metadata), self.after_mlp_norm)
        if self.embedding is not None and embedding is not None:
            residual = self.model_context.spread(add(residual, update))
            update = self.embedding(residual, embedding)
        if self.residual_scale is not None:
            update = update._replace(scale=self.residual_scale.weight[...])
        return residual, update, cache

    def _feed_forward(self, residual: Array, x: Array, metadata: AttentionMetadata) -> Array:
        """Returns `[parts, tokens, hidden]`, given the residual stream and its norm."""
        if isinstance(self.mlp, NormedMoE):
            return self.mlp.from_residual(residual, x, metadata.real)[None]
        return self.mlp(x, metadata.real)[None] if isinstance(self.mlp, MoE) else self.mlp.parts(x)


def describe_cache(model_context: ModelContext, kind: LayerKind, size: int, page_size: int) -> Cache:
    """Returns the shapes of a layer's cache, for `size` pages or, if the layer is recurrent, for `size` slots."""
    return _attention_class(kind).describe_cache(model_context, kind, size, page_size)


def quantizable_modules(kind: LayerKind) -> tuple[str, ...]:
    """Returns the paths of a layer's matrices that may be quantized."""
    mlp = MoE.QUANTIZABLE if kind.sparse else Mlp.QUANTIZABLE
    return *_attention_class(kind).QUANTIZABLE, *mlp, *EmbeddingGate.QUANTIZABLE


def pair_flops(spec: ModelSpec, kind: LayerKind) -> int:
    """Returns the arithmetic of an attention layer for one query and one KV position, over all heads."""
    key_dim = kind.head_dim + kind.rank
    value_dim = kind.rank or kind.head_dim
    return 2 * spec.heads * (key_dim + value_dim)


def _attention_class(kind: LayerKind) -> type[Attention] | type[LatentAttention] | type[DeltaNet]:
    return DeltaNet if kind.recurrent else LatentAttention if kind.latent else Attention


def _update(parts: Array, norm: Norm | None) -> Update:
    return Update(parts, None if norm is None else norm.weights)


class Decoder(nnx.Module):
    """Holds the whole model. The names of its modules are also those in a converted checkpoint."""

    def __init__(self, model_context: ModelContext) -> None:
        self.stem = EmbeddingAndHead(model_context)
        self.layers = nnx.List([Layer(model_context, kind) for kind in model_context.spec.kinds])
