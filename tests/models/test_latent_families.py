"""The families with latent attention: their published files, quantized checkpoints, handoffs and accelerators."""

import json
import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, Client, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.families.latent import NAMES
from jaxserve.hub.tensors import Tensor
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.load import check_weights, list_targets
from jaxserve.models.loader.published import Published
from jaxserve.models.loader.scaling import complete_scaling
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.runtime import kv_codec
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.ops import ATTENTION, TOLERANCE
from jaxserve.runtime.step.caches import one_page
from jaxserve.tools.convert import convert
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_slice
from pallas_kernels.backends import Kernels
from pallas_kernels.paged_attention.pool import Scaled
from tests import families, quantized, tiny
from tests.distributed.groups import split_servers
from tests.marks import in_ci
from tests.runtime.compile import test_gpu_compiles as on_gpus
from tests.server.helpers import metric
from tests.tpu import KINDS


def yarn(factor, mscale, beta_fast=32):
    gains = {"mscale": mscale, "mscale_all_dim": mscale, "beta_fast": beta_fast, "beta_slow": 1}
    return {"rope_scaling": {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096} | gains}


def sizes(layers, hidden, heads, vocab, mlp, experts, active, expert, dense):
    config = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab, "intermediate_size": mlp}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads, "first_k_dense_replace": dense}
    config |= {"n_routed_experts": experts, "num_experts_per_tok": active, "moe_intermediate_size": expert}
    config |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    return config | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "tie_word_embeddings": False}


