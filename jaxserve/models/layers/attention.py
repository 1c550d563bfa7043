"""Grouped-query attention over the paged pool."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Norm, OutputLinear, Weight
from jaxserve.models.layers.rope import rotate, rotation
from jaxserve.models.sharding import CONTEXT, POOL_AXES, partition, placement, stored_kv_heads
from pallas_kernels.paged_attention import Pool, View, pool_shapes
from pallas_kernels.ragged import Rows


class Attention(nnx.Module):
    """In `qkv`, a KV head's queries, key and value lie together, so that one split of the matrix suits all three."""

    QUANTIZABLE = "attention.qkv", "attention.out"

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context = model_context
        self.kind = kind
        self.kv_heads = stored_kv_heads(kind.kv_heads, model_context.mesh)
        self.query_heads = (1 + spec.output_gate) * spec.heads  # with their gates
        fused = {"kv_heads": (self.query_heads + 2 * self.kv_heads) * kind.head_dim}
        qkv, out = (model_context.method(kind, path) for path in self.QUANTIZABLE)
        self.qkv = Linear(model_context, {"hidden": spec.hidden_size}, fused, qkv, bias=spec.qkv_bias)
        self.query_norm = Norm(model_context, kind.head_dim) if spec.head_norms else None
        self.key_norm = Norm(model_context, kind.head_dim) if spec.head_norms else None
        self.sinks = Weight(model_context, jnp.float32, heads=spec.heads) if spec.sinks else None
        self.out = OutputLinear(model_context, {"heads": spec.heads * kind.head_dim}, out, bias=spec.out_bias)

    @staticmethod
    def describe_cache(model_context: ModelContext, kind: LayerKind, pages: int, page_size: int) -> Pool:
        """Returns a pool's shapes. Of `n` context-parallel ranks, the i-th has positions i, i + n and so on."""
        dtype = model_context.dtype if model_context.kv_dtype is None else model_context.kv_dtype
        heads = stored_kv_heads(kind.kv_heads, model_context.mesh) * model_context.cp_size
        shapes = pool_shapes(pages, heads, page_size // model_context.cp_size, kind.head_dim, dtype)
        return jax.tree.map(lambda leaf: leaf.update(sharding=placement(model_context.mesh, *POOL_AXES)), shapes)

    def row_orders(self) -> dict[str, np.ndarray]:
        """Groups the rows by KV head. A checkpoint has all the queries, then the keys, then the values."""
        queries = np.arange(self.query_heads).reshape(self.kv_heads, -1)
        keys = self.query_heads + np.arange(self.kv_heads) * self.kind.kv_heads // self.kv_heads
        heads = np.column_stack([queries, keys, keys + self.kind.kv_heads])
        return {"qkv": (heads.reshape(-1, 1) * self.kind.head_dim + np.arange(self.kind.head_dim)).ravel()}

    def __call__(self, x: Array, pool: Pool, metadata: AttentionMetadata) -> tuple[Array, Pool]:
        """Takes `[tokens, hidden]`. Returns the output, in parts, and the pool with this batch's KV in it."""
        spec = self.model_context.spec
        fused = self.model_context.spread(self.qkv(x), "kv_heads")
        if self.model_context.kernels.float32_qkv:
            fused = fused.astype(jnp.float32)
        fused = fused.reshape(len(x), self.kv_heads, -1, self.kind.head_dim)
        with_gates = fused[:, :, :-2].reshape(len(x), spec.heads, -1, self.kind.head_dim)
        queries, keys, values = with_gates[:, :, 0], fused[:, :, -2], fused[:, :, -1]
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.kind.rope:
            cos_sin = rotation(metadata.positions, metadata.prompt_sizes, self.kind.rope, self.kind.head_dim)
            if self.model_context.kernels.stores_rope_angles:
                cos_sin = lax.optimization_barrier(cos_sin)
            queries, keys = rotate(queries, cos_sin), rotate(keys, cos_sin)

        by_head = partition("tokens", "heads")
        by_page = partition(*POOL_AXES)
        sinks = None if self.sinks is None else self.sinks.weight[...]
        output, pool = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_head, by_head, by_head, by_page, partition(), partition("heads")),
            out_specs=(partition(self.model_context.token_axis(len(x)), "heads"), by_page),
            check_vma=False,
        )(queries.astype(x.dtype), keys.astype(x.dtype), values.astype(x.dtype), pool, metadata.rows, sinks)
        if spec.output_gate:
            output *= jax.nn.sigmoid(with_gates[:, :, 1].astype(x.dtype))
        return self.out.parts(output.reshape(len(x), -1)), pool

    def _on_one_device(
        self, queries: Array, keys: Array, values: Array, pool: Pool, rows: Rows, sinks: Array | None
    ) -> tuple[Array, Pool]:
        """Attends to this context-parallel rank's keys, and merges the ranks by their shares of the softmax."""
        model_context = self.model_context
        cp_size = model_context.cp_size
        view = View(lax.axis_index(CONTEXT) if cp_size > 1 else 0, cp_size, self.kind.window)
        scale = model_context.spec.attention_scale
        if sinks is not None and cp_size > 1:  # each rank takes an equal share of a sink
            sinks -= math.log(cp_size)
        output, log_sum_exp, pool = model_context.attend(queries, keys, values, pool, rows, view, sinks, scale=scale)
        if cp_size == 1:
            return output, pool
        part = output * jax.nn.softmax(lax.all_gather(log_sum_exp, CONTEXT), axis=0)[view.offset, ..., None]
        divided = model_context.token_axis(len(part)) == "chunk"
        merged = lax.psum_scatter(part, CONTEXT, tiled=True) if divided else lax.psum(part, CONTEXT)
        return merged.astype(output.dtype), pool
