"""Says when the ops take their CPU forms, and holds the compiler options and the small steps of those forms."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

FUSED_SUMS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter,small-while-loop-hoisting",
}
"""Keeps a sum in one vectorized loop with whatever makes its terms, such as a gather, a conversion and a product.

By default XLA's CPU backend gives a long sum to YNNPACK, or cuts it into windows, and stores its terms first.
Under JAX 0.12 it also takes attention's loop over such sums for a small one, and runs it on one core.
The options change a result only by rounding.
"""

WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
"""Uses all of AVX-512, where there is one. Widening quantized weights is bound by arithmetic, and not by memory."""


def is_target() -> bool:
    """Returns whether the program that is being traced is for a CPU."""
    described = jax.sharding.get_abstract_mesh().abstract_device  # which may be a chip that this machine lacks
    return bool((described.platform if described else jax.default_backend()) == "cpu")


def zero_after(x: Array) -> Array:
    """Returns a uint32 0, for any `x`, which XLA cannot compute before `x`.

    Adding it holds back the widening of a weight until its matmul is next. XLA would widen all of a program's weights
    first, and they would have left the cache by the time they are used. A barrier does not order a CPU's work.
    """
    return lax.population_count(lax.bitcast_convert_type(x.ravel()[0].astype(jnp.float32), jnp.uint32)) >> 6


def narrowed(values: Array, dtype: DTypeLike, *, exact: bool = False) -> Array:
    """Converts finite float32, which is `exact` if `dtype` holds it. XLA takes twice as long to make a bfloat16."""
    if dtype != jnp.bfloat16:
        return values.astype(dtype)
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    if not exact:
        bits += 0x7FFF + (bits >> 16 & 1)  # to the nearest, and from a tie to the even
    return lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)
