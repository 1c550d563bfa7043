"""Grouped-query attention over the paged pool."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Norm, OutputLinear
from jaxserve.models.layers.rope import rotate, turns
from jaxserve.models.sharding import CONTEXT, POOL_AXES, partition, placement, stored_kv_heads
from pallas_kernels.paged_attention import Pool, View, pool_shapes
from pallas_kernels.ragged import Rows


def describe_pool(model_context: ModelContext, pages: int, page_size: int) -> Pool:
    """Of `n` stripes, the i-th has positions i, i + n, i + 2n and so on, and so an equal part of every page."""
    spec, mesh, cp_size = model_context.spec, model_context.mesh, model_context.cp_size
    dtype = model_context.dtype if model_context.kv_dtype is None else model_context.kv_dtype
    shapes = pool_shapes(pages, stored_kv_heads(spec, mesh) * cp_size, page_size // cp_size, spec.head_dim, dtype)
    return jax.tree.map(lambda leaf: leaf.update(sharding=placement(mesh, *POOL_AXES)), shapes)


class Attention(nnx.Module):
    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context, self.window, self.rope = model_context, kind.window, kind.rope
        self.kv_heads = stored_kv_heads(spec, model_context.mesh)
        # A KV head's queries, key and value lie together, so that one split of the fused matrix suits all three.
        fused = {"kv_heads": ((1 + spec.output_gate) * spec.heads + 2 * self.kv_heads) * spec.head_dim}
        hidden = {"hidden": spec.hidden_size}
        qkv, out = model_context.quantizes(kind, "attention.qkv"), model_context.quantizes(kind, "attention.out")
        self.qkv = Linear(model_context, hidden, fused, bias=spec.qkv_bias, quantized=qkv)
        self.query_norm = Norm(model_context, of_heads=True) if spec.head_norms else None
        self.key_norm = Norm(model_context, of_heads=True) if spec.head_norms else None
        self.out = OutputLinear(model_context, {"heads": spec.heads * spec.head_dim}, bias=spec.out_bias, quantized=out)

    def __call__(self, x: Array, pool: Pool, tokens: AttentionMetadata) -> tuple[Array, Pool]:
        """`x` is `[tokens, hidden]`. Returns the output, in parts, and the pool with this batch's KV in it."""
        spec = self.model_context.spec
        fused = self.model_context.spread(self.qkv(x), "kv_heads")
        if self.model_context.kernels.float32_qkv:
            fused = fused.astype(jnp.float32)
        fused = fused.reshape(len(x), self.kv_heads, -1, spec.head_dim)
        with_gates = fused[:, :, :-2].reshape(len(x), spec.heads, -1, spec.head_dim)
        queries, keys, values = with_gates[:, :, 0], fused[:, :, -2], fused[:, :, -1]
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if self.rope:
            by = turns(tokens.positions, tokens.prompt_sizes, self.rope, spec.head_dim)
            if self.model_context.kernels.stores_rope_angles:
                by = lax.optimization_barrier(by)
            queries, keys = rotate(queries, by), rotate(keys, by)

        by_head, by_page = partition("tokens", "heads"), partition(*POOL_AXES)
        output, pool = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_head, by_head, by_head, by_page, partition()),
            out_specs=(partition(self.model_context.token_axis(len(x)), "heads"), by_page),
            check_vma=False,
        )(queries.astype(x.dtype), keys.astype(x.dtype), values.astype(x.dtype), pool, tokens.rows)
        if spec.output_gate:
            output *= jax.nn.sigmoid(with_gates[:, :, 1].astype(x.dtype))
        return self.out.parts(output.reshape(len(x), -1)), pool

    def _on_one_device(self, queries: Array, keys: Array, values: Array, pool: Pool, rows: Rows) -> tuple[Array, Pool]:
        """Every query meets this stripe's keys. A stripe's output then counts by its share of the softmax."""
        model_context, cp_size = self.model_context, self.model_context.cp_size
        view = View(lax.axis_index(CONTEXT) if cp_size > 1 else 0, cp_size, self.window)
        scale = model_context.spec.attention_scale
        output, log_sum_exp, pool = model_context.attend(queries, keys, values, pool, rows, view, scale=scale)
        if cp_size == 1:
            return output, pool
        part = output * jax.nn.softmax(lax.all_gather(log_sum_exp, CONTEXT), axis=0)[view.offset, ..., None]
        divided = model_context.token_axis(len(part)) == "chunk"
        merged = lax.psum_scatter(part, CONTEXT, tiled=True) if divided else lax.psum(part, CONTEXT)
        return merged.astype(output.dtype), pool
