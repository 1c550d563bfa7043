"""Shapes to run with `--load-format dummy`."""

import json
from pathlib import Path
from typing import Any

LLAMA_8B = {  # the published shape of Llama 3.1 8B
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B["num_attention_heads"] = 64
LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B["tie_word_embeddings"] = True
EAGLE3_8B = LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}  # the shape of SafeAILab's head for it


def _shape(kind: str, layers: int, hidden: int, heads: tuple[int, int, int], vocab: int, **rest: Any) -> dict[str, Any]:
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab, "max_position_embeddings": 32768}
    return {"model_type": kind} | sizes | dict(zip(names, heads, strict=True)) | rest


# The shapes of Qwen2.5-7B, Qwen3-8B, Mistral-7B-v0.1, Gemma-3-27B, Mixtral-8x7B, Qwen3-30B-A3B, Qwen3.5-9B,
# Qwen3.5-35B-A3B, GLM-4.5-Air, gpt-oss-20b, Kimi-Linear-48B-A3B and GLM-4.7-Flash, with 32,768 positions.
# transformers' defaults give the rest.
PUBLISHED = {
    "qwen2": _shape("qwen2", 28, 3584, (28, 4, 128), 152064, intermediate_size=18944),
    "qwen3": _shape("qwen3", 36, 4096, (32, 8, 128), 151936, intermediate_size=12288),
    "mistral": _shape("mistral", 32, 4096, (32, 8, 128), 32000, intermediate_size=14336, sliding_window=4096),
    "gemma3": _shape("gemma3_text", 62, 5376, (32, 16, 128), 262208, intermediate_size=21504, sliding_window=1024),
    "mixtral": _shape("mixtral", 32, 4096, (32, 8, 128), 32000, intermediate_size=14336, num_local_experts=8),
    "qwen3_moe": _shape(
        "qwen3_moe", 48, 2048, (32, 4, 128), 151936, num_experts=128, moe_intermediate_size=768, norm_topk_prob=True
    ),
    "qwen3_5": _shape("qwen3_5_text", 32, 4096, (16, 4, 256), 248320, intermediate_size=12288),
    "qwen3_5_moe": _shape("qwen3_5_moe_text", 40, 2048, (16, 2, 256), 248320, num_experts=256),
    "glm4_moe": _shape("glm4_moe", 46, 4096, (96, 8, 128), 151552, attention_bias=True),
    "gpt_oss": _shape("gpt_oss", 24, 2880, (64, 8, 64), 201088, intermediate_size=2880, num_local_experts=32)
    | {"rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 1024}},
    "kimi_linear": _shape("kimi_linear", 27, 2304, (32, 32, 72), 163840),
    "glm4_moe_lite": _shape("glm4_moe_lite", 47, 2048, (20, 20, 64), 154880),
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}  # as gpt-oss is published


def _gemma4(kind: str, layers: int, hidden: int, heads: tuple[int, int], mlp: int, **rest: Any) -> dict[str, Any]:
    usual = {"sliding_window": 1024, "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 0}
    usual["attention_k_eq_v"] = "num_global_key_value_heads" in rest
    return _shape(kind, layers, hidden, (*heads, 256), 262144, intermediate_size=mlp) | usual | rest


_EDGE = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
GEMMA4 = {  # every published size, with 32,768 positions
    "E2B": _gemma4("gemma4_text", 35, 1536, (8, 1), 6144, num_kv_shared_layers=20, use_double_wide_mlp=True, **_EDGE)
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    "E4B": _gemma4("gemma4_text", 42, 2560, (8, 2), 10240, num_kv_shared_layers=18, **_EDGE),
    "12B": _gemma4("gemma4_unified_text", 48, 3840, (16, 8), 15360, num_global_key_value_heads=1),
    "26B-A4B": _gemma4("gemma4_text", 30, 2816, (16, 8), 2112, num_global_key_value_heads=2)
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "31B": _gemma4("gemma4_text", 60, 5376, (32, 16), 21504, num_global_key_value_heads=4),
}

SMALL = {  # 17 million weights: quick enough on a CPU for runs of hundreds of requests
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
    "max_position_embeddings": 4096,
}

TOY = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}
TOY_EAGLE3 = TOY | {"num_hidden_layers": 1, "draft_vocab_size": 128, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
TOY_EXPERTS = TOY | {"model_type": "qwen3_moe", "num_hidden_layers": 1, "head_dim": 64, "moe_intermediate_size": 128}
TOY_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2}
TOY_HYBRID = TOY | {"model_type": "qwen3_5_text", "head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
TOY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
TOY_GPT_OSS = TOY | {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}


def write_config(folder: str | Path, config: dict[str, Any]) -> Path:
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)
