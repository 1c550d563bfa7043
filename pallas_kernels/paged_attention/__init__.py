"""Ragged paged attention: decodes and prompt chunks in one flat batch, read through a page table."""

from importlib import import_module
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.paged_attention import reference
from pallas_kernels.paged_attention.layout import MASKED, View, join_heads, split_heads, write_kv
from pallas_kernels.paged_attention.pool import EIGHT_BITS, Pool, compute_dtype, kv_dtype_of, kv_vectors, pool_shapes
from pallas_kernels.ragged import Rows

__all__ = [
    "MASKED",
    "Pool",
    "Sizes",
    "View",
    "join_heads",
    "paged_attention",
    "pool_shapes",
    "size_choices",
    "split_heads",
    "unsupported",
]

WIDEST_HEAD = 512  # in all its parts

type Sizes = tuple[tuple[str, int], ...]  # changes to a backend's `Tuning`, by name


def paged_attention(
    queries: Array,
    keys: Array | None,
    values: Array | None,
    pool: Pool,
    rows: Rows,
    view: View = View(),  # noqa: B008 - frozen
    sinks: Array | None = None,
    *,
    backend: str,
    scale: float | None = None,
    invariant: bool = False,
    sizes: Sizes = (),
    drafts: int = 0,
    check_bounds: bool = False,
) -> tuple[Array, Array, Pool]:
    """Stores the batch's keys and values in the pool, then attends causally over each row's KV.

    In latent attention there is one KV head, and its value is a part of its key. `values` are then the latents, of
    width `rank`, and `keys` only the rest. A query is `head_dim + rank` wide, and meets a key and a value side by
    side. The output is `rank` wide.

    Args:
        queries: `[tokens, heads, head_dim]`. Consecutive heads share a KV head.
        keys, values: `[tokens, kv_heads, head_dim]`, or None if the pool already has them.
        pool: As `pool_shapes` describes it. With 8 bits, the batch too attends over what was stored.
        sinks: float32 `[heads]`. Each is one more score in its head's softmax, which has no value. Latent attention
            takes none.
        backend: `xla`, `gpu`, `tpu` or `tpu-plain`, or one of the last three with `-interpret` after it. None falls
            back to another.
        invariant: Give a query the same bits wherever it stands, in a decode or a chunk, among any other rows.
        sizes: Tile sizes from `size_choices`, in place of the backend's own.
        drafts: The most drafts in a row, so that a row of up to `1 + drafts` tokens is taken as a decode. It changes
            the speed alone.
        check_bounds: Have the `tpu` kernel check the bounds of its copies, which is slower. `tpu-plain` always does.

    Returns:
        The output `[tokens, heads, head_dim]`, the float32 natural log-sum-exp of the scores `[tokens, heads]`,
        and the pool. Padding, and a query that sees no key, give zeros and `MASKED`, or the sink if there is one.
    """
    _, heads, width = queries.shape
    head_dim = width if keys is None else keys.shape[-1]
    rank = width - head_dim
    _, kv_heads, page_size, _ = kv_vectors(pool).shape
    dtype, kv_dtype = compute_dtype(queries, pool), kv_dtype_of(pool)
    shape = heads // kv_heads, head_dim, page_size, dtype
    if reason := unsupported(backend, *shape, invariant, kv_dtype=kv_dtype, rank=rank, parts=view.parts):
        raise ValueError(f"{backend} attention {reason}")
    scale = (width * view.parts) ** -0.5 if scale is None else scale
    writes_itself = backend.removesuffix("-interpret") == "tpu"
    if keys is not None and values is not None and not writes_itself:
        pool = write_kv(pool, keys, values, rows, view)
    if backend == "xla":
        output, log_sum_exp = reference.attend(queries, pool, rows, view, scale, invariant, rank, **dict(sizes))
        return *_with_sinks(output, log_sum_exp, sinks), pool
    kernel, interpret = _kernel(backend, rank)
    if backend.startswith("tpu-plain"):
        output, log_sum_exp = kernel.attend(queries, pool, rows, view, scale, rank=rank, interpret=interpret)
        return *_with_sinks(output, log_sum_exp, sinks), pool
    settings = {"interpret": interpret, "tuning": kernel.Tuning(**dict(sizes))} | ({"rank": rank} if rank else {})
    if backend.startswith("gpu"):  # whose kernel takes the sinks itself, to spare a launch
        settings |= {} if sinks is None else {"sinks": sinks}
        output, log_sum_exp = kernel.attend(queries, pool, rows, view, scale, invariant=invariant, **settings)
        return output, log_sum_exp, pool
    settings |= {"drafts": drafts, "check_bounds": check_bounds}
    output, log_sum_exp, pool = kernel.write_and_attend(queries, keys, values, pool, rows, view, scale, **settings)
    return *_with_sinks(output, log_sum_exp, sinks), pool


def _with_sinks(output: Array, log_sum_exp: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Takes the sinks' share of the softmax out of results that were computed without them."""
    if sinks is None:
        return output, log_sum_exp
    share_of_keys = jax.nn.sigmoid(log_sum_exp - sinks)
    return (output * share_of_keys[..., None]).astype(output.dtype), jnp.logaddexp(log_sum_exp, sinks)


def size_choices(backend: str, rank: int = 0) -> dict[str, tuple[int, ...]]:
    """Returns the values that are worth timing, for each of a backend's tile sizes."""
    return (reference if backend == "xla" else _kernel(backend, rank)[0]).CHOICES


def unsupported(
    backend: str,
    group: int,
    head_dim: int,
    page_size: int,
    dtype: DTypeLike,
    invariant: bool = False,
    *,
    kv_dtype: DTypeLike | None = None,
    rank: int = 0,
    parts: int = 1,
) -> str | None:
    """Returns why the backend cannot take this shape, such as "needs a head size of 64, 128 or 256, not 80", or None.

    `dtype` is the model's, and the pool's too unless there is a `kv_dtype`. `rank` is the width of a latent, if any.
    `head_dim` is that of each of a head's `parts`.
    """
    kv_dtype = jnp.dtype(dtype if kv_dtype is None else kv_dtype)
    if kv_dtype.itemsize > 1:
        dtype = kv_dtype
    elif kv_dtype.name not in EIGHT_BITS:
        return f"needs an 8-bit pool to be {' or '.join(EIGHT_BITS)}, not {kv_dtype}"
    if backend == "xla":
        return None
    if invariant and backend.startswith("tpu"):
        return "is not batch-invariant"
    if not rank and head_dim not in (64, 128, 256):
        return f"needs a head size of 64, 128 or 256, not {head_dim}"
    if head_dim * parts > WIDEST_HEAD:
        return f"needs a head size of at most {WIDEST_HEAD}, not {head_dim * parts}"
    kernel, interpret = _kernel(backend, rank)
    if rank and (reason := kernel.latent_unsupported(head_dim, rank, interpret=interpret)):
        return str(reason)
    return kernel.unsupported(group, page_size, dtype, interpret=interpret, kv_dtype=kv_dtype)


def _kernel(backend: str, rank: int = 0) -> tuple[ModuleType, bool]:
    """Returns the kernel's module, imported on first use since Pallas is slow to load, and whether to interpret it."""
    form = backend.removesuffix("-interpret")
    module = "gpu_latent" if rank and form == "gpu" else form.replace("-", "_")
    return import_module(f"{__name__}.{module}"), form != backend
