"""Published 4-bit checkpoints give the values that their own libraries do, at their stored size, on any mesh."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.families.base import WRAPPING
from jaxserve.models.codes import Codes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.load import check_weights, list_targets, load_weights, open_source
from jaxserve.models.loader.sources import Name
from jaxserve.models.loader.update import accept_update
from jaxserve.models.rounding import round_to_codes
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.processing.served_model import find_update, open_model
from jaxserve.tools.convert import convert
from pallas_kernels.backends import Kernels
from scripts.bench.configs import LLAMA_8B, PUBLISHED
from tests import adapters, four_bit, tiny
from tests.four_bit import FOLDER, FORMATS, QWEN
from tests.marks import in_ci, in_turn

SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "page_size": 8, "num_pages": 8, "dtype": "float32"}
DOWN = "model.layers.0.mlp.down_proj"


def describe(spec, devices=1, quantization="auto", dtype=jnp.float32, **settings):
    spec, scheme = spec.held_as(quantization)
    mesh = make_mesh(jax.devices(), Split(devices))
    model_context = ModelContext(spec, mesh, dtype, Kernels(jax.default_backend()), quantization=scheme, **settings)
    return Decoder(model_context), model_context


def opened(folder, **options):
    start = open_model(Options(model=str(folder), **options)).start
    return open_source(start.weights, start.spec, 0, jnp.float32)


def load(folder, devices=1, load_format="auto", **settings):
    source, spec = opened(folder, load_format=load_format)
    model, model_context = describe(spec, devices, **settings)
    check_weights(targets := list_targets(model, model_context), source)
    load_weights(targets, source)
    return model, model_context


def contents(model):
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in jax.tree.leaves(model)]


def mlp_outputs(model):
    """Returns what each layer's MLP or experts make of the same tokens."""
    tokens = np.random.default_rng(0).normal(size=(8, model.stem.model_context.spec.hidden_size)).astype("f")

    def run(mlps, x):
        return jnp.stack([mlp(x, np.ones(8, bool)) if hasattr(mlp, "router") else mlp(x) for mlp in mlps])

    return np.asarray(jax.jit(run)([layer.mlp for layer in model.layers], tokens))


def changed(name, folder, tensors=None, **settings):
    """Returns a copy of a checkpoint with other tensors, of which None removes one, or another quantization_config."""
    shutil.copytree(FOLDER / name, folder)
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({key: value for key, value in stored.items() if value is not None}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_every_matrix_has_the_values_that_its_library_unpacks(name):
    source, _ = opened(FOLDER / name)
    expected = four_bit.expected(name)["probes"]
    found = {key: four_bit.probe(source.read_widened(WRAPPING.sub("", key))) for key in expected}
    assert len(found) >= 4 and found == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(FORMATS, 1, rotating=(0, 3, 8, 9)))
def test_the_logprobs_are_those_of_transformers(name):
    with LLM(FOLDER / name, **SIZES, tensor_parallel_size=1 + FORMATS.index(name) % 2) as llm:
        (output,) = llm.generate([four_bit.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, four_bit.expected(name)["logprobs"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    in_turn(
        [("gptq_v2", False), ("gpt_oss", False), ("w4a16_ordered", True), ("nvfp4", False), ("gptq_by_row", False)], 0
    ),
)
def test_four_devices_may_cut_through_groups(name, expert_parallel):
    split, whole = load(FOLDER / name, 4, expert_parallel=expert_parallel), load(FOLDER / name, quantization="none")
    np.testing.assert_allclose(mlp_outputs(split[0]), mlp_outputs(whole[0]), atol=2e-5)


@pytest.mark.parametrize("name", ["awq", "gptq_by_row", "w4a16", "mxfp4", "nvfp4", "modelopt", "gpt_oss"])
def test_the_config_alone_gives_the_size_that_the_tensors_do(name):
    (_, from_tensors), (_, from_config) = opened(FOLDER / name), opened(FOLDER / name, load_format="dummy")
    real, planned = (jax.tree.leaves(describe(spec)[0]) for spec in (from_tensors, from_config))
    assert [(one.shape, one.dtype.itemsize) for one in real] == [(one.shape, one.dtype.itemsize) for one in planned]


def published(config, **quantization):
    return tiny.spec_of(config | {"num_hidden_layers": 4, "quantization_config": quantization})


def packed(form="pack-quantized", ignore=("lm_head",), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}, 4 + 24 / 128),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True}, 4 + 16 / 128),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, 4),
        (packed(actorder="static"), 4 + 16 / 128),
        (packed("mxfp4-pack-quantized", type="float", group_size=32), 4 + 8 / 32),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}, 4 + 8 / 16),
    ],
)
def test_a_published_size_takes_its_stored_bits_for_each_weight(quantization, bits):
    spec = published(LLAMA_8B, **quantization)
    held, wide = (describe(spec, 4, scheme, jnp.bfloat16)[0].layers for scheme in ("auto", "none"))
    assert 16 * total_bytes(held) / total_bytes(wide) == pytest.approx(bits, abs=0.02)


