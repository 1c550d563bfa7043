"""A draft head: one layer that predicts a token from the token before it and from a state of the position before that.

The state is the target's where the target has computed that position, and further on it is the head's own output:

    position    p - 1              p                  p + 1
    state       the target's       the target's       the head's, from p
    token       p                  p + 1, the newest  p + 2, a draft
    predicts                       p + 2              p + 3

MTP projects the token and the state to the layer's input. EAGLE-3 first projects several of the target's layers to one
state, and gives its attention the token and the state side by side.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Cache, Decoder, EmbeddingAndHead, Layer, gather_logits
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Matrix, Norm, Weight
from jaxserve.models.sharding import padded_rows, placement
from pallas_kernels.add_norm import NormWeights, add, normalize


class HeadStem(nnx.Module):
    """Holds all of a head but its layer. Where it has no embedding or no output matrix, it uses the target's."""

    def __init__(self, model_context: ModelContext) -> None:
        spec = model_context.spec
        head = spec.draft_head
        assert head and model_context.target_spec
        self.model_context = model_context
        is_mtp = head.form == "mtp"
        hidden = {"hidden": spec.hidden_size}
        width = 2 * spec.hidden_size if is_mtp else len(head.taps) * model_context.target_spec.hidden_size
        self.projection = Linear(model_context, {"hidden": width}, {"mlp": spec.hidden_size})
        self.feature_norm = None if head.feature_norm == "none" else Weight(model_context, hidden=width)
        self.token_norm = Norm(model_context) if is_mtp else None
        self.state_norm = Norm(model_context)
        self.norm = Norm(model_context)
        tables = {name: {"vocab": len(order)} for name, order in self.row_orders().items()}
        self.tokens = Linear(model_context, hidden, tables["tokens"]) if head.own_embedding else None
        self.head = Linear(model_context, hidden, tables["head"]) if head.outputs else None
        self.offsets = Weight(model_context, jnp.float32, positions=head.outputs) if head.mapped else None

    def row_orders(self) -> dict[str, np.ndarray]:
        """Pads each table by repeating its first rows."""
        spec = self.model_context.spec
        assert spec.draft_head
        sizes = {"tokens": spec.vocab_size, "head": spec.draft_head.outputs or 1}
        return {name: padded_rows(rows, self.model_context.mesh) for name, rows in sizes.items()}

    def project(self, parts: Sequence[Array]) -> Array:
        """Takes several `[tokens, width]`, side by side, to `[tokens, hidden]`, of which each device has all."""
        projected = self.projection(jnp.concatenate(parts, axis=-1))
        whole: Array = lax.with_sharding_constraint(projected, placement(self.model_context.mesh))
        return whole


class Head(nnx.Module):
    """Holds a whole draft head. The names of its modules are also those in a converted checkpoint."""

    def __init__(self, model_context: ModelContext) -> None:
        assert model_context.spec.draft_head
        self.model_context = model_context
        self.head_spec = model_context.spec.draft_head
        self.stem = HeadStem(model_context)
        self.layers = nnx.List([Layer(model_context, kind) for kind in model_context.spec.kinds])

    def read_target(self, target: EmbeddingAndHead, hidden: Array, features: Sequence[Array]) -> Array:
        """Returns the states `[tokens, hidden]`, given the target's last output and what it had at the taps."""
        if not features:
            return target.norm(hidden)
        if self.stem.feature_norm is not None:
            parts = features if self.head_spec.feature_norm == "each" else [jnp.concatenate(features, axis=-1)]
            weights = jnp.split(self.stem.feature_norm.weight[...], len(parts))
            epsilon = self.model_context.spec.norm_epsilon
            features = [normalize(x, NormWeights(own, None, epsilon)) for x, own in zip(parts, weights, strict=True)]
        return self.stem.project(features)

    def write_kv(
        self, target: EmbeddingAndHead, ids: Array, states: Array, pool: Cache, metadata: AttentionMetadata
    ) -> Cache:
        """Stores the tokens' KV. Only the pool is returned, so the compiler drops the attention itself."""
        _, x = self._inputs(target, ids, states)
        return self.layers[0].attention(x, pool, metadata)[1]

    def __call__(
        self, target: EmbeddingAndHead, ids: Array, states: Array, pool: Cache, metadata: AttentionMetadata
    ) -> tuple[Array, Array, Cache]:
        """Returns the next states, the normed output that gives the logits, and the pool."""
        residual, update, pool = self.layers[0].from_normed(*self._inputs(target, ids, states), pool, metadata, None)
        output = self.model_context.spread(add(residual, update))
        normed = self.stem.norm(output)
        return normed if self.head_spec.feeds_normed else output, normed, pool

    def logits(self, target: EmbeddingAndHead, normed: Array) -> tuple[Array, Array | None]:
        """Returns float32 `[rows, outputs]`, and each output's token id unless that is its own number."""
        output = target.output if self.stem.head is None else self.stem.head
        count = self.head_spec.outputs or self.model_context.spec.vocab_size
        logits = gather_logits(output(normed, jnp.float32), self.model_context)[:, :count]
        offsets = self.stem.offsets
        return logits, None if offsets is None else jnp.arange(count) + offsets.weight[...].astype(jnp.int32)

    def _inputs(self, target: EmbeddingAndHead, ids: Array, states: Array) -> tuple[Array, Array]:
        """Returns the layer's residual stream, and the normed input of its attention."""
        stem = self.stem
        attention_norm = self.layers[0].attention_norm
        embedded = (target.tokens if stem.tokens is None else stem.tokens).rows(ids)
        normed = stem.state_norm(states)
        if stem.token_norm is not None:
            residual = stem.project([stem.token_norm(embedded), normed])
            x = attention_norm(residual)
        else:
            residual = normed if self.head_spec.norm_before_residual else states
            x = jnp.concatenate([attention_norm(embedded), normed], axis=-1)
        return self.model_context.spread(residual), self.model_context.spread(x)


def build_model(model_context: ModelContext) -> Decoder | Head:
    return Head(model_context) if model_context.spec.draft_head else Decoder(model_context)


def stem_matrices(model: Decoder | Head) -> list[Matrix]:
    """Returns the matrices outside the layers that a step multiplies by, with the one that makes the logits first."""
    if isinstance(model, Decoder):
        embeddings = model.stem.layer_embeddings
        return [model.stem.output, *([] if embeddings is None else [embeddings.projection])]
    own = model.stem.head
    output = EmbeddingAndHead(model.model_context.of_target).output if own is None else own
    return [output, model.stem.projection] if model.head_spec.form == "mtp" else [output]
