"""The triangular inverse of the chunked form, in operations that XLA and both kernel compilers take."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array


def invert(overlap: Array, matrix_row: Array, column: Array, matmul: Callable[[Array, Array], Array]) -> Array:
    """Returns the inverse of `I + tril(overlap, -1)`, given each entry's `matrix_row` and `column`.

    It grows from the inverses of diagonal blocks, which double in size at each level. A series in powers of `overlap`
    takes as many products, but where keys repeat its terms grow huge and cancel. Here none is much above 1.
    """
    below, apart = jnp.where(matrix_row > column, overlap, 0.0), matrix_row ^ column

    def corners(size: int) -> Array:
        """Returns the entries that join pairs of blocks of this size."""
        return jnp.where((apart >= size) & (apart < 2 * size), below, 0.0)

    inverse = jnp.where(matrix_row == column, 1.0, -corners(1))
    for level in range(1, (overlap.shape[-1] - 1).bit_length()):
        inverse -= matmul(matmul(inverse, corners(1 << level)), inverse)
    return inverse
