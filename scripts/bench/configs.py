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


def _shape(kind: str, layers: int, hidden: int, heads: tuple[int, int, int], vocab: int, **rest: Any) -> dict[str, Any]:
    names = "num_attention_heads", "num_key_value_heads", "head_dim"
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": vocab, "max_position_embeddings": 32768}
    return {"model_type": kind} | sizes | dict(zip(names, heads, strict=True)) | rest


# The shapes of Qwen2.5-7B, Qwen3-8B, Mistral-7B-v0.1, Gemma-3-27B, Mixtral-8x7B, Qwen3-30B-A3B, Qwen3.5-9B and
# Qwen3.5-35B-A3B, with 32,768 positions. transformers' defaults give the rest.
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
TOY_EXPERTS = TOY | {"model_type": "qwen3_moe", "num_hidden_layers": 1, "head_dim": 64, "moe_intermediate_size": 128}
TOY_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2}
TOY_HYBRID = TOY | {"model_type": "qwen3_5_text", "head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
TOY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


def write_config(folder: str | Path, config: dict[str, Any]) -> Path:
    Path(folder, "config.json").write_text(json.dumps(config))
    return Path(folder)
