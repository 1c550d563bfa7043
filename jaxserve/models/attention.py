"""Grouped-query attention over the paged pool."""

import jax
from flax import nnx
from jax import Array, lax

from jaxserve.models.layers import Blueprint, Linear
from jaxserve.models.rope import rotate, turns
from jaxserve.models.sharding import POOL_AXES, partition, stored_kv_heads
from pallas_kernels.paged_attention import Rows


class Attention(nnx.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        spec = blueprint.spec
        self.blueprint = blueprint
        self.kv_heads = stored_kv_heads(spec, blueprint.mesh)
        # A KV head's queries, key and value lie together, so that one split of the fused matrix suits all three.
        hidden, fused = {"hidden": spec.hidden_size}, {"kv_heads": (spec.heads + 2 * self.kv_heads) * spec.head_dim}
        self.qkv = Linear(blueprint, hidden, fused, bias=spec.attention_bias)
        self.out = Linear(blueprint, {"heads": spec.heads * spec.head_dim}, hidden, bias=spec.attention_bias)

    def __call__(self, x: Array, pool: Array, positions: Array, rows: Rows) -> tuple[Array, Array]:
        """`x` is `[tokens, hidden]`. Returns the output and the pool, with this batch's KV in it."""
        spec = self.blueprint.spec
        fused = self.qkv(x).reshape(len(x), self.kv_heads, -1, spec.head_dim)
        queries = fused[:, :, :-2].reshape(len(x), spec.heads, spec.head_dim)
        keys, values = fused[:, :, -2], fused[:, :, -1]
        if spec.rope:
            by = turns(positions, spec.rope, spec.head_dim)
            if self.blueprint.on_cpu:  # which would compute them again for each head
                by = lax.optimization_barrier(by)
            queries, keys = rotate(queries, by), rotate(keys, by)

        by_head, by_page = partition("tokens", "heads"), partition(*POOL_AXES)
        output, _, pool = jax.shard_map(
            self.blueprint.attend,
            mesh=self.blueprint.mesh,
            in_specs=(by_head, by_head, by_head, by_page, partition()),
            out_specs=(by_head, by_head, by_page),
            check_vma=False,
        )(queries, keys, values, pool, rows)
        return self.out(output.reshape(len(x), -1)), pool
