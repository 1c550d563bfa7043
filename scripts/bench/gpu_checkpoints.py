"""The small checkpoints of first light: one for each kind of model, and for each option that changes the kernels."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

LLAMA = {
    "model_type": "llama",
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 2048}
GPT2 |= {name: LLAMA[name] for name in ("vocab_size", "initializer_range", "bos_token_id", "eos_token_id")}
WINDOWS = LLAMA | {"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 200}
WINDOWS |= {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
EXPERTS |= {"norm_topk_prob": True}
HYBRID = LLAMA | {"model_type": "qwen3_5_text", "head_dim": 256, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Heads of 512 beside 256 in two sections of a page, shared KV, per-layer embeddings and experts beside an MLP.
GEMMA4 = LLAMA | {"model_type": "gemma4_text", "head_dim": 256, "sliding_window": 200, "num_key_value_heads": 4}
GEMMA4 |= {"num_global_key_value_heads": 1, "attention_k_eq_v": True, "final_logit_softcapping": 30.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention", *["full_attention"] * 2]}
GEMMA4 |= {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 2048}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 128}
# Sinks, biases and a clamped gate, at widths that are no multiple of 128.
GPT_OSS = LLAMA | {"model_type": "gpt_oss", "hidden_size": 320, "intermediate_size": 320, "head_dim": 64}
GPT_OSS |= {"num_attention_heads": 16, "num_local_experts": 8, "swiglu_limit": 1.5, "max_position_embeddings": 131072}
# A decay for each channel, latent attention with no rope, and the grouped sigmoid routing that GLM has too.
KIMI_LINEAR = LLAMA | {"model_type": "kimi_linear", "num_key_value_heads": 8, "linear_num_heads": 2}
KIMI_LINEAR |= {"layer_types": ["linear_attention", "full_attention"], "moe_intermediate_size": 128}
KIMI_LINEAR |= {"num_local_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
KIMI_LINEAR |= {"routed_scaling_factor": 0.5}
# Latent attention at its published widths, with heads that no power of two suits. Its MLPs are dense.
LATENT = LLAMA | {"model_type": "deepseek_v3", "num_attention_heads": 10, "num_key_value_heads": 10, "head_dim": 64}
LATENT |= {"q_lora_rank": 128, "first_k_dense_replace": 2}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
SWAPPING = {"preemption": "swap", "swap_space": 0.25, "num_pages": 24, "max_model_len": 1280}


class Checkpoint(NamedTuple):
    config: dict[str, Any]
    options: Mapping[str, Any] = MappingProxyType({})
    tolerance: float = 0.03  # of a request's mean error in logprobs: three times or more what XLA on a CPU gives


CHECKPOINTS = {
    "llama": Checkpoint(LLAMA, SWAPPING | {"speculative": "ngram"}),
    "gpt2": Checkpoint(GPT2),
    "odd-groups": Checkpoint(LLAMA | {"model_type": "qwen2", "num_attention_heads": 14, "head_dim": 64}),
    "windows": Checkpoint(WINDOWS),
    "gemma4": Checkpoint(GEMMA4, tolerance=0.11),
    "experts": Checkpoint(EXPERTS),
    "hybrid": Checkpoint(HYBRID, {"speculative": "ngram"}),
    "gpt-oss": Checkpoint(GPT_OSS, tolerance=0.08),
    "kimi-linear": Checkpoint(KIMI_LINEAR, {"speculative": "ngram"}, 0.04),
    "latent": Checkpoint(LATENT, {"speculative": "ngram"}),
    "latent-int8": Checkpoint(LATENT, {"kv_cache_dtype": "int8"}, 0.06),
    "invariant": Checkpoint(HYBRID, {"batch_invariant": True}),
    "int8": Checkpoint(EXPERTS, {"quantization": "int8", "kv_cache_dtype": "int8"}, 0.06),
    "w4a16": Checkpoint(EXPERTS | {"quantization_config": W4A16}),
    "w8a8": Checkpoint(LLAMA, {"quantization": "w8a8"}, 0.08),
    "fp8": Checkpoint(LLAMA, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, 0.3),
}
