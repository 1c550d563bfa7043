"""A tiny model of each family. `make_families.py` has transformers save them, with what it computes from them."""

import json
from pathlib import Path

from tests.tiny import PROMPT, VOCAB

FOLDER = Path(__file__).parent / "data/families"
PROMPTS = PROMPT[:29], PROMPT[:14] + PROMPT[:9], PROMPT[30:]
OUTPUT = 40

_SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 128}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": 2}
_DENSE = _SIZES | {"intermediate_size": 24}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "num_key_value_heads": 1,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_VISION = {"hidden_size": 4, "intermediate_size": 4, "patch_size": 2}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 4}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 8, "routed_scaling_factor": 1.7}
_LATENT = {name: value for name, value in _DENSE.items() if name != "head_dim"} | _ROUTED
_LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 8, "first_k_dense_replace": 1, "q_lora_rank": 16}
_LATENT |= {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 10}
_WINDOWED, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _DENSE | {"global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 6.0}
_GEMMA4_ROPES = {
    _WINDOWED: _ROPE | {"rope_theta": 40.0},
    _FULL: _ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.4, "factor": 2.0},
}

CONFIGS = {
    "qwen2": _DENSE
    | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "rope_parameters": _YARN},
    "qwen3": _DENSE | {"head_dim": 16, "tie_word_embeddings": True},
    "mistral3": {
        "text_config": _DENSE | {"model_type": "mistral", "sliding_window": 6},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 4},
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "text_config": _DENSE
        | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "sliding_window": 5, "query_pre_attn_scalar": 5}
        | {"rope_theta": 500.0, "rope_local_base_freq": 40.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
    },
    "mixtral": _DENSE | {"num_local_experts": 4, "intermediate_size": 12},
    "qwen3_moe": _DENSE | _EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen3_5": {"text_config": _DENSE | _HYBRID, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": _SIZES | _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 10},
        "vision_config": _QWEN_VISION,
    },
    "glm4_moe": _DENSE
    | _ROUTED
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "attention_bias": True, "use_qk_norm": True},
    # The limit is low, so that the clamps are reached.
    "gpt_oss": _DENSE
    | {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 6, "swiglu_limit": 1.5}
    | {"intermediate_size": 12, "rope_parameters": _YARN | {"truncate": False}},
    # The two gains differ, so that the rope's cosines are scaled as well as the scores.
    "deepseek_v2": _LATENT
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "mlp_bias": True}
    | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
    "deepseek_v3": _LATENT
    | {"n_group": 4, "topk_group": 2, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "kimi_k2": _LATENT
    | {"n_group": 1, "topk_group": 1, "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    | {"rope_parameters": _YARN | {"mscale_all_dim": 0.5, "beta_fast": 1.0, "beta_slow": 1.0}},
    # The epsilon is large, since the low ranks' norms must not take it.
    "glm4_moe_lite": _LATENT | {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.05},
    # Like E2B: per-layer embeddings, and last layers that read KV and have a wider MLP. The prompts have an image's id.
    "gemma4": {
        "text_config": _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_WINDOWED, _WINDOWED, _FULL, _WINDOWED, _FULL]}
        | {"num_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": VOCAB},
        "vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4},
        "image_token_id": PROMPT[3],
    },
    # Like 26B-A4B: experts, and two full layers that share a page, with values from their keys' projection.
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 3, "layer_types": [_FULL, _WINDOWED, _FULL], "hidden_size_per_layer_input": 0}
    | {"num_attention_heads": 8, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 8},
    # Like 12B: the full layers have one KV head, and the windowed ones several.
    "gemma4_unified": {
        "text_config": _GEMMA4
        | {"layer_types": [_WINDOWED, _FULL], "rope_parameters": _GEMMA4_ROPES, "attention_bias": True}
        | {"num_key_value_heads": 4, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
        "vision_config": {"patch_size": 2, "mm_embed_dim": 4, "mm_posemb_size": 4, "output_proj_dims": 4},
        "audio_token_id": PROMPT[3],
    },
    "kimi_linear": _DENSE
    | _ROUTED
    | {"num_hidden_layers": 3, "num_key_value_heads": 4, "num_local_experts": 6, "pad_token_id": 0, "bos_token_id": 1}
    | {"kv_lora_rank": 12, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
    | {"linear_attn_config": {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 2, "head_dim": 8}},
}


def expected(family):
    """For each prompt: its `prompt_logprobs`, and its greedy `tokens` with their `logprobs`."""
    return json.loads((FOLDER / family / "expected.json").read_text())["prompts"]
