"""Multi-head latent attention (MLA), over a pool that holds each token's latent and rope key.

A head's key is `key_up @ latent` beside the rope key, which all heads share, and its value is `value_up @ latent`.
Neither is ever computed. `key_up` is folded into the query and `value_up` is applied to the result, so that the op
sees one KV head, whose value is the latent.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import AttentionMetadata, Linear, OutputLinear, SomeRows, Weight
from jaxserve.models.layers.rope import layer_rotation, rotate
from jaxserve.models.sharding import POOL_AXES, partition, stored_kv_heads
from pallas_kernels.add_norm import NormWeights, normalize
from pallas_kernels.matmul import batched_matmul
from pallas_kernels.paged_attention import Pool
from pallas_kernels.ragged import Rows

EPSILON = 1e-6  # of both low ranks' norms, in transformers, whatever the config says of the other norms


class LatentAttention(nnx.Module):
    """The heads are split over the devices. Each device computes every latent, and keeps its own copy.

    `key_up` and `value_up` are never quantized, since folding sums over the axis along which scales differ.
    """

    QUANTIZABLE = "attention.query_down", "attention.query_up", "attention.kv_down", "attention.out"

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        spec = model_context.spec
        assert kind.latent
        self.model_context = model_context
        self.kind = kind
        sizes = kind.latent
        self.sizes = sizes
        query_down, query_up, kv_down, out = (model_context.method(kind, path) for path in self.QUANTIZABLE)
        hidden = {"hidden": spec.hidden_size}
        low_rank = {"rank": sizes.query_rank} if sizes.query_rank else None
        queries = {"heads": spec.heads * (sizes.key_dim + kind.head_dim)}
        self.query_down = Linear(model_context, hidden, low_rank, query_down, bias=spec.qkv_bias) if low_rank else None
        self.low_rank_norm = Weight(model_context, **low_rank) if low_rank else None
        self.query_up = Linear(model_context, low_rank or hidden, queries, query_up)
        self.kv_down = Linear(model_context, hidden, {"rank": sizes.rank + kind.head_dim}, kv_down, bias=spec.qkv_bias)
        self.latent_norm = Weight(model_context, rank=sizes.rank)
        latent = {"rank": sizes.rank}
        stored_rows = spec.heads * (sizes.key_dim + sizes.value_dim)
        self.key_up = SomeRows(model_context, latent, {"heads": spec.heads * sizes.key_dim}, stored_rows)
        self.value_up = SomeRows(model_context, latent, {"heads": spec.heads * sizes.value_dim}, stored_rows)
        self.out = OutputLinear(model_context, {"heads": spec.heads * sizes.value_dim}, out, bias=spec.out_bias)

    @staticmethod
    def describe_cache(model_context: ModelContext, kind: LayerKind, pages: int, page_size: int) -> Pool:
        copies = stored_kv_heads(1, model_context.mesh)
        key_dim = model_context.kernels.rope_key_lanes(kind.head_dim)
        return model_context.describe_pool(pages, page_size, copies, key_dim, kind.rank)

    def row_orders(self) -> dict[str, np.ndarray]:
        """Separates each head's key from its value. Where rope pairs neighbours, it moves them to the two halves."""
        sizes = self.sizes
        heads = self.model_context.spec.heads
        rope = np.arange(self.kind.head_dim)
        if sizes.interleaved:
            rope = rope.reshape(-1, 2).T.ravel()
        query = np.append(np.arange(sizes.key_dim), sizes.key_dim + rope)
        kv_up = np.arange(heads * (sizes.key_dim + sizes.value_dim)).reshape(heads, -1)
        return {
            "query_up": (np.arange(heads)[:, None] * len(query) + query).ravel(),
            "kv_down": np.append(np.arange(sizes.rank), sizes.rank + rope),
            "key_up": kv_up[:, : sizes.key_dim].ravel(),
            "value_up": kv_up[:, sizes.key_dim :].ravel(),
        }

    def __call__(self, x: Array, pool: Pool, metadata: AttentionMetadata) -> tuple[Array, Pool]:
        """Takes `[tokens, hidden]`. Returns the output, in parts, and the pool with this batch's latents in it."""
        model_context = self.model_context
        low_rank = x
        if self.query_down is not None and self.low_rank_norm is not None:
            low_rank = _normalize(self.query_down(x), self.low_rank_norm)
        queries = model_context.spread(self.query_up(low_rank), "heads").reshape(len(x), model_context.spec.heads, -1)
        queries, rope_queries = jnp.split(queries, [self.sizes.key_dim], axis=-1)
        latents, rope_keys = jnp.split(model_context.spread(self.kv_down(x))[:, None], [self.sizes.rank], axis=-1)
        rope_queries, rope_keys = self._rotate(rope_queries, rope_keys, metadata)
        queries = jnp.concatenate([rope_queries, self._by_head(queries, self.key_up, transposed=True)], axis=-1)

        by_page = partition(*POOL_AXES)
        output, pool = jax.shard_map(
            self._on_one_device,
            mesh=model_context.mesh,
            in_specs=(partition("tokens", "heads"), partition(), partition(), by_page, partition()),
            out_specs=(partition(model_context.token_axis(len(x)), "heads"), by_page),
            check_vma=False,
        )(queries, rope_keys, _normalize(latents, self.latent_norm), pool, metadata.rows)
        return self.out.parts(self._by_head(output, self.value_up).reshape(len(x), -1)), pool

    def _rotate(self, queries: Array, keys: Array, metadata: AttentionMetadata) -> tuple[Array, Array]:
        """Returns the rope's part of the queries and keys, `[tokens, heads, lanes]`, as wide as the pool has it."""
        kernels = self.model_context.kernels
        head_dim = self.kind.head_dim
        if (cos_sin := layer_rotation(self.kind, metadata, kernels)) is not None:
            queries = rotate(queries, cos_sin)
            keys = rotate(keys, cos_sin)
        padding = (0, 0), (0, 0), (0, kernels.rope_key_lanes(head_dim) - head_dim)
        return jnp.pad(queries, padding), jnp.pad(keys, padding)

    def _by_head(self, x: Array, up: SomeRows, *, transposed: bool = False) -> Array:
        """Multiplies each head of `[tokens, heads, width]` by its own `[head size, rank]` part of a matrix."""
        weight = up.weight[...].reshape(x.shape[1], -1, self.sizes.rank)
        subscripts = "thd,hdr->thr" if transposed else "thr,hdr->thd"
        y = batched_matmul(subscripts, x, weight, self.model_context.unquantized.form)
        return y if up.lora is None else y + up.lora.by_head(x, transposed=transposed)

    def _on_one_device(self, queries: Array, keys: Array, latents: Array, pool: Pool, rows: Rows) -> tuple[Array, Pool]:
        model_context = self.model_context
        view = model_context.view(self.kind)
        scale = model_context.spec.attention_scale or (self.sizes.key_dim + self.kind.head_dim) ** -0.5
        output, log_sum_exp, pool = model_context.attend(queries, keys, latents, pool, rows, view, scale=scale)
        return model_context.merge_ranks(output, log_sum_exp), pool


def _normalize(x: Array, norm: Weight) -> Array:
    return normalize(x, NormWeights(norm.weight[...], None, EPSILON))
