"""GLM-4.5-Air, gpt-oss-20b and Kimi Linear as they are published: the keys of their configs and their tensor lists.

The lists add up to the models' published numbers of parameters. Tiny ones of the three also go through `convert`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.messages import Weights
from jaxserve.hub.tensors import Tensor
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader import load
from jaxserve.models.sharding import make_mesh, total_bytes
from jaxserve.processing.model_config import read_spec
from jaxserve.tools.convert import convert
from pallas_kernels.backends import Kernels
from scripts.bench.configs import write_config
from scripts.bench.gpt_oss_checkpoint import list_shards
from tests import families
from tests.marks import in_ci, in_turn
from tests.tools.sim.helpers import command

GLM = {"model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "vocab_size": 151552}
GLM |= {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128, "attention_bias": True}
GLM |= {"partial_rotary_factor": 0.5, "rope_theta": 1000000, "rope_scaling": None, "use_qk_norm": False}
GLM |= {"intermediate_size": 10944, "moe_intermediate_size": 1408, "first_k_dense_replace": 1, "n_shared_experts": 1}
GLM |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
GLM |= {"routed_scaling_factor": 1.0, "num_nextn_predict_layers": 1, "max_position_embeddings": 131072}

GPT_OSS = {"model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "vocab_size": 201088}
GPT_OSS |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True}
GPT_OSS |= {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 12, "rope_theta": 150000}
GPT_OSS |= {"initial_context_length": 4096, "max_position_embeddings": 131072, "swiglu_limit": 7.0}
GPT_OSS |= {"intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4}
GPT_OSS["rope_scaling"] = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
GPT_OSS["rope_scaling"] |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
UNQUANTIZED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
GPT_OSS["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": UNQUANTIZED}

LATENT_LAYERS = [4, 8, 12, 16, 20, 24, 27]  # counted from 1
KIMI = {"model_type": "kimi_linear", "num_hidden_layers": 27, "hidden_size": 2304, "vocab_size": 163840}
KIMI |= {"auto_map": {"AutoConfig": "configuration_kimi.KimiLinearConfig"}, "model_max_length": 1048576}
KIMI |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 72, "mla_use_nope": True}
KIMI |= {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
KIMI |= {"rope_theta": 10000.0, "rope_scaling": None, "intermediate_size": 9216, "moe_intermediate_size": 1024}
KIMI |= {"num_experts": 256, "num_experts_per_token": 8, "num_shared_experts": 1, "num_expert_group": 1}
KIMI |= {"topk_group": 1, "use_grouped_topk": True, "moe_renormalize": True, "moe_router_activation_func": "sigmoid"}
KIMI |= {"routed_scaling_factor": 2.446, "first_k_dense_replace": 1, "moe_layer_freq": 1, "num_nextn_predict_layers": 0}
KIMI["linear_attn_config"] = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
KIMI["linear_attn_config"]["full_attn_layers"] = LATENT_LAYERS
KIMI["linear_attn_config"]["kda_layers"] = [layer for layer in range(1, 28) if layer not in LATENT_LAYERS]


def mlp(module, size, hidden, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (size, hidden), (size, hidden), (hidden, size)
    return {f"{module}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def mixture(module, experts, size, hidden, **names):
    shapes = {f"{module}.gate.weight": (experts, hidden), f"{module}.gate.e_score_correction_bias": (experts,)}
    for expert in range(experts):
        shapes |= mlp(f"{module}.experts.{expert}", size, hidden, **names)
    return shapes | mlp(f"{module}.shared_experts", size, hidden)


def whole_model(config, layers):
    hidden, table = (config["hidden_size"],), (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": hidden}
    for number, layer in enumerate(layers):
        layer = layer | {"input_layernorm.weight": hidden, "post_attention_layernorm.weight": hidden}
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def glm_tensors():
    """The last layer is for multi-token prediction."""
    attention = {"self_attn.o_proj.weight": (4096, 12288)}
    for name, outputs in ("q", 12288), ("k", 1024), ("v", 1024):
        attention |= {f"self_attn.{name}_proj.weight": (outputs, 4096), f"self_attn.{name}_proj.bias": (outputs,)}
    sparse = attention | mixture("mlp", 128, 1408, 4096)
    predictor = {f"{name}.weight": (4096,) for name in ("enorm", "hnorm", "shared_head.norm")}
    predictor |= {f"{name}.weight": (151552, 4096) for name in ("embed_tokens", "shared_head.head")}
    predictor["eh_proj.weight"] = 4096, 8192
    return whole_model(GLM, [attention | mlp("mlp", 10944, 4096), *[sparse] * 45, sparse | predictor])


def gpt_oss_tensors():
    return {name: shape for shard in list_shards(GPT_OSS) for name, shape in shard.items()}


def kimi_tensors():
    delta = {"A_log": (1, 1, 32, 1), "dt_bias": (4096,), "b_proj.weight": (32, 2304), "o_norm.weight": (128,)}
    for name in "qkv":
        delta |= {f"{name}_proj.weight": (4096, 2304), f"{name}_conv1d.weight": (4096, 1, 4)}
    for name in "fg":
        delta |= {f"{name}_a_proj.weight": (128, 2304), f"{name}_b_proj.weight": (4096, 128)}
    latent = {"q_proj.weight": (6144, 2304), "kv_a_proj_with_mqa.weight": (576, 2304)}
    latent |= {"kv_a_layernorm.weight": (512,), "kv_b_proj.weight": (8192, 512)}
    sparse = mixture("block_sparse_moe", 256, 1024, 2304, names=("w1", "w3", "w2"))
    layers = []
    for layer in range(1, 28):
        attention = (latent if layer in LATENT_LAYERS else delta) | {"o_proj.weight": (2304, 4096)}
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        layers.append(own | (sparse if layer > 1 else mlp("mlp", 9216, 2304)))
    return whole_model(KIMI, layers)


MODELS = {  # the config, the tensors, the published number of parameters, the context and the gigabytes that are served
    "glm4_moe": (GLM, glm_tensors, 110_468_824_832, 131072, 213.7),
    "gpt_oss": (GPT_OSS, gpt_oss_tensors, 20_914_757_184, 131072, 13.8),
    "kimi_linear": (KIMI, kimi_tensors, 49_122_681_728, 1048576, 98.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_the_published_config_and_tensor_list_are_accepted(family, tmp_path, monkeypatch):
    config, list_tensors, parameters, context, gigabytes = MODELS[family]
    shapes = list_tensors()
    values = {name: 2 if name.endswith("_blocks") else not name.endswith("_scales") for name in shapes}
    assert sum(values[name] * math.prod(shape) for name, shape in shapes.items()) == parameters
    tensors = {name: Tensor(shape, "U8" if values[name] != 1 else "BF16", None) for name, shape in shapes.items()}
    monkeypatch.setattr(load, "from_safetensors", lambda _: tensors)

    spec = read_spec(str(write_config(tmp_path, config)), Options())
    source, spec = load.open_source(Weights(shards=("unread",), scaling=spec.scaling), spec, 0, jnp.bfloat16)
    mesh = make_mesh(jax.devices("cpu")[:1])
    model_context = ModelContext(spec, mesh, jnp.dtype(jnp.bfloat16), Kernels("cpu"), quantization=spec.quantization)
    model = Decoder(model_context)
    load.check_weights(load.list_targets(model, model_context), source)
    assert (spec.context, total_bytes(model) / 1e9) == (context, pytest.approx(gigabytes, rel=0.01))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "chips"), in_turn([("glm4_moe", 4), ("gpt_oss", 1), ("kimi_linear", 2)]))
def test_simulate_sizes_and_runs_the_published_config(family, chips, tmp_path):
    model = write_config(tmp_path, MODELS[family][0])
    assert command(tmp_path, f"simulate {model} --chip h100 --tensor-parallel-size {chips} --num-prompts 4")["runs"]


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci(MODELS, rotating=(1, 2)))
def test_a_converted_checkpoint_gives_transformers_logprobs_on_two_devices(family, tmp_path):
    convert(Options(model=str(families.FOLDER / family)), str(tmp_path / "out"), overwrite=False)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 40, "dtype": "float32"}
    with LLM(tmp_path / "out", **sizes, tensor_parallel_size=2) as llm:
        (output,) = llm.generate([families.PROMPTS[0]], SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, families.expected(family)[0]["prompt_logprobs"], atol=2e-3, rtol=0)
