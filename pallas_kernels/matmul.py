"""Multiplies `[tokens, inputs]` by a weight `[outputs, inputs]`, in the form that is fast on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.cpu import narrowed, zero_after

FEW_TOKENS = 32
STORED: dict[str, DTypeLike] = {"int8": jnp.int8, "w8a8": jnp.int8, "fp8": jnp.float8_e4m3fn}  # by scheme
LARGEST = {jnp.dtype(jnp.int8): 127.0, jnp.dtype(jnp.float8_e4m3fn): 448.0}

# The sizes of `split_k`.
TILE_TOKENS, TILE_OUTPUTS = 64, 128  # of a usual thread block
STEP_INPUTS = 32  # a part's inputs are a multiple of this, so that its loads are aligned
ENOUGH_TILES = 256  # about two for each of a Hopper's multiprocessors; with fewer, XLA would split again
LEAST_INPUTS = 512  # in a part
PARTS = 1, 2, 4, 8, 16


class Method(NamedTuple):
    """Selects the form of a matmul."""

    on_cpu: bool
    invariant: bool = False  # then a CPU has one form for any number of tokens, since each form sums in its own order
    scheme: str = "none"  # or a key of STORED
    blocks: bool = False  # whether each block of inputs has its own scales; activations are then not rounded


def matmul(
    x: Array, weight: Array, scale: Array | None, dtype: DTypeLike | None, method: Method, peaks: Array | None = None
) -> Array:
    """Returns `[tokens, outputs]`. A float32 `scale` is `[outputs]`, or `[blocks, outputs]` with `method.blocks`.

    A scheme that rounds `x` maps each token's `peaks` to the largest 8-bit value. By default they are measured.
    """
    if scale is None:
        return _product(x, weight, dtype, method)
    if method.blocks:
        if method.on_cpu or method.invariant or 2 * len(x) * len(scale) > x.shape[1]:
            return _product(x, multiplied_out(weight, scale), dtype, method)
        return _block_by_block(x, weight, scale).astype(dtype or x.dtype)
    if method.scheme == "int8":
        y = _product(x, weight, jnp.float32, method)
    else:
        small, steps = quantize_tokens(x, weight.dtype, peaks_of(x) if peaks is None else peaks)
        if weight.dtype == jnp.int8:
            y = jnp.einsum("ti,oi->to", small, weight, preferred_element_type=jnp.int32) * steps
        else:
            y = _product(small.astype(x.dtype) if method.on_cpu else small, weight, jnp.float32, method) * steps
    return (y * scale).astype(dtype or x.dtype)


def batched_matmul(subscripts: str, x: Array, weight: Array, method: Method) -> Array:
    """Returns an `einsum` in the type of `x`. A CPU has no batched matmul from 16 bits to float32."""
    wide = jnp.float32 if method.on_cpu else x.dtype
    return jnp.einsum(subscripts, x.astype(wide), weight.astype(wide)).astype(x.dtype)


def multiplied_out(weight: Array, scale: Array) -> Array:
    """Returns float32 `[outputs, inputs]`, given the scales `[blocks, outputs]`."""
    by_block = weight.reshape(len(weight), len(scale), -1).astype(jnp.float32)
    return (by_block * scale.T[..., None]).reshape(weight.shape)


def _block_by_block(x: Array, weight: Array, scale: Array) -> Array:
    """Scales each block's sums, since XLA would write a multiplied-out weight to memory.

    The sums take less room than that would, for up to half as many tokens as a block has inputs.
    """
    tokens, rows = (array.reshape(len(array), len(scale), -1) for array in (x, weight))
    sums = jnp.einsum("tbi,obi->bto", tokens, rows.astype(x.dtype), preferred_element_type=jnp.float32)
    return (sums * scale[:, None]).sum(axis=0)


def peaks_of(x: Array) -> Array:
    return jnp.abs(x.astype(jnp.float32)).max(axis=-1, keepdims=True)


def quantize_tokens(x: Array, dtype: DTypeLike, peaks: Array) -> tuple[Array, Array]:
    """Returns 8-bit values and a scale for each token, which depends on no neighbour and carries any NaN on."""
    wide = x.astype(jnp.float32)
    largest = LARGEST[jnp.dtype(dtype)]
    steps = jnp.maximum(peaks, 1e-30) / largest
    wide = jnp.clip(wide / steps, -largest, largest)
    return (jnp.round(wide) if dtype == jnp.int8 else wide).astype(dtype), steps


def _product(x: Array, weight: Array, dtype: DTypeLike | None, method: Method) -> Array:
    on_cpu, invariant, *_ = method
    if not on_cpu:
        return jnp.einsum("ti,oi->to", x, weight.astype(x.dtype), preferred_element_type=dtype)
    # For one token, XLA's CPU matmul runs on one core, and first widens a whole weight that is not float32.
    if len(x) == 1 and not invariant:
        y = _as_a_sum(x, weight)
    elif x.dtype == jnp.float32 and 1 < len(x) <= FEW_TOKENS and not invariant:
        y = _weight_on_the_left(x, _widened(weight, x))
    else:
        y = jnp.einsum("ti,oi->to", x, _widened(weight, x), preferred_element_type=jnp.float32)
    return y.astype(dtype or x.dtype)


def _widened(weight: Array, x: Array) -> Array:
    """Returns the weight in the type of `x`, on a CPU."""
    if weight.dtype != jnp.int8:
        return weight.astype(x.dtype)
    zero = lax.optimization_barrier(zero_after(x).astype(jnp.int32))
    return narrowed((weight + zero).astype(jnp.float32), x.dtype, exact=True)


def _weight_on_the_left(x: Array, weight: Array) -> Array:
    """This form is up to twice as fast for few tokens. Without the barriers, XLA would fold it into the usual one."""
    return lax.optimization_barrier(weight @ lax.optimization_barrier(x.T)).T


def _as_a_sum(x: Array, weight: Array) -> Array:
    """Under `cpu.FUSED_SUMS` this is one loop, on every core, that reads the weight once as it is stored.

    Without the barriers, XLA would fuse its neighbours into that loop, and compute them again for each element.
    """
    x = lax.optimization_barrier(x.astype(jnp.float32))
    return lax.optimization_barrier((x[:, None] * weight.astype(jnp.float32)).sum(axis=-1))


def choose_parts(tokens: int, outputs: int, inputs: int, method: Method) -> int:
    """Returns the fewest parts that fill the chip, or else the most that the inputs allow.

    A batch-invariant matmul must sum in one order. One that quantizes its tokens has a launch after it anyway.
    """
    if method.invariant or method.blocks or method.scheme not in ("none", "int8"):
        return 1
    tiles = -(-tokens // TILE_TOKENS) * -(-outputs // TILE_OUTPUTS)
    possible = [parts for parts in PARTS if inputs % (parts * STEP_INPUTS) == 0 and inputs >= parts * LEAST_INPUTS]
    return next((parts for parts in possible if parts * tiles >= ENOUGH_TILES), max(possible, default=1))


def split_k(x: Array, weight: Array, scale: Array | None, method: Method, parts: int) -> Array:
    """Multiplies `[tokens, inputs]` by `[outputs, inputs]`, into float32 `[parts, tokens, outputs]`.

    Each part has a share of the inputs, for a GPU that too few tokens would leave mostly idle. XLA splits such a matmul
    itself, and then spends a launch on summing the parts. These are left to `add_norm` instead.
    """

    def multiply(x: Array, weight: Array) -> Array:
        return matmul(x, weight, scale, jnp.float32, method)

    return jax.vmap(multiply, in_axes=1)(x.reshape(len(x), parts, -1), weight.reshape(len(weight), parts, -1))
