"""Grouped-query attention over the paged pool."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import AttentionMetadata, Linear, Norm, OutputLinear, Weight
from jaxserve.models.layers.rope import Rotation, layer_rotation, rotate
from jaxserve.models.sharding import POOL_AXES, partition, stored_kv_heads
from pallas_kernels.add_norm import NormWeights, normalize
from pallas_kernels.paged_attention import Pool, join_heads, split_heads
from pallas_kernels.paged_attention.pool import kv_vectors
from pallas_kernels.ragged import Rows


class Attention(nnx.Module):
    """In `qkv`, a KV head's queries, key and value lie together, so that one split of the matrix suits all three.

    A layer that computes no values, or only queries, has `qk` or `q` in its place.
    """

    QUANTIZABLE = "attention.qkv", "attention.qk", "attention.q", "attention.out"

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        self.model_context = model_context
        self.kind = kind
        self.kv_heads = stored_kv_heads(kind.kv_heads, model_context.mesh)
        self.query_heads = (1 + spec.output_gate) * spec.heads  # with their gates
        self.kv_projections = len(kind.projections.removeprefix("q"))
        fused = {"kv_heads": (self.query_heads + self.kv_projections * self.kv_heads) * kind.head_dim}
        method = model_context.method(kind, f"attention.{kind.projections}")
        hidden = {"hidden": spec.attention_inputs}
        setattr(self, kind.projections, Linear(model_context, hidden, fused, method, bias=spec.qkv_bias))
        self.query_norm = Norm(model_context, kind.head_dim) if spec.head_norms else None
        self.key_norm = Norm(model_context, kind.head_dim) if spec.head_norms and kind.keeps_pages else None
        self.sinks = Weight(model_context, jnp.float32, heads=spec.heads) if spec.sinks else None
        out = model_context.method(kind, "attention.out")
        self.out = OutputLinear(model_context, {"heads": spec.heads * kind.head_dim}, out, bias=spec.out_bias)

    @staticmethod
    def describe_cache(model_context: ModelContext, kind: LayerKind, pages: int, page_size: int) -> Pool:
        kv_heads = stored_kv_heads(kind.kv_heads, model_context.mesh)
        return model_context.describe_pool(pages, page_size, kv_heads, kind.head_dim)

    def row_orders(self) -> dict[str, np.ndarray]:
        """Groups the rows by KV head. A checkpoint has all the queries, then the keys, then the values."""
        queries = np.arange(self.query_heads).reshape(self.kv_heads, -1)
        keys = self.query_heads + np.arange(self.kv_heads) * self.kind.kv_heads // self.kv_heads
        heads = np.column_stack([queries, *[keys, keys + self.kind.kv_heads][: self.kv_projections]])
        rows = heads.reshape(-1, 1) * self.kind.head_dim + np.arange(self.kind.head_dim)
        return {self.kind.projections: rows.ravel()}

    def __call__(self, x: Array, pool: Pool, metadata: AttentionMetadata) -> tuple[Array, Pool]:
        """Takes `[tokens, hidden]`. Returns the output, in parts, and the pool with this batch's KV in it."""
        spec = self.model_context.spec
        fused = self.model_context.spread(getattr(self, self.kind.projections)(x), "kv_heads")
        if self.model_context.kernels.float32_qkv:
            fused = fused.astype(jnp.float32)
        fused = fused.reshape(len(x), self.kv_heads, -1, self.kind.head_dim)
        group = self.query_heads // self.kv_heads
        with_gates = fused[:, :, :group].reshape(len(x), spec.heads, -1, self.kind.head_dim)
        cos_sin = layer_rotation(self.kind, metadata, self.model_context.kernels)
        queries = _norm_and_rotate(with_gates[:, :, 0], self.query_norm, cos_sin).astype(x.dtype)
        keys = values = None
        if self.kind.keeps_pages:
            keys = _norm_and_rotate(fused[:, :, group], self.key_norm, cos_sin).astype(x.dtype)
            values = fused[:, :, -1]
            if spec.value_norm:
                values = normalize(values, NormWeights(jnp.ones(()), None, spec.norm_epsilon))
            values = values.astype(x.dtype)

        by_head = partition("tokens", "heads")
        by_page = partition(*POOL_AXES)
        sinks = None if self.sinks is None else self.sinks.weight[...]
        output, pool = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_head, by_page, partition(), partition(), partition("heads")),
            out_specs=(partition(self.model_context.token_axis(len(x)), "heads"), by_page),
            check_vma=False,
        )((queries, keys, values), pool, metadata.rows, metadata.section, sinks)
        if spec.output_gate:
            output *= jax.nn.sigmoid(with_gates[:, :, 1].astype(x.dtype))
        return self.out.parts(output.reshape(len(x), -1)), pool

    def _on_one_device(
        self, qkv: tuple[Array | None, ...], pool: Pool, rows: Rows, section: Array | int, sinks: Array | None
    ) -> tuple[Array, Pool]:
        """Attends to this context-parallel rank's keys, in this layer's section of the pool's pages."""
        model_context = self.model_context
        cp_size = model_context.cp_size
        shape = model_context.head_shape(self.kind)
        view = model_context.view(self.kind)
        if sinks is not None and cp_size > 1:  # each rank takes an equal share of a sink
            sinks -= math.log(cp_size)
        whole_heads = shape.kv_heads // shape.parts
        if shape.parts > 1:
            qkv = jax.tree.map(partial(split_heads, kv_heads=whole_heads, parts=shape.parts), qkv)
        # To the op each section is a page. Only leading axes are reshaped, which moves no data on any chip.
        own = jax.tree.map(lambda array: array.reshape(-1, shape.kv_heads, *array.shape[2:]), pool)
        if (sections := kv_vectors(pool).shape[1] // shape.kv_heads) > 1:
            rows = rows._replace(page_table=rows.page_table * sections + section)

        scale = model_context.spec.attention_scale
        output, log_sum_exp, own = model_context.attend(*qkv, own, rows, view, sinks, scale=scale)
        output = model_context.merge_ranks(output, log_sum_exp)
        if shape.parts > 1:
            output = join_heads(output, whole_heads, shape.parts)
        if sections > 1 and model_context.kernels.on_cpu:
            own = lax.optimization_barrier(own)  # or XLA repeats a lone vector's write in the reshape, on a copy
        return output, jax.tree.map(lambda array, like: array.reshape(like.shape), own, pool)


def _norm_and_rotate(x: Array, norm: Norm | None, cos_sin: Rotation | None) -> Array:
    """Takes queries or keys, `[tokens, heads, head_dim]`."""
    x = x if norm is None else norm(x)
    return x if cos_sin is None else rotate(x, cos_sin)
