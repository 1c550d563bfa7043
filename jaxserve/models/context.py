"""How a model runs here: its devices, its numbers and its kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxserve.config.cache_layout import Layout, lay_out
from jaxserve.config.model import LayerKind, ModelSpec, Scaling, Scheme
from jaxserve.models.sharding import CONTEXT, TENSOR, placement, stored_kv_heads
from pallas_kernels.backends import Kernels
from pallas_kernels.matmul import Method
from pallas_kernels.paged_attention import paged_attention


@dataclass(frozen=True)
class ModelContext:
    """All that a module needs in order to be built."""

    spec: ModelSpec
    mesh: Mesh
    dtype: DTypeLike
    kernels: Kernels
    invariant: bool = False  # whether a token must get the same bits in any batch
    quantization: Scheme = "none"
    kv_dtype: DTypeLike | None = None  # where it is not `dtype`
    drafts: int = 0  # the most in a row
    borrowed_table: int | None = None  # of a draft model
    expert_parallel: bool = False  # whether a device has some of the experts, and not a slice of each
    max_replicated_tokens: int = (
        0
    )

    @property
    def cp_size(self) -> int:
        return int(self.mesh.shape[CONTEXT])

    def token_axis(self, tokens: int) -> str:
        return "chunk" if tokens > self.max_replicated_tokens and self.cp_size > 1 else "tokens"

    def spread(self, x: Array, axis: str = "hidden") -> Array:
        """Pin `[tokens, axis]` to each stripe's share of the tokens, or XLA may have every stripe compute them all."""
        if (tokens := self.token_axis(len(x))) == "tokens":
            return x
        pinned: Array = lax.with_sharding_constraint(x, placement(self.mesh, tokens, axis))
        return pinned

    @property
    def layout(self) -> Layout:
        return lay_out(self.spec, self.borrowed_table)

    @property
    def device(self) -> jax.Device:
        """The first; the others are of its kind."""
        return self.mesh.devices.flat[0]

    def with_kernels(self, **changes: Any) -> "ModelContext":
        return replace(self, kernels=replace(self.kernels, **changes))

    @property
    def attend(self) -> Callable[..., tuple[Array, Array, Any]]:
        settings: dict[str, Any] = {"invariant": self.invariant, "drafts": self.drafts}
        return partial(paged_attention, backend=self.kernels.attention, sizes=self.kernels.attention_tiles, **settings)

    @property
    def head_shape(self) -> dict[str, int]:
        """What attention sees on each device."""
        spec, split = self.spec, self.mesh.shape[TENSOR]
        kv_heads = stored_kv_heads(spec, self.mesh)
        return {"heads": spec.heads // split, "kv_heads": kv_heads // split, "head_dim": spec.head_dim}

    @contextmanager
    def numerics(self) -> Iterator[None]:
        """Trace under this, whatever the host program has set. By default accelerators round float32 in matmuls."""
        with jax.enable_x64(False), jax.default_matmul_precision("highest" if self.dtype == jnp.float32 else "default"):
            yield

    def weight(self, dtype: DTypeLike | None = None, /, **axes: int) -> nnx.Param:
        """Describe a weight by the names and sizes of its axes."""
        return nnx.Param(self.describe(dtype, **axes))

    def describe(self, dtype: DTypeLike | None = None, /, **axes: int) -> jax.ShapeDtypeStruct:
        sharding = placement(self.mesh, *axes)
        return jax.ShapeDtypeStruct(tuple(axes.values()), self.dtype if dtype is None else dtype, sharding=sharding)

    @property
    def scaling(self) -> Scaling:
        """The checkpoint's, unless `--quantization` asks for another scheme than it has."""
        return self.spec.scaling if self.quantization == self.spec.quantization else Scaling()

    def quantizes(self, kind: LayerKind, module: str) -> bool:
        """Whether a layer's matrix has 8 bits. `module` is its name in `weight_names.py`."""
        return self.quantization != "none" and not (self.scaling.unquantized and module in kind.unquantized)

    def method(self, quantized: bool) -> Method:
        scheme = self.quantization if quantized else "none"
        return Method(self.kernels.on_cpu, self.invariant, scheme, blocks=quantized and self.scaling.block is not None)