# What the published config.json files say. DeepSeek R1's agrees with V3's.
OWN_CODE = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}, "moe_layer_freq": 1, "ep_size": 1}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "q_lora_rank": 1536}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = quantized.compressed("int", "group", num_bits=4, group_size=32, symmetric=True) | {"format": "pack-quantized"}
INT4["ignore"] = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
V2_LITE = sizes(27, 2048, 16, 102400, 10944, 64, 6, 1408, 1) | OWN_CODE | yarn(40, 0.707)
V2_LITE |= {"model_type": "deepseek_v2", "max_position_embeddings": 163840, "rope_theta": 10000, "q_lora_rank": None}
V2_LITE |= {"n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
V3 = sizes(61, 7168, 128, 129280, 18432, 256, 8, 2048, 3) | OWN_CODE | SIGMOID | yarn(40, 1.0)
V3 |= {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "rope_theta": 10000, "quantization_config": FP8}
V3 |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1}
K2 = sizes(61, 7168, 64, 163840, 18432, 384, 8, 2048, 1) | OWN_CODE | SIGMOID | yarn(32.0, 1.0, beta_fast=1.0)
K2 |= {"model_type": "kimi_k2", "max_position_embeddings": 131072, "rope_theta": 50000.0, "quantization_config": FP8}
K2 |= {"routed_scaling_factor": 2.827, "num_nextn_predict_layers": 0}
THINKING = K2 | yarn(64.0, 1.0, beta_fast=1.0) | {"max_position_embeddings": 262144, "quantization_config": INT4}
FLASH = sizes(47, 2048, 20, 154880, 10240, 64, 4, 1536, 1) | {"qk_nope_head_dim": 192, "v_head_dim": 256}
FLASH |= {"model_type": "glm4_moe_lite", "max_position_embeddings": 202752, "rope_theta": 1000000, "q_lora_rank": 768}
FLASH |= {"topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5}
FLASH |= {"partial_rotary_factor": 1.0, "rope_scaling": None, "num_nextn_predict_layers": 1}
MODELS = {"v2_lite": V2_LITE, "v3": V3, "k2": K2, "k2_thinking": THINKING, "flash": FLASH}


def published_shapes(config):
    """The unquantized tensors of a published checkpoint. Its last layers predict further tokens."""
    c = SimpleNamespace(**{"num_nextn_predict_layers": 0} | config)
    hidden, heads, table = c.hidden_size, c.num_attention_heads, (c.vocab_size, c.hidden_size)
    queries = heads * (c.qk_nope_head_dim + 64)
    attention = {"q_proj": (queries, hidden)}
    if rank := c.q_lora_rank:
        attention = {"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,), "q_b_proj": (queries, rank)}
    attention |= {"kv_a_proj_with_mqa": (576, hidden), "kv_a_layernorm": (512,)}
    attention |= {"kv_b_proj": (heads * (c.qk_nope_head_dim + c.v_head_dim), 512)}
    attention |= {"o_proj": (hidden, heads * c.v_head_dim)}
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
    for layer in range(c.num_hidden_layers + c.num_nextn_predict_layers):
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        mlps = {"mlp": c.intermediate_size}
        if layer >= c.first_k_dense_replace:
            mlps = {f"mlp.experts.{number}": c.moe_intermediate_size for number in range(c.n_routed_experts)}
            mlps["mlp.shared_experts"] = c.n_shared_experts * c.moe_intermediate_size
            own["mlp.gate"] = c.n_routed_experts, hidden
            if c.topk_method == "noaux_tc":
                shapes[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = (c.n_routed_experts,)
        for name, size in mlps.items():
            own |= {f"{name}.{part}_proj": (size, hidden) for part in ("gate", "up")}
            own[f"{name}.down_proj"] = hidden, size
        if layer >= c.num_hidden_layers:
            own |= {"eh_proj": (hidden, 2 * hidden), "embed_tokens": table, "shared_head.head": table}
            own |= dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes


def published_tensors(config):
    tensors = {}
    scheme = config.get("quantization_config")
    for key, shape in published_shapes(config).items():
        if scheme == FP8 and "_proj" in key and "eh_proj" not in key:
            tensors[key] = Tensor(shape, "F8_E4M3", None)
            tensors[f"{key}_scale_inv"] = Tensor(tuple(-(-size // 128) for size in shape), "F32", None)
        elif scheme == INT4 and ".experts." in key:
            tensors[f"{key}_packed"] = Tensor((shape[0], shape[1] // 8), "I32", None)
            tensors[f"{key}_scale"] = Tensor((shape[0], shape[1] // 32), "BF16", None)
            tensors[f"{key}_shape"] = Tensor((2,), "I32", lambda shape=shape: np.array(shape, np.int32))
        else:
            tensors[key] = Tensor(shape, "F32" if key.endswith("bias") else "BF16", None)
    return tensors


def context_of(spec, platform="cpu", **settings):
    return ModelContext(spec, make_mesh(jax.devices()), jnp.dtype(jnp.bfloat16), Kernels(platform), **settings)


def test_the_list_of_tensors_has_the_published_totals():
    shapes = published_shapes(FLASH)
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (9703, 31_221_488_576)


@pytest.mark.parametrize("model", MODELS)
def test_a_published_config_and_its_tensors_are_accepted_and_only_later_tokens_layers_go_unread(model):
    config = MODELS[model] | {"num_hidden_layers": MODELS[model]["first_k_dense_replace"] + 1}
    spec = tiny.spec_of(config)
    source = Published(published_tensors(config), NAMES, spec.scaling)
    model_context = context_of(spec)
    check_weights(targets := list_targets(Decoder(model_context), model_context), source)

    read = {key for target in targets for key in source.keys(target.name, spec.experts.count)}
    wanted = {key.removeprefix("model.") for key in published_shapes(config | {"num_nextn_predict_layers": 0})}
    assert read == wanted
    assert spec.context == config["max_position_embeddings"]
    assert spec.quantization == {"v3": "fp8", "k2": "fp8", "k2_thinking": "int4"}.get(model, "none")
    if spec.quantization != "none":
        left_out = {module for _, module in complete_scaling(source, spec).unquantized}
        assert ("attention.kv_down" in left_out) == (model == "k2_thinking") and "mlp.experts_up" not in left_out


@pytest.mark.parametrize(("config", "scale"), [(V2_LITE, 0.114721), (V3, 0.135234), (FLASH, 1 / 16)])
def test_yarn_s_gain_goes_to_the_scores_and_not_to_the_rope(config, scale):
    spec = tiny.spec_of(config)
    assert spec.attention_scale == pytest.approx(scale, rel=1e-5)
    assert spec.rope.attention_factor == (1 if spec.rope.kind == "yarn" else None)


def test_mlp_layer_types_say_which_layers_are_dense():
    types = ["sparse", "dense", "sparse", "dense"]
    assert tiny.spec_of(FLASH | {"num_hidden_layers": 4, "mlp_layer_types": types}).experts.dense_layers == (1, 3)


@pytest.mark.parametrize(("platform", "numbers"), [("cpu", 576), ("gpu", 576), ("tpu", 640)])
def test_a_token_caches_its_latent_and_its_rope_key_which_only_a_tpu_pads(platform, numbers):
    assert total_bytes(one_page(context_of(tiny.spec_of(V3), platform), 64)) == 64 * 61 * numbers * 2


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (V2_LITE | {"norm_topk_prob": True}, "norm_topk_prob"),
        (V2_LITE | {"topk_method": "noaux_tc"}, "topk_method"),
        (V2_LITE | {"scoring_func": "sigmoid"}, "scoring_func"),
        (V3 | {"num_key_value_heads": 8}, "num_key_value_heads"),
        (FLASH | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_by_name(config, key):
    with pytest.raises(InvalidArgument, match=key):
        tiny.spec_of(config)


def as_int4(weights):
    """Returns the attention's matrices in groups of 8 in an activation order, and the same multiplied out."""
    random, stored, wide = np.random.default_rng(0), dict(weights), dict(weights)
    for key in filter(re.compile("self_attn.*proj").search, weights):
        outputs, inputs = stored.pop(key).shape
        codes = random.integers(0, 16, (outputs, inputs), np.uint32)
        scale = random.uniform(0.03, 0.08, (outputs, inputs // 8)).astype("f")
        groups = random.permutation(inputs).astype(np.int32) // 8
        words = (codes.reshape(outputs, -1, 8) << np.arange(0, 32, 4, np.uint32)).sum(axis=2, dtype=np.uint32)
        parts = {"packed": words.view(np.int32), "scale": scale, "g_idx": groups, "shape": np.array([outputs, inputs])}
        stored |= {f"{key}_{name}": part for name, part in parts.items()}
        wide[key] = np.ascontiguousarray((codes.astype("f") - 8) * scale[:, groups])
    config = quantized.compressed("int", "group", num_bits=4, group_size=8, actorder="group")
    return stored, wide, quantized.Layout(config | {"format": "pack-quantized"})


def as_fp8_blocks(weights):
    layout = quantized.Layout(FP8 | {"weight_block_size": [16, 8]}, (16, 8), "weight_scale_inv")
    renamed = {key.replace("_with_mqa", ""): weight for key, weight in weights.items()}
    both = quantized.quantize(renamed, layout)
    return *({key.replace("kv_a_proj", "kv_a_proj_with_mqa"): one[key] for key in one} for one in both), layout


@pytest.mark.slow
@pytest.mark.parametrize("quantize", in_ci([as_fp8_blocks, as_int4], rotating=(0, 1)))
def test_a_quantized_checkpoint_once_converted_gives_the_logprobs_of_the_values_that_it_stores(tmp_path, quantize):
    def scores(folder, **options):
        options |= {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 8, "num_pages": 16}
        with LLM(folder, **options) as llm:
            (output,) = llm.generate([tiny.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
        return [entry.logprob for entry in output.prompt_logprobs[1:]]

    original = families.FOLDER / "deepseek_v3"
    config = json.loads((original / "config.json").read_text())
    weights = {key: weight.astype("f") for key, weight in load_file(original / "model.safetensors").items()}
    stored, wide, layout = quantize(weights)
    assert not np.array_equal(*(one["model.layers.0.self_attn.kv_b_proj.weight"] for one in (wide, weights)))
    folder = quantized.write(tmp_path / "quantized", config, stored, layout)
    convert(Options(model=str(folder)), str(tmp_path / "converted"), overwrite=False)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(wide, tmp_path / "model.safetensors")
    np.testing.assert_allclose(scores(tmp_path / "converted", tensor_parallel_size=2), scores(tmp_path), atol=1e-4)


def test_a_handoff_has_one_copy_of_the_latents_with_no_padding():
    """A TPU with 2 devices on each of 2 ranks receives a page, and sends it on."""
    spec = SimpleNamespace(head_dim=2, latent=SimpleNamespace(rank=3))
    tpu = SimpleNamespace(spec=spec, cp_size=2, mesh=SimpleNamespace(shape={"tensor": 2}), kernels=Kernels("tpu"))
    sent = Scaled(np.arange(1, 31, dtype=np.int8).reshape(1, 2, 3, 5), np.arange(6).reshape(1, 2, 1, 3))
    (page,) = kv_codec._for_every_device([sent], tpu)
    assert page.vectors.shape == (1, 4, 3, 131) and not page.vectors[..., 2:128].any()
    assert np.array_equal(page.vectors[:, 2:, :, 128:], sent.vectors[..., 2:])
    assert all(map(np.array_equal, kv_codec._sent([page], tpu)[0], sent))


@pytest.mark.slow
@pytest.mark.rotating
def test_latents_from_a_server_with_another_split_give_transformers_logprobs():
    options = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 7, "page_size": 4, "num_pages": 96}
    common = families.FOLDER / "kimi_k2", *tiny.flags(options), "--swap-space", 0.01
    params = SamplingParams(max_tokens=families.OUTPUT, temperature=0, ignore_eos=True, logprobs=0)
    splits = (
        (*common, "--tensor-parallel-size", 4),
        (*common, "--tensor-parallel-size", 2, "--context-parallel-size", 2),
    )
    with split_servers(*splits) as (decode, _), Client(decode.address) as client:
        outputs = client.generate(families.PROMPTS, params)
        for output, expected in zip(outputs, families.expected("kimi_k2"), strict=True):
            assert output.token_ids == expected["tokens"]
            np.testing.assert_allclose([one.logprob for one in output.logprobs], expected["logprobs"], atol=2e-3)
        assert metric(decode, "jaxserve_handoffs_total", outcome="done") == 3


@pytest.mark.slow
@pytest.mark.thorough
def test_the_check_at_start_runs_a_kernel_at_the_latent_s_shape():
    small = V2_LITE | {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 128}
    model_context = context_of(tiny.spec_of(small)).with_kernels(attention="tpu-interpret")
    (check,) = ATTENTION.checks(model_context, 128)
    assert check.arguments[0].shape[1:] == (2, 192)
    assert 0 < ATTENTION.error(model_context, 128) < TOLERANCE


ON_GPUS = [("v3", 4, 8), ("flash", 1, 512), ("v2_lite", 1, 8), ("k2", 4, 512), ("k2_thinking", 4, 8)]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "gpus", "tokens"), in_ci(ON_GPUS, 0, rotating=(1, 2)))
def test_a_published_size_s_layers_compile_for_gpus_with_no_loop_or_spill(model, gpus, tokens):
    config = MODELS[model] | {"num_hidden_layers": 4, "max_position_embeddings": 32768}
    on_gpus.assert_compiles_with_no_waste(on_gpus.programs_for(config, gpus), tokens)


ON_TPUS = [("v3", "v5p-32"), ("k2", "v5p-32"), ("k2_thinking", "v5p-16"), ("v2_lite", "v6e-4"), ("flash", "v6e-4")]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "name"), in_ci(ON_TPUS, rotating=range(len(ON_TPUS))))
def test_a_published_size_fits_a_tpu_slice_and_its_layers_lower_for_it(model, name, monkeypatch):
    """This needs no TPU compiler, and proves less than one would."""
    fitted = fit([tiny.spec_of(MODELS[model])], Options(), find_slice(name))
    split = fitted.split
    assert fitted.sizes[0].kv_bytes == fitted.specs[0].layers * 640 * 2 * split.tensor
    devices = jax.devices()[2:3] * split.devices  # a mesh that no other test has, since JAX remembers its kind
    spec = fitted.specs[0]
    ops = dict.fromkeys(("attention", "grouped_matmul", "four_bit_matmul"), "tpu")
    settings = {"quantization": spec.quantization, "max_replicated_tokens": 256}
    model_context = ModelContext(
        spec, make_mesh(devices, split), jnp.dtype(jnp.bfloat16), Kernels("tpu", **ops), **settings
    )
    assert ATTENTION.why_unsupported(model_context, "tpu", fitted.shapes.page_size) is None
    programs = Programs(model_context, fitted.shapes, spec.vocab_size, processed_logprobs=False).with_blocks([(0, 3)])
    kind = AbstractDevice(*KINDS["v5p:2x2x1" if "v5p" in name else "v6e:2x2"], "tpu")
    shape = split.context, split.tensor
    described = AbstractMesh(shape, ("context", "tensor"), (AxisType.Auto,) * 2, abstract_device=kind)
    monkeypatch.setattr(Mesh, "abstract_mesh", property(lambda _: described))
    assert 'kernel_name = "paged_attention"' in programs.lower(programs.layers[0], 256, "tpu").as_text()
