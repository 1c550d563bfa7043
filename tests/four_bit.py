"""Tiny 4-bit checkpoints in the published formats, which `make_four_bit.py` wrote with those formats' own libraries."""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "data/four-bit"
FORMATS = [
    *("awq", "gptq_ordered", "gptq_by_row", "gptq_v2", "w4a16", "w4a16_ordered"),
    *("mxfp4", "nvfp4", "modelopt", "gpt_oss"),
]
PROMPT = [(37 * index + 11) % 47 for index in range(24)]
SKIPPED = "model.layers.0.self_attn.o_proj"  # which stays unquantized

_SIZES = {
    "vocab_size": 48,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": True,
}
QWEN = _SIZES | {
    "model_type": "qwen3_moe",
    "intermediate_size": 96,
    "mlp_only_layers": [0],
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "max_position_embeddings": 128,
}
GPT_OSS = _SIZES | {"model_type": "gpt_oss", "intermediate_size": 32, "num_local_experts": 4, "sliding_window": 8}


def probe(weight):
    """Returns one number that any misplaced or wrong weight would change."""
    return float(weight.astype(np.float64).ravel() @ np.random.RandomState(0).normal(size=weight.size))


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())
