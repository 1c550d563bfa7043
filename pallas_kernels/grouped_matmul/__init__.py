"""A grouped matmul, as a mixture of experts needs: runs of rows, each multiplied by its own group's matrix."""

from importlib import import_module
from types import ModuleType

from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import four_bit
from pallas_kernels.grouped_matmul import reference
from pallas_kernels.grouped_matmul.layout import GPU_ALIGNMENT, Clamp, Form, GroupedWeights
from pallas_kernels.matmul import Method

__all__ = ["Clamp", "GroupedWeights", "alignment", "grouped_matmul", "unsupported"]

SMALLEST_BLOCK = 64  # of the inputs that share a scale, in a kernel


def grouped_matmul(
    x: Array,
    matrices: GroupedWeights,
    offsets: Array,
    peaks: Array | None = None,
    *,
    method: Method,
    usual: int,
    bias: Array | None = None,
    swiglu: bool = False,
    clamp: Clamp | None = None,
    backend: str,
) -> Array:
    """Multiplies each run of rows by its group's matrix, as `matmul` would. Empty groups cost nothing.

    Args:
        x: `[rows, inputs]`, sorted by group. `routing.sort_choices` gives that order.
        offsets: int32 `[groups + 1]`, from 0. Group `g` has the rows from `offsets[g]` up to `offsets[g + 1]`.
            All are multiples of `alignment(backend)`.
        peaks: float32 `[rows, 1]`, the magnitudes by which rows are rounded, if not their own largest.
        method: the quantization scheme, and whether a row must get the same bits in any batch.
        usual: about how many rows a group has. It sizes the tiles.
        bias: float32 `[groups, outputs]`, which is added to the products.
        swiglu: return `silu(first half of the outputs) * second half`.
        clamp: with `swiglu`, clamp both halves first, and add 1 to the second.
        backend: `xla`, `tpu`, `gpu`, `tpu-interpret` or `gpu-interpret`. None falls back to another.

    Returns:
        `[rows, outputs]`, or half as wide with `swiglu`. The rows after the last group's are undefined.
    """
    _, outputs, inputs = matrices.weights.shape
    block = inputs // matrices.scales.shape[1] if matrices.scales is not None and method.blocks else None
    if isinstance(matrices.weights, four_bit.Packed):
        reason = four_bit.unsupported(backend, matrices.weights.layout, x.dtype)
    else:
        reason = unsupported(backend, inputs, outputs, x.dtype, block)
    if reason:
        raise ValueError(f"{backend} grouped matmul {reason}")
    form = Form(method, usual, swiglu, interpret=backend.endswith("-interpret"), clamp=clamp)
    return _implementation(backend).multiply(x, matrices, offsets, peaks, bias, form)


def alignment(backend: str) -> int:
    """Returns the number of rows at whose multiples the backend needs groups to start and end."""
    return GPU_ALIGNMENT if backend.startswith("gpu") else 1


def unsupported(backend: str, inputs: int, outputs: int, dtype: DTypeLike, block: int | None = None) -> str | None:
    """Returns why the backend cannot take such matrices, such as "needs bfloat16, not float16", or None.

    `block` is how many inputs share a scale, if not all do. For 4-bit weights, ask `four_bit.unsupported`.
    """
    if backend == "xla":
        return None
    if block and block % SMALLEST_BLOCK:
        return f"needs scales for blocks of a multiple of {SMALLEST_BLOCK} inputs, not {block}"
    return _implementation(backend).unsupported(inputs, outputs, dtype, backend.endswith("-interpret"))


def _implementation(backend: str) -> ModuleType:
    """A kernel's module is imported on first use, since Pallas is slow to load."""
    return reference if backend == "xla" else import_module(f"{__name__}.{backend.removesuffix('-interpret')}")
