"""What `--quantization` makes of a model: 4-bit weights of any width, and the layers that 8-bit schemes spare."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.config.options import Options
from jaxserve.models.layers.basic import values_of
from jaxserve.models.loader.load import list_targets
from jaxserve.models.rounding import round_to_codes
from jaxserve.models.sharding import total_bytes
from jaxserve.models.stored import Stored
from jaxserve.processing.served_model import open_model
from jaxserve.tools.convert import convert
from jaxserve.tools.sim.model_size import size_from_config
from scripts.bench.configs import LLAMA_8B, PUBLISHED
from tests import families, tiny
from tests.four_bit import FOLDER, QWEN
from tests.marks import in_turn
from tests.models.test_four_bit import contents, describe, load, mlp_outputs

VERSION_3 = tiny.DATA / "format-3"  # never made again; it is `four-bit/gptq_v2`, converted
BFLOAT16 = np.dtype(jnp.bfloat16)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_int4_errs_less_than_a_grid_from_each_group_s_least_to_its_largest():
    weight = np.random.default_rng(0).normal(size=(3000, 64)).astype("f")  # which is rounded in two chunks
    step = np.ptp(weight, axis=1, keepdims=True) / 15
    plain = error(np.rint(weight / step) * step, weight)
    assert error(round_to_codes(weight, 64, BFLOAT16, zero_points=True).widened(), weight) < 0.99 * plain


@pytest.mark.parametrize(
    ("scale_dtype", "group", "zero_points"),
    [(BFLOAT16, 64, True), ("float16", 32, False), ("uint8", 32, False), (jnp.float8_e4m3fn, 16, False)],
)
def test_every_row_keeps_its_own_precision_whatever_its_size_and_sign(scale_dtype, group, zero_points):
    weight = np.random.default_rng(0).normal(size=(2, 6, 301)).astype("f") * np.logspace(-3, 2, 6, dtype="f")[:, None]
    weight[1] = [np.zeros(301), np.ones(301), -np.ones(301), abs(weight[1, 3]), -abs(weight[1, 4]), np.eye(301)[7]]
    found = round_to_codes(weight, group, np.dtype(scale_dtype), zero_points=zero_points).widened()
    assert (np.linalg.norm(found - weight, axis=-1) <= 0.14 * np.linalg.norm(weight, axis=-1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "devices"),
    in_turn(
        [(tiny.LLAMA | {"hidden_size": 72, "intermediate_size": 138}, 2), (tiny.GPT2 | {"n_embd": 75, "n_head": 5}, 1)],
        0,
    ),
)
def test_any_width_is_rounded_alike_as_it_loads_and_by_convert(tmp_path, config, devices):
    source, converted = tiny.write_model(tmp_path / "source", config), tmp_path / "converted"
    convert(Options(model=str(source), quantization="int4"), str(converted), overwrite=False)
    model, _ = load(source, devices, quantization="int4")
    assert contents(load(converted, devices)[0]) == contents(model)
    found = mlp_outputs(model)
    assert error(found, mlp_outputs(load(converted, quantization="none")[0])) < 1e-5
    assert 0.01 < error(found, mlp_outputs(load(source)[0])) < 0.25


@pytest.mark.parametrize("family", families.CONFIGS)
def test_every_family_can_be_rounded_to_4_bits(family):
    model, model_context = load(families.FOLDER / family, quantization="int4")
    assert {target.method.scheme for target in list_targets(model, model_context) if target.quantized} == {"int4"}


@pytest.mark.parametrize(("stored_as", "scheme"), [("int4", "int8"), ("int4", "none"), ("int8", "int4")])
def test_experts_change_their_scheme_without_all_being_widened_at_once(stored_as, scheme):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 64}
    spec = tiny.spec_of(PUBLISHED["qwen3_moe"] | sizes)

    def experts_in(quantization):
        targets = list_targets(*describe(spec, quantization=quantization, dtype=jnp.bfloat16))
        return next(target for target in targets if target.name.module == "mlp.experts_up")

    target = experts_in(scheme)
    wide = np.random.default_rng(0).standard_normal(target.shape, np.float32)
    stored = experts_in(stored_as).convert(Stored(wide))
    expected = target.method.convert(stored, values_of(target.params))
    tracemalloc.start()
    try:
        found = target.convert(stored)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < wide.nbytes
    assert jax.tree.all(jax.tree.map(np.array_equal, found, expected))


def test_int4_layers_take_28_hundredths_of_their_bytes_as_the_simulator_has_it():
    small, whole = (describe(tiny.spec_of(LLAMA_8B), 1, scheme, BFLOAT16)[0] for scheme in ("int4", "none"))
    assert total_bytes(small.layers) < 0.28 * total_bytes(whole.layers)
    modelled = size_from_config(LLAMA_8B, 2).stored_as(Options(quantization="int4"))
    assert modelled.weight_bytes == pytest.approx(total_bytes(small), rel=0.001)


def test_version_3_opens_whole():
    assert contents(load(VERSION_3, 2)[0]) == contents(load(FOLDER / "gptq_v2", 2)[0])


def modules_in_int8(spec, quantization="auto"):
    targets = list_targets(*describe(spec, quantization=quantization))
    return {(one.name.layer, one.name.module) for one in targets if one.method.form.scheme == "int8"}


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_a_deep_model_s_first_and_last_layers_do_not_round_activations_outside_their_experts(scheme):
    attention = {(layer, f"attention.{module}") for layer in (0, 15) for module in ("qkv", "out")}
    deep = QWEN | {"num_hidden_layers": 16}
    assert modules_in_int8(tiny.spec_of(deep), scheme) == attention | {(0, "mlp.up"), (0, "mlp.down")}
    assert not modules_in_int8(tiny.spec_of(QWEN), scheme)
    assert not modules_in_int8(tiny.spec_of(deep | {"quantization_config": {"quant_method": "fp8"}}), "fp8")


@pytest.mark.slow
def test_convert_records_the_spared_layers(tmp_path):
    source = tiny.write_model(tmp_path / "source", tiny.LLAMA | {"num_hidden_layers": 16})
    convert(Options(model=str(source), quantization="fp8"), str(tmp_path / "out"), overwrite=False)
    assert {layer for layer, _ in modules_in_int8(open_model(Options(model=str(tmp_path / "out"))).start.spec)} == {
        0,
        15,
    }
    assert contents(load(tmp_path / "out")[0]) == contents(load(source, quantization="fp8")[0])
