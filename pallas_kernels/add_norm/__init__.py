"""Adds a sublayer's output to the residual stream, and applies the next sublayer's norm, in one op."""

from importlib import import_module
from types import ModuleType

from jax import Array

from pallas_kernels.add_norm.reference import NormWeights, Update, add, normalize

__all__ = ["NormWeights", "Update", "add", "add_norm", "normalize", "unsupported"]


def add_norm(residual: Array, update: Update, norm: NormWeights, *, backend: str) -> tuple[Array, Array]:
    """Returns `residual` with the update added, and the norm of that. All three are `[tokens, hidden]`.

    `backend` is `xla`, `gpu` or `gpu-interpret`. None falls back to another. A TPU needs no kernel, since it runs a
    whole step as one launch.
    """
    if reason := unsupported(backend, residual.shape[1]):
        raise ValueError(f"{backend} add_norm {reason}")
    if backend == "xla":
        total = add(residual, update)
        return total, normalize(total, norm)
    return _kernel().add_norm(residual, update, norm, interpret=backend == "gpu-interpret")


def unsupported(backend: str, hidden: int) -> str | None:
    """Returns why the backend cannot take this size, such as "needs a hidden size that ...", or None."""
    return None if backend == "xla" else _kernel().unsupported(hidden)


def _kernel() -> ModuleType:
    """The kernel's module is imported on first use, since Pallas is slow to load."""
    return import_module(f"{__name__}.gpu")
