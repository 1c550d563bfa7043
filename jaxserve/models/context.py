"""Says how a model runs here: on which devices, in which types and with which kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.config.cache_layout import Layout, lay_out
from jaxserve.config.matrices import LoraLimits
from jaxserve.config.model import FOUR_BITS, LayerKind, ModelSpec, Scaling, Scheme, rounded_scaling
from jaxserve.models.four_bit import FourBit
from jaxserve.models.quantization import QuantizationMethod, choose_method
from jaxserve.models.sharding import CONTEXT, POOL_AXES, TENSOR, placement, stored_kv_heads
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import Method
from pallas_kernels.paged_attention import Pool, View, paged_attention, pool_shapes


class HeadShape(NamedTuple):
    """Describes heads as a pool has them. A layer's head that is wider than the pool's counts once for each part."""

    heads: int
    kv_heads: int
    head_dim: int
    parts: int
    rank: int = 0  # the size of a latent, in latent attention


@dataclass(frozen=True)
class ModelContext:
    """Holds all that a module needs in order to be built."""

    spec: ModelSpec
    mesh: Mesh
    dtype: DTypeLike
    kernels: Kernels
    invariant: bool = False  # whether a token must get the same bits in any batch
    quantization: Scheme = "none"
    kv_dtype: DTypeLike | None = None  # the pool's, where it is not `dtype`
    drafts: int = 0  # the most draft tokens in a row
    borrowed_table: int | None = None  # in a draft model, the target's page table that it reads through
    target_spec: ModelSpec | None = None  # in a draft head, which uses the target's stem
    taps: tuple[int, ...] = ()  # in a target, after how many layers its draft head reads the residual stream
    expert_parallel: bool = False  # whether a device has some of the experts, and not a slice of each
    max_replicated_tokens: int = 0  # a larger step is divided among the context-parallel ranks
    lora: LoraLimits | None = None  # the room for adapters

    @property
    def of_target(self) -> "ModelContext":
        """The context that a draft head's target builds its stem with."""
        assert self.target_spec
        return replace(self, spec=self.target_spec)

    @property
    def cp_size(self) -> int:
        return int(self.mesh.shape[CONTEXT])

    def token_axis(self, tokens: int) -> str:
        """Returns the name in the sharding table of an axis of so many tokens."""
        return "chunk" if tokens > self.max_replicated_tokens and self.cp_size > 1 else "tokens"

    def spread(self, x: Array, axis: str = "hidden") -> Array:
        """Gives each context-parallel rank a share of `[tokens, axis]`, or XLA may have every rank compute all."""
        if (tokens := self.token_axis(len(x))) == "tokens":
            return x
        pinned: Array = lax.with_sharding_constraint(x, placement(self.mesh, tokens, axis))
        return pinned

    @property
    def layout(self) -> Layout:
        return lay_out(self.spec, self.borrowed_table, self.mesh.shape[TENSOR])

    @property
    def device(self) -> jax.Device:
        """The first device. The others are of its kind."""
        return self.mesh.devices.flat[0]

    def with_kernels(self, **changes: Any) -> "ModelContext":
        return replace(self, kernels=replace(self.kernels, **changes))

    @property
    def attend(self) -> Callable[..., tuple[Array, Array, Any]]:
        """The attention op, with this model's backend and settings."""
        return partial(
            paged_attention,
            backend=self.kernels.attention,
            sizes=self.kernels.attention_tiles,
            invariant=self.invariant,
            drafts=self.drafts,
        )

    def describe_pool(self, pages: int, page_size: int, kv_heads: int, head_dim: int, rank: int = 0) -> Pool:
        """Returns a pool's shapes. `kv_heads` counts those of all the tensor-parallel devices, with their repeats."""
        dtype = self.dtype if self.kv_dtype is None else self.kv_dtype
        shapes = pool_shapes(pages, kv_heads * self.cp_size, page_size // self.cp_size, head_dim, dtype, rank)
        return jax.tree.map(lambda leaf: leaf.update(sharding=placement(self.mesh, *POOL_AXES)), shapes)

    def view(self, kind: LayerKind) -> View:
        """Inside a `shard_map`, says what a layer sees. Of `n` ranks, the i-th has positions i, i + n and so on."""
        offset = lax.axis_index(CONTEXT) if self.cp_size > 1 else 0
        return View(offset, self.cp_size, kind.window, self.head_shape(kind).parts)

    def merge_ranks(self, output: Array, log_sum_exp: Array) -> Array:
        """Inside a `shard_map`, merges the context-parallel ranks' attention by their shares of the softmax."""
        if self.cp_size == 1:
            return output
        shares = jax.nn.softmax(lax.all_gather(log_sum_exp, CONTEXT), axis=0)
        part = output * shares[lax.axis_index(CONTEXT), ..., None]
        divided = self.token_axis(len(part)) == "chunk"
        merged: Array = lax.psum_scatter(part, CONTEXT, tiled=True) if divided else lax.psum(part, CONTEXT)
        return merged.astype(output.dtype)

    def head_shape(self, kind: LayerKind) -> HeadShape:
        """Returns the sizes that the attention op sees on each device, in a layer of this kind."""
        devices = self.mesh.shape[TENSOR]
        if kind.latent:
            return HeadShape(self.spec.heads // devices, 1, self.kernels.rope_key_lanes(kind.head_dim), 1, kind.rank)
        head_dim = self.spec.pool_head_dim
        parts = kind.head_dim // head_dim
        kv_heads = stored_kv_heads(kind.kv_heads, self.mesh)
        return HeadShape(self.spec.heads // devices * parts, kv_heads // devices * parts, head_dim, parts)

    @property
    def head_shapes(self) -> list[HeadShape]:
        """Each shape that the attention op sees, in the order of the layers."""
        return list(dict.fromkeys(map(self.head_shape, dict.fromkeys(self.spec.paged_kinds))))

    @contextmanager
    def numerics(self) -> Iterator[None]:
        """Fixes the precision of what is traced inside it. By default accelerators round float32 in matmuls."""
        with jax.enable_x64(False), jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default"):
            yield

    def weight(self, dtype: DTypeLike | None = None, /, **axes: int) -> nnx.Param:
        """Describes a weight by the names and sizes of its axes."""
        return nnx.Param(self.describe(dtype, **axes))

    def describe(self, dtype: DTypeLike | None = None, /, **axes: int) -> jax.ShapeDtypeStruct:
        sharding = placement(self.mesh, *axes)
        return jax.ShapeDtypeStruct(tuple(axes.values()), self.dtype if dtype is None else dtype, sharding=sharding)

    @property
    def scaling(self) -> Scaling:
        """The checkpoint's scaling, unless `--quantization` asks for another scheme than it has."""
        kept = self.quantization == self.spec.quantization
        return self.spec.scaling if kept else rounded_scaling(self.quantization, self.spec.layers)

    @property
    def unquantized(self) -> QuantizationMethod:
        return QuantizationMethod(Method(self.kernels.on_cpu, self.invariant))

    def method(self, kind: LayerKind, module: str) -> QuantizationMethod:
        """Returns the method of a layer's matrix that may be quantized. `module` is its path in the layer."""
        scaling = self.scaling
        form = self.unquantized.form
        if scaling.unquantized and module in kind.unquantized:
            return self.unquantized
        if self.quantization in FOUR_BITS:
            return FourBit(form, self.quantization, scaling, dict(scaling.input_orders).get(module, 0))
        spared = scaling.int8_layers and kind.int8 and "experts" not in module  # all layers' experts share one kernel
        return choose_method(form._replace(scheme="int8" if spared else self.quantization), scaling)
