"""The layout of 4-bit weights, and every backend of their matmul, against the formats' definitions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.four_bit import Packed, four_bit_matmul, pack
from pallas_kernels.four_bit.samples import sample_weights
from pallas_kernels.matmul import Method
from tests.kernels.four_bit import KINDS, layout_of, values_of

ON_CPU = jax.default_backend() == "cpu"


def multiply(x, matrix, backend="xla", invariant=False):
    op = partial(four_bit_matmul, dtype=jnp.float32, method=Method(ON_CPU, invariant), backend=backend)
    return np.asarray(jax.jit(op)(x, matrix)).sum(axis=0)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_devices_share_gives_exactly_the_values_that_are_stored(kind, tiled):
    """A share of 160 inputs cuts groups, and one of 40 outputs is part of a tile."""
    whole = sample_weights(layout_of(kind, 80, 640))
    layout = layout_of(kind, 80, 640, tiled=tiled, output_shards=2, input_shards=4)
    arrays = pack(layout, *whole).arrays
    share = []
    for array, shape in zip(arrays, layout.shapes(), strict=True):
        assert (array is None) == (shape is None)
        if shape:
            assert (array.dtype, array.shape) == (shape.dtype, tuple(shape.axes.values()))
            for axis, name in enumerate(shape.axes):
                array = np.split(array, {"outputs": 2, "inputs": 4, "tile": 1}[name], axis)[name != "tile"]
        share.append(array)
    with jax.default_matmul_precision("highest"):
        found = multiply(np.eye(160, dtype=np.float32), Packed(layout, *share))
    np.testing.assert_array_equal(found.T, values_of(*whole)[40:, 160:320].astype(np.float32))


@pytest.mark.parametrize("tiled", [False, True])
def test_weights_of_usual_sizes_take_their_stored_bytes(tiled):
    layout = layout_of("mxfp4", 128, 2880, tiled=tiled)
    assert sum(array.nbytes for array in jax.tree.leaves(pack(layout, *sample_weights(layout, 3)))) == 3 * 128 * 90 * 17
