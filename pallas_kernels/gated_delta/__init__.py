"""The gated delta rule of linear-attention layers, over decodes and prompt chunks in one flat batch."""

from importlib import import_module
from types import ModuleType

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.gated_delta import launches, reference
from pallas_kernels.gated_delta.layout import Tokens
from pallas_kernels.paged_attention import Rows

__all__ = ["gated_delta", "unsupported"]


def gated_delta(
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    rows: Rows,
    *,
    backend: str,
    invariant: bool = False,
) -> tuple[Array, Array]:
    """Take each row's state `S` through its tokens. For each head, a token does

        S = S * exp(log_decay);  S += outer(key, beta * (value - key @ S));  output = query @ S

    Args:
        queries, keys: `[tokens, key_heads, key_dim]`, normalised, and the queries scaled.
        values: `[tokens, heads, value_dim]`. Consecutive heads share a key head.
        log_decay, beta: float32 `[tokens, heads]`. The first is at most 0.
        state: float32 `[places, heads, key_dim, value_dim]`. A row has the place `rows.slot` to itself, and at
            position 0 starts from zeros, whatever that holds. A row with no tokens touches no place.
        backend: `xla`, `tpu`, `gpu`, `tpu-interpret` or `gpu-interpret`. None falls back to another.
        invariant: take every token alone, so that its bits do not depend on where its row was cut.

    Returns:
        The output `[tokens, heads, value_dim]`, with zeros for padding, and the state.
    """
    if reason := unsupported(backend, keys.shape[2], values.shape[2], values.dtype, invariant):
        raise ValueError(f"{backend} gated delta rule {reason}")
    batch = Tokens(queries, keys, values, log_decay, beta)
    if backend == "xla":
        return reference.advance(batch, state, rows, invariant)
    kernels, interpret = _kernels(backend)
    return launches.advance(batch, state, rows, kernels=kernels, interpret=interpret)


def unsupported(backend: str, key_dim: int, value_dim: int, dtype: DTypeLike, invariant: bool = False) -> str | None:
    """Why the backend cannot take this shape, such as "needs heads of 128, not 16", or None."""
    if backend == "xla":
        return None
    if invariant:
        return "is not batch-invariant"
    kernels, interpret = _kernels(backend)
    for size in key_dim, value_dim:
        if size != kernels.DIM:
            return f"needs heads of {kernels.DIM}, not {size}"
    if (name := jnp.dtype(dtype).name) not in (names := kernels.dtypes(interpret=interpret)):
        return f"needs {' or '.join(names)}, not {name}"
    return None


def _kernels(backend: str) -> tuple[ModuleType, bool]:
    """The kernels' module, imported on first use since Pallas is slow to load, and whether to interpret them."""
    platform = backend.removesuffix("-interpret")
    return import_module(f"{__name__}.{platform}"), platform != backend
