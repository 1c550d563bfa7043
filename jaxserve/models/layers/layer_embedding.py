"""Per-layer embeddings. A token has a small embedding for each layer, which that layer gates and adds at its end."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import Linear, Norm, OutputLinear, activate
from jaxserve.models.quantization import Axis
from jaxserve.models.sharding import padded_rows
from pallas_kernels.add_norm import Update


class LayerEmbeddings(nnx.Module):
    """Makes every layer's embedding at once, from a table and from the token's usual embedding."""

    def __init__(self, model_context: ModelContext, vocab: Axis) -> None:
        spec = model_context.spec
        self.model_context = model_context
        every_layer = {"layer_embedding": spec.layers * spec.layer_embedding_size}
        self.tokens = Linear(model_context, every_layer, vocab)
        self.projection = Linear(model_context, {"hidden": spec.hidden_size}, every_layer)
        self.norm = Norm(model_context, spec.layer_embedding_size)

    def row_orders(self) -> dict[str, np.ndarray]:
        return {"tokens": padded_rows(self.model_context.spec.vocab_size, self.model_context.mesh)}

    def __call__(self, ids: Array, x: Array) -> Array:
        """Takes `[tokens]` and their embeddings `[tokens, hidden]` to `[tokens, layers, size]`."""
        spec = self.model_context.spec
        shape = len(ids), spec.layers, spec.layer_embedding_size
        looked_up = self.tokens.rows(ids).reshape(shape) * spec.layer_embedding_size**0.5
        projected = self.norm(self.projection(x).reshape(shape) * spec.hidden_size**-0.5)
        return (looked_up + projected) * 2**-0.5


class EmbeddingGate(nnx.Module):
    """A layer's last sublayer. It is a gated MLP, in which the layer's embedding is what the gate multiplies."""

    QUANTIZABLE = "embedding.gate", "embedding.out"

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context = model_context
        gate, out = (model_context.method(kind, path) for path in self.QUANTIZABLE)
        size = {"layer_embedding": spec.layer_embedding_size}
        self.gate = Linear(model_context, {"hidden": spec.hidden_size}, size, gate)
        self.out = OutputLinear(model_context, size, out)
        self.norm = Norm(model_context)

    def __call__(self, residual: Array, embedding: Array) -> Update:
        """Takes `[tokens, hidden]` and `[tokens, size]`."""
        both = jnp.concatenate([self.gate(residual), embedding], axis=1)
        gated = activate(both, self.model_context.spec.activation, gated=True)
        return Update(self.out.parts(gated), self.norm.weights)
