"""Weights that are not finite are never loaded or converted. `tests/runtime/test_updates.py` has the updates."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument
from jaxserve.config.options import Options
from jaxserve.models.loader.finite import check_finite
from jaxserve.models.loader.sources import Name
from jaxserve.models.stored import Stored
from jaxserve.tools.convert import convert
from tests import tiny

NAME = Name("mlp.up", 1)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("others", [(1, 2), (-1, -2), (-3, 0, 3)])
def test_exactly_the_bit_patterns_that_are_not_finite_are_refused(dtype, others):
    size = np.dtype(dtype).itemsize
    patterns = np.arange(256**size).astype(f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(patterns.astype(np.float32))
    check_finite(NAME, Stored(patterns[finite]), np.float32)
    for value in patterns[~finite][:: 1 if size == 1 else 31]:
        with pytest.raises(InvalidArgument, match=r"mlp\.up\.weight of layer 1 holds (NaN|an infinity)"):
            check_finite(NAME, Stored(np.append(np.array(others, dtype), value)), np.float32)


@pytest.mark.parametrize(
    ("stored", "dtype", "fault"),
    [
        (Stored(np.array([[1, -np.inf]], np.float32).T), np.int8, "an infinity"),
        (Stored(np.ones((2, 2), np.int8), np.array([1, np.nan], np.float32)), np.int8, "NaN"),
        (Stored(np.array([-1e39])), np.float32, "too large for float32"),
        (Stored(np.array([3.4e38], np.float32)), jnp.bfloat16, "too large for bfloat16"),
    ],
)
def test_scales_and_values_that_would_overflow_count_too(stored, dtype, fault):
    with pytest.raises(InvalidArgument, match=fault):
        check_finite(NAME, stored, dtype)


def test_one_nan_stops_the_first_load_and_a_conversion(tmp_path):
    weights = tiny.make_weights()
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    folder, reason = tiny.write_model(tmp_path / "model", weights=weights), "mlp.up.weight of layer 1 holds NaN"
    with pytest.raises(InvalidArgument, match=reason):
        LLM(folder, **tiny.OPTIONS)
    with pytest.raises(InvalidArgument, match=reason):
        convert(Options(model=str(folder), quantization="int8"), str(tmp_path / "out"), overwrite=False)
    assert list(tmp_path.iterdir()) == [folder]