@pytest.mark.parametrize(
    "quantization",
    [
        # The lists of Qwen3.5's own GPTQ checkpoints, of Kimi K2's, and of ModelOpt's exports.
        {"quant_method": "gptq", "dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
        packed(ignore=["lm_head", "re:.*_attn.*", "re:.*shared_expert.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]),
        {"quant_algo": "NVFP4", "ignore": ["*.mlp.shared_expert.*", *(f"model.layers.{n}.*_attn*" for n in range(4))]},
        {"quant_method": "awq", "modules_to_not_convert": ["mlp.gate", "linear_attn", "self_attn", "shared_expert"]},
    ],
)
def test_a_config_that_leaves_all_but_the_experts_unquantized_is_sized_so(quantization):
    model, model_context = describe(published(PUBLISHED["qwen3_5_moe"], **quantization))
    modules = {target.name.module for target in list_targets(model, model_context) if target.quantized}
    assert modules == {"mlp.experts_up", "mlp.experts_down"}


@pytest.mark.parametrize(
    ("quantization", "reason"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with the version gemv"),
        ({"quant_method": "awq", "format": "marlin"}, "AWQ with the format marlin"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend llm-awq"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ with the bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "pack_dtype int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation hadamard"),
        ({"quant_method": "gptq", "dynamic": {"+:.*lm_head$": {"bits": 8}}}, "dynamic.* bits 8"),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, "malformed"),
        ({"quant_method": "gptq", "group_size": 12}, "groups of 12"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (packed(num_bits=8), "8-bit int weights"),
        (packed(strategy="tensor"), "by tensor"),
        (packed("marlin-24"), "marlin-24"),
        (packed("nvfp4-pack-quantized", type="float", group_size=16, symmetric=False), "asymmetric"),
        (packed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
    ],
)
def test_a_variant_that_cannot_be_served_exactly_is_refused_from_its_config(quantization, reason):
    with pytest.raises(InvalidArgument, match=reason):
        published(QWEN, **quantization)


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "reason"),
    [
        ("awq", {f"{DOWN}.qzeros": None}, {}, "and no layers.0.mlp.down_proj.qzeros"),
        ("awq", {}, {"group_size": 16}, r"scales is F16 \(\d, \d+\), but config.json implies"),
        ("awq", {}, {"quant_method": "gptq"}, "but config.json implies"),
        ("awq", {f"{DOWN}.scales": np.full((3, 64), np.nan, "e")}, {}, "mlp.down.weight of layer 0 holds NaN"),
        ("awq", {f"{DOWN}.pre_quant_scale": np.ones(96, "e")}, {}, "pre_quant_scale, which is not supported"),
        ("gptq_ordered", {f"{DOWN}.g_idx": np.zeros(96, "i")}, {}, "g_idx of layers.0.mlp.down_proj does not put 32"),
        ("w4a16_ordered", {f"{DOWN}.weight_zero_point": None}, {}, "and no layers.0.mlp.down_proj.weight_zero_point"),
        ("mxfp4", {f"{DOWN}.weight_scale": np.full((64, 3), 255, "B")}, {}, "holds NaN"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, name, tensors, settings, reason):
    with pytest.raises(InvalidArgument, match=reason):
        load(changed(name, tmp_path / name, tensors, **settings))


def test_orders_and_zero_points_count_though_the_config_denies_them(tmp_path):
    denied = changed("gptq_ordered", tmp_path / "denied", desc_act=False, sym=True)
    assert contents(load(denied)[0]) == contents(load(FOLDER / "gptq_ordered")[0])


def test_zero_points_that_an_early_saver_left_unpacked_are_signed(tmp_path):
    words = load_file(FOLDER / "w4a16_ordered/model.safetensors")[f"{DOWN}.weight_zero_point"]
    signed = (words[:, None] >> 4 * np.arange(8)[:, None] & 15).reshape(-1, words.shape[1]) - 8
    early = changed("w4a16_ordered", tmp_path / "early", {f"{DOWN}.weight_zero_point": signed.astype(np.int8)})
    assert contents(load(early)[0]) == contents(load(FOLDER / "w4a16_ordered")[0])


def test_only_a_matrix_whose_parts_differ_has_several_orders():
    several = {module for module, count in opened(FOLDER / "gptq_ordered")[1].scaling.input_orders if count > 1}
    assert several == {"attention.qkv", "mlp.experts_up"}


def test_a_packed_head_and_gpt2_s_matrices_have_their_outputs_first(tmp_path):
    stored = tiny.make_weights(tiny.GPT2)
    wide = dict(stored)
    for key in "h.0.mlp.c_fc.weight", "h.1.attn.c_proj.weight", "lm_head.weight":
        turn = np.transpose if key.startswith("h.") else np.asarray
        codes = round_to_codes(turn(stored.pop(key)), 16, np.dtype("f"), zero_points=False)
        stored |= {f"{key}_packed": codes.codes.view("i"), f"{key}_scale": codes.scale}
        wide[key] = turn(codes.widened()).copy()
    config = tiny.GPT2 | {"quantization_config": packed(group_size=16)}
    folder = tiny.write_model(tmp_path / "packed", config, stored)
    expected = load(tiny.write_model(tmp_path / "wide", tiny.GPT2, wide))[0]
    assert contents(load(folder, quantization="none")[0]) == contents(expected)
    assert load(folder)[0].layers[0].mlp.up.method.scheme == "int4"


def test_an_index_may_list_the_tensors_of_the_config_s_own_format(tmp_path):
    folder = changed("w4a16_ordered", tmp_path / "sharded")
    shard = (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert contents(load(folder)[0]) == contents(load(FOLDER / "w4a16_ordered")[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(FORMATS, 3, rotating=(8, 9)))
def test_a_converted_copy_holds_the_same(tmp_path, name):
    convert(Options(model=str(FOLDER / name)), str(tmp_path / "converted"), overwrite=False)
    assert contents(load(tmp_path / "converted", 2)[0]) == contents(load(FOLDER / name, 2)[0])


def update(served, new):
    """Returns the model of the first checkpoint, with the weights of the second."""
    model, model_context = load(served)
    weights = new if isinstance(new, dict) else find_update(str(new), open_model(Options(model=str(served))))
    load_weights(*accept_update(weights, list_targets(model, model_context), model_context))
    return model


def test_an_update_is_read_in_its_own_format(tmp_path):
    tensors = load_file(FOLDER / "gptq_ordered/model.safetensors")
    zeros = {key: value + 0x11111111 for key, value in tensors.items() if key.endswith("qzeros")}
    version_2 = changed("gptq_ordered", tmp_path / "v2", zeros, checkpoint_format="gptq_v2")
    expected = contents(load(FOLDER / "gptq_ordered")[0])
    assert contents(update(FOLDER / "gptq_ordered", version_2)) == expected
    assert contents(update(FOLDER / "gptq_ordered", {k: v for k, v in tensors.items() if DOWN in k})) == expected


@pytest.mark.parametrize(
    ("served", "new"), [("awq", "gptq_ordered"), ("gptq_by_row", "awq"), ("awq", "w4a16"), ("mxfp4", "nvfp4")]
)
def test_an_update_that_would_be_rounded_again_is_refused(served, new):
    with pytest.raises(InvalidArgument, match="would have to be rounded again"):
        update(FOLDER / served, FOLDER / new)


def test_an_update_with_zero_points_is_refused_by_a_model_with_no_room_for_them():
    tensors = {key: one for key, one in load_file(FOLDER / "w4a16/model.safetensors").items() if DOWN in key}
    zeros = np.ones(tensors[f"{DOWN}.weight_scale"].shape, np.int8)
    with pytest.raises(InvalidArgument, match="would have to be rounded again"):
        update(FOLDER / "w4a16", tensors | {f"{DOWN}.weight_zero_point": zeros})


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(["gptq_ordered", "gptq_by_row", "mxfp4", "modelopt"], 0))
def test_unquantized_arrays_are_rounded_to_the_served_format(name):
    weight = np.random.default_rng(0).normal(size=(64, 96)).astype("f")
    down = update(FOLDER / name, {f"{DOWN}.weight": weight}).layers[0].mlp.down
    found = jax.jit(lambda down: down(jnp.eye(96)))(down).T
    assert 0.05 < np.linalg.norm(found - weight) / np.linalg.norm(weight) < 0.13


@pytest.mark.parametrize("name", ["gptq_ordered", "nvfp4", "gpt_oss"])
def test_dummy_weights_have_the_checkpoint_s_format(name):
    model, _ = load(FOLDER / name, load_format="dummy")
    assert model.layers[1].mlp.experts_up.method.scheme == opened(FOLDER / name)[1].quantization


def test_an_adapter_is_merged_into_the_stored_values_and_leaves_the_other_matrices_packed(tmp_path):
    random = np.random.default_rng(0)
    first, second = random.normal(size=(4, 96)).astype("f"), random.normal(size=(64, 4)).astype("f")
    tensors = {f"base_model.model.{DOWN}.lora_A.weight": first, f"base_model.model.{DOWN}.lora_B.weight": second}
    folder = adapters.write_adapter(changed("gptq_ordered", tmp_path / "adapted"), tensors=tensors)
    base = opened(FOLDER / "gptq_ordered")[0].read(Name("mlp.down", 0), (64, 96)).widened()
    np.testing.assert_allclose(load(folder)[0].layers[0].mlp.down.arrays.weight, base + 1.5 * second @ first, atol=1e-5)
    assert isinstance(opened(folder)[0].read(Name("mlp.up", 0), (192, 64)), Codes)
