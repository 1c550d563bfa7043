"""Says when the ops take their CPU forms, and holds the compiler options that those forms are written for."""

import jax

FUSED_SUMS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}
"""Keeps a sum in one vectorized loop with whatever makes its terms, such as a gather, a conversion and a product.

By default XLA's CPU backend gives a long sum to YNNPACK, or cuts it into windows, and stores its terms first.
The options change a result only by rounding.
"""


def is_target() -> bool:
    """Returns whether the program that is being traced is for a CPU."""
    described = jax.sharding.get_abstract_mesh().abstract_device  # which may be a chip that this machine lacks
    return bool((described.platform if described else jax.default_backend()) == "cpu")
