"""The gated delta rule of linear-attention layers, over decodes and prompt chunks in one flat batch."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.gated_delta import reference
from pallas_kernels.gated_delta.layout import DeltaInputs, Drafts, Runs, certain_runs, compact
from pallas_kernels.ragged import Rows

__all__ = ["Drafts", "fold_drafts", "gated_delta", "unsupported"]


def gated_delta(
    queries: Array,
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    rows: Rows,
    drafts: Drafts | None = None,
    *,
    backend: str,
    invariant: bool = False,
) -> tuple[Array, Array]:
    """Takes each row's state `S` through its tokens. For each head, a token does

        S = S * exp(log_decay);  S += outer(key, beta * (value - key @ S));  output = query @ S

    Args:
        queries, keys: `[tokens, key_heads, key_dim]`, normalised, and the queries scaled.
        values: `[tokens, heads, value_dim]`. Consecutive heads share a key head.
        log_decay: float32 `[tokens, heads]`, at most 0. As `[tokens, heads, key_dim]`, it gives each of a key's
            channels, which is a row of `S`, a decay of its own.
        beta: float32 `[tokens, heads]`.
        state: float32 `[slots, heads, key_dim, value_dim]`. A row has `rows.slot` to itself, and at position 0
            starts from zeros, whatever that holds. A row with no tokens touches no slot.
        drafts: tokens that get their outputs and leave no mark on the state, since that cannot be wound back.
            `fold_drafts` later takes it through those that are accepted.
        backend: `xla`, `tpu`, `gpu`, `tpu-interpret` or `gpu-interpret`. None falls back to another.
        invariant: take every token alone, so that its bits do not depend on where its row was cut.

    Returns:
        The output `[tokens, heads, value_dim]`, with zeros for padding, and the state.
    """
    batch = DeltaInputs(queries, keys, values, log_decay, beta)
    return _choose("advance", backend, batch, invariant)(batch, state, certain_runs(rows, drafts), drafts, invariant)


def fold_drafts(
    keys: Array,
    values: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    slot: Array,
    accepted: Array,
    *,
    backend: str,
    invariant: bool = False,
) -> Array:
    """Takes the state of each row's `slot` through the first `accepted` of its drafts. A row with none costs nothing.

    The drafts' arrays are those of `gated_delta`, with `[slots, drafts]` in place of `[tokens]`.
    """
    most = beta.shape[1]
    batch = DeltaInputs(*(array.reshape(-1, *array.shape[2:]) for array in (keys, keys, values, log_decay, beta)))
    runs = compact(accepted > 0, Runs(slot, slot * most, accepted, position=jnp.ones_like(slot)))
    return _choose("fold", backend, batch, invariant)(batch, state, runs, most, invariant)


def unsupported(backend: str, key_dim: int, value_dim: int, dtype: DTypeLike, invariant: bool = False) -> str | None:
    """Returns why the backend cannot take this shape, such as "needs heads of 128, not 16", or None."""
    if backend == "xla":
        return None
    kernels, interpret = _kernels(backend)
    if invariant and not kernels.CAN_BE_INVARIANT:
        return "is not batch-invariant"
    for size in key_dim, value_dim:
        if size != kernels.DIM:
            return f"needs heads of {kernels.DIM}, not {size}"
    if (name := jnp.dtype(dtype).name) not in (names := kernels.dtypes(interpret=interpret)):
        return f"needs {' or '.join(names)}, not {name}"
    return None


def _choose(name: str, backend: str, batch: DeltaInputs, invariant: bool) -> Callable[..., Any]:
    """Returns the backend's function of this name, if it can take the batch."""
    if reason := unsupported(backend, batch.keys.shape[2], batch.values.shape[2], batch.values.dtype, invariant):
        raise ValueError(f"{backend} gated delta rule {reason}")
    if backend == "xla":
        return getattr(reference, name)
    kernels, interpret = _kernels(backend)
    return partial(getattr(kernels, name), interpret=interpret)


def _kernels(backend: str) -> tuple[ModuleType, bool]:
    """Returns the kernels' module, imported late since Pallas is slow to load, and whether to interpret them."""
    platform = backend.removesuffix("-interpret")
    return import_module(f"{__name__}.{platform}"), platform != backend
