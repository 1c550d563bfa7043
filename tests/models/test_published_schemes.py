"""A quantized checkpoint's values and scales reach the devices, and a converted copy, exactly as they are stored."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, Client, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.load import list_targets, load_weights, open_source
from jaxserve.models.loader.update import accept_update
from jaxserve.models.sharding import make_mesh
from jaxserve.processing.served_model import find_update, open_model
from jaxserve.tools.convert import convert
from pallas_kernels.backends import Kernels
from scripts.bench.server import Server
from tests import adapters, families, quantized, tiny
from tests.marks import in_ci
from tests.quantized import LAYOUTS, modelopt

pytestmark = pytest.mark.slow

SKIPPED = r"layers\.0\.mlp\.down|layers\.1\.self_attn\.k"  # a whole matrix, and one part of a fused one
MOE = json.loads((families.FOLDER / "qwen3_moe/config.json").read_text())


def write(folder, layout, skipped=SKIPPED, config=tiny.LLAMA, weights=None):
    """Returns the folder, and the weights multiplied out."""
    stored, wide = quantized.quantize(weights or tiny.make_weights(), LAYOUTS[layout], skipped)
    return quantized.write(folder, config, stored, LAYOUTS[layout]), wide


def load(folder, devices=1, **settings):
    start = open_model(Options(model=str(folder))).start
    source, spec = open_source(start.weights, start.spec, 0, jnp.float32)
    settings = {"quantization": spec.quantization} | settings
    model_context = ModelContext(
        spec, make_mesh(jax.devices(), Split(devices)), jnp.float32, Kernels(jax.default_backend()), **settings
    )
    load_weights(list_targets(model := Decoder(model_context), model_context), source)
    return model, model_context


def multiplied_out(matrix):
    weight, scale, *_ = jax.tree.map(lambda array: np.asarray(array).astype("f"), matrix.arrays)
    scale = np.ones((1, 1), "f") if scale is None else scale.reshape(-1, len(weight)).T
    return weight * scale.repeat(weight.shape[1] // scale.shape[1], axis=1)


def scores(generator):
    (output,) = generator.generate([tiny.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [entry.logprob for entry in output.prompt_logprobs[1:]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_devices_hold_the_stored_values_and_what_was_not_quantized_stays_so(tmp_path, layout):
    folder, wide = write(tmp_path / "quantized", layout)
    ours, exact = (load(one, devices=2)[0] for one in (folder, tiny.write_model(tmp_path / "wide", weights=wide)))
    found, expected = (
        [
            one
            for layer in model.layers
            for one in (layer.attention.qkv, layer.attention.out, layer.mlp.up, layer.mlp.down)
        ]
        for model in (ours, exact)
    )
    np.testing.assert_equal(list(map(multiplied_out, found)), list(map(multiplied_out, expected)))
    assert [matrix.arrays.weight.itemsize for matrix in found] == [1, 1, 1, 4, 4, 1, 1, 1]


@pytest.mark.parametrize("layout", in_ci(LAYOUTS, 2, 6))
def test_a_converted_copy_holds_the_same(tmp_path, layout):
    folder, _ = write(tmp_path / "quantized", layout)
    convert(Options(model=str(folder)), str(tmp_path / "converted"), overwrite=False)
    ours, copy = (jax.tree.leaves(load(one, devices=2)[0]) for one in (folder, tmp_path / "converted"))
    assert [(one.dtype, one.shape, one.tobytes()) for one in ours] == [
        (one.dtype, one.shape, one.tobytes()) for one in copy
    ]


def test_block_scales_give_the_logprobs_of_the_weights_that_they_stand_for(tmp_path):
    folder, wide = write(tmp_path / "quantized", "fp8_by_block")
    expected = scores(LLM(tiny.write_model(tmp_path / "wide", weights=wide), **tiny.OPTIONS))
    np.testing.assert_allclose(scores(LLM(folder, **tiny.OPTIONS, tensor_parallel_size=2)), expected, atol=1e-4)


def moe_layers(tmp_path, layout, **settings):
    """Returns the outputs of a quantized layer of experts, and of the same multiplied out."""
    weights = {
        key: value.astype("f") for key, value in load_file(families.FOLDER / "qwen3_moe/model.safetensors").items()
    }
    folder, _ = write(tmp_path, layout, "^$", MOE, weights)
    x = np.random.default_rng(0).normal(size=(8, MOE["hidden_size"])).astype("f")
    models = load(folder, 2, **settings)[0], load(folder, quantization="none")[0]
    return [np.asarray(jax.jit(lambda mlp: mlp(x, np.ones(8, bool)))(model.layers[1].mlp)) for model in models]


@pytest.mark.parametrize("expert_parallel", in_ci([False, True], 0))
def test_experts_use_their_block_scales_however_they_are_split(tmp_path, expert_parallel):
    np.testing.assert_allclose(*moe_layers(tmp_path, "fp8_by_block", expert_parallel=expert_parallel), atol=1e-5)


def test_activations_are_rounded_by_the_stored_scale(tmp_path):
    folder, wide = write(tmp_path, "modelopt_fp8")
    x = 10 * np.random.default_rng(0).normal(size=(3, 48)).astype("f")  # some are past 448 times the scale
    rounded = np.clip(x / np.float32(0.05), -448, 448).astype(quantized.FP8).astype("f") * 0.05
    found = jax.jit(lambda down: down(x))(load(folder)[0].layers[1].mlp.down)
    np.testing.assert_allclose(found, rounded @ wide["model.layers.1.mlp.down_proj.weight"].T, atol=1e-4)


def test_experts_round_their_activations_by_the_stored_scale(tmp_path, monkeypatch):
    found, expected = moe_layers(tmp_path, "modelopt_fp8")
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    monkeypatch.setitem(LAYOUTS, "modelopt_fp8", LAYOUTS["modelopt_fp8"]._replace(input_scale=1e-6))
    assert np.abs(moe_layers(tmp_path, "modelopt_fp8")[0]).max() < 1e-3  # since every input is clipped


def test_what_an_adapter_changes_in_a_quantized_base_is_not_rounded(tmp_path):
    folder, wide = write(tmp_path / "quantized", "fp8_by_block", "^$")
    ours, exact = (
        load(
            adapters.write_adapter(one, tensors={k: v for k, v in adapters.make_tensors("lora").items() if "up_" in k})
        )[0]
        for one in (folder, tiny.write_model(tmp_path / "wide", weights=wide))
    )
    np.testing.assert_equal(multiplied_out(ours.layers[0].mlp.up), multiplied_out(exact.layers[0].mlp.up))
    assert ours.layers[0].mlp.down.arrays.weight.dtype == quantized.FP8


def test_an_update_that_would_be_rounded_again_is_refused(tiny_llama, tmp_path):
    served, _ = write(tmp_path / "served", "compressed_fp8")
    (model, model_context), serving = load(served), open_model(Options(model=str(served)))

    def update(folder):
        accept_update(find_update(str(folder), serving), list_targets(model, model_context), model_context)

    update(served)
    update(tiny_llama)
    for other in (
        write(tmp_path / "blocks", "fp8_by_block")[0],
        write(tmp_path / "fewer", "compressed_fp8", "down|k_")[0],
        adapters.write_adapter(tmp_path / "adapter", base=served),
    ):
        with pytest.raises(InvalidArgument, match="would have to be rounded again"):
            update(other)


@pytest.mark.thorough
def test_a_restarted_engine_rounds_an_update_as_the_first_one_did(tmp_path):
    served, _ = write(tmp_path / "served", "fp8_by_block")
    tiny.write_model(tmp_path / "new")
    flags = *tiny.flags(tiny.OPTIONS), "--allow-weight-updates", tmp_path
    with Server(served, *flags) as server, Client(server.address) as client:
        client.update_weights("new")
        before = scores(client)
        server.engine.kill()
        assert scores(client) == before


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A8_AWQ", "INT8_SQ", "MIXED_PRECISION"])
def test_modelopt_s_other_schemes_are_refused_before_the_download(tmp_path, publish, algorithm):
    folder = tiny.write_model(tmp_path / "published")
    (folder / "hf_quant_config.json").write_text(json.dumps(modelopt(algorithm)))
    downloads = publish(folder)
    with pytest.raises(InvalidArgument, match=f"ModelOpt's {algorithm}"):
        LLM("acme/open")
    assert "hf_quant_config.json" in downloads and "model.safetensors" not in downloads
