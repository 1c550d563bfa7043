"""A model that cannot be served is refused with its cause."""

import json
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoConfig

from jaxserve import LLM, InvalidArgument
from jaxserve.config.options import Options
from jaxserve.processing.served_model import open_model
from tests import families, tiny


def family(name, **changes):
    config = families.CONFIGS[name] | {"model_type": name}
    return config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)


def compressed(form="int-quantized", **changes):
    group = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"} | changes}
    scheme = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}
    return tiny.LLAMA | {"quantization_config": scheme}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tiny.LLAMA | {"model_type": "bert"}, "model_type 'bert' is not supported; use one of .*gemma4, .*llama"),
        (tiny.LLAMA | {"rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        (tiny.LLAMA | {"rope_scaling": {"rope_type": "proportional", "factor": 2.0}}, "proportional"),
        (tiny.LLAMA | {"is_causal": False}, "is_causal"),
        (tiny.LLAMA | {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (tiny.LLAMA | {"architectures": ["LlamaForTokenClassification"]}, "writes no text"),
        (tiny.LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "a classifier with 2 labels"),
        (tiny.LLAMA | {"compression_config": compressed(num_bits=4)["quantization_config"]}, "4-bit"),
        (tiny.LLAMA | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        (tiny.LLAMA | {"quantization_config": "fp8"}, "config.json|quantization_config"),
        (tiny.LLAMA | {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        (tiny.LLAMA | {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        (family("gemma3", final_logit_softcapping=30.0), "final_logit_softcapping"),
        (family("gemma3", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (family("mistral3", model_type="ministral3"), "'ministral3' is not supported"),
        (family("mixtral", num_experts_per_tok=5), "num_experts_per_tok"),
        (family("glm4_moe", n_group=5), "12 experts, which an n_group of 5 does not divide"),
        (family("glm4_moe", topk_group=5), "topk_group above n_group"),
        (family("glm4_moe", topk_group=1, num_experts_per_tok=4), "above the experts in topk_group groups"),
        (family("glm4_moe", n_group=12, topk_group=6), "fewer than 2 experts"),
        (family("glm4_moe", scoring_func="softmax"), "scoring_func"),
        (family("kimi_linear", mla_use_output_gate=True), "mla_use_output_gate"),
        (family("kimi_linear", linear_attn_config={"gate_lower_bound": -5.0}), "gate_lower_bound"),
        (family("qwen2", layer_types=["full_attention", "chunked_attention"]), "chunked_attention"),
        (family("qwen2", layer_types=["full_attention", "linear_attention"]), "linear_attention layers"),
        (family("qwen3_5", layer_types=["linear_attention"] * 3), "no attention layer"),
        (family("qwen3_5", linear_num_value_heads=3), "linear_num_value_heads"),
        (compressed("pack-quantized"), "pack-quantized"),
        (compressed(num_bits=4), "4-bit int weights"),
        (compressed(strategy="group"), "scaled by group"),
        (compressed(symmetric=False), "asymmetric"),
        (tiny.LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [96, 96]}}, "blocks of"),
        (tiny.LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "factor"),
        (tiny.LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (tiny.LLAMA | {"hidden_act": "mish"}, "mish"),
        (tiny.LLAMA | {"num_key_value_heads": 3}, "3 KV heads"),
        (tiny.LLAMA | {"num_hidden_layers": 0}, "layers"),
        (tiny.LLAMA | {"quantization_config": {"quant_method": "hqq"}}, "quantization_config is quant_method hqq"),
        (tiny.GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ([], "JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_config_is_refused_before_weights_are_looked_for(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InvalidArgument, match=reason):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lm_head.weight": None}, "no tensor lm_head.weight"),
        ({"model.layers.1.self_attn.v_proj.weight": None}, "no tensor layers.1.self_attn.v_proj.weight"),
        ({"model.norm.weight": np.ones(5, "f")}, r"norm.weight: the weights have \(5,\), but .* \(32,\)"),
        ({"model.norm.weight": np.ones(32, "b")}, "norm.weight is I8"),
        ({"model.layers.0.mlp.up_proj.pre_quant_scale": np.ones(32, "f")}, "up_proj.pre_quant_scale"),
    ],
)
def test_wrong_tensor_is_named(tmp_path, change, reason):
    weights = {name: values for name, values in (tiny.make_weights() | change).items() if values is not None}
    with pytest.raises(InvalidArgument, match=reason):
        LLM(tiny.write_model(tmp_path, weights=weights))


def test_a_tensor_that_the_index_lists_is_refused_before_its_shard_is_looked_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA))
    index = {"weight_map": {"model.layers.0.mlp.up_proj.qweight": "absent.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InvalidArgument, match=r"up_proj\.qweight, which is not supported"):
        LLM(tmp_path)


def test_shards_on_the_hub_are_fetched_as_the_index_lists_them(tmp_path, publish):
    folder = tiny.write_model(tmp_path / "published")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "consolidated.safetensors").write_bytes(b"another copy")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"model.norm.weight": "part.safetensors"}}')
    downloads = publish(folder)
    (shard,) = open_model(Options(model="acme/open")).start.weights.shards
    assert [name for name in downloads if name.endswith("safetensors")] == [Path(shard).name] == ["part.safetensors"]


def test_the_generation_config_is_followed_or_refused(tmp_path):
    def defaults(generation, **options):
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return open_model(Options(model=str(tmp_path), load_format="dummy", **options)).defaults

    (tmp_path / "config.json").write_text(json.dumps(tiny.LLAMA))
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "min_length": 0, "temperature": 0.5}
    assert (defaults(neutral).temperature, defaults(neutral | {"do_sample": False}).temperature) == (0.5, 0)
    for name, value in ("num_beams", 4), ("begin_suppress_tokens", [5]), ("typical_p", 0.9):
        with pytest.raises(InvalidArgument, match=f"{name} is not supported; .* --generation-config vllm"):
            defaults({name: value})
        assert defaults({name: value}, generation_config="vllm").temperature is None


def test_missing_or_cut_files_are_named(tmp_path):
    folder = tiny.write_model(tmp_path)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InvalidArgument, match=r"model\.safetensors is damaged"):
        LLM(folder)
    for name, reason in ("model.safetensors", "--load-format dummy"), ("config.json", "no config.json"):
        (folder / name).unlink()
        with pytest.raises(InvalidArgument, match=reason):
            LLM(folder)
    with pytest.raises(InvalidArgument, match="no folder"):
        LLM(folder / "absent")


def test_rope_theta_is_read_as_published_and_as_saved_again(tiny_llama, tmp_path):
    assert "rope_theta" in json.loads((tiny_llama / "config.json").read_text())
    AutoConfig.from_pretrained(tiny_llama).save_pretrained(tmp_path)
    assert "rope_theta" not in json.loads((tmp_path / "config.json").read_text())
    published, saved = (open_model(Options(model=str(name), load_format="dummy")) for name in (tiny_llama, tmp_path))
    assert published.start.spec == saved.start.spec
    assert published.start.spec.rope.theta == tiny.LLAMA["rope_theta"]
