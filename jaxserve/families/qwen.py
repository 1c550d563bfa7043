"""Qwen2, Qwen3 and the hybrid Qwen3.5, and the mixtures of experts of the last two."""

from typing import Any

from jaxserve.families import llama
from jaxserve.families.base import Family, Fields, MtpNames, read_dense, read_experts, read_windowed, require

NAMES = llama.NAMES.with_layer(
    {
        "mlp.router": "mlp.gate",
        "mlp.experts_up": "mlp.experts.*.gate_proj + mlp.experts.*.up_proj | mlp.experts.gate_up_proj",
        "mlp.experts_down": "mlp.experts.*.down_proj | mlp.experts.down_proj",
        "mlp.shared.up": "mlp.shared_expert.gate_proj + mlp.shared_expert.up_proj",
        "mlp.shared.down": "mlp.shared_expert.down_proj",
        "mlp.shared_gate": "mlp.shared_expert_gate",
        "attention.inputs": "linear_attn.in_proj_qkv + linear_attn.in_proj_z",
        "attention.rates": "linear_attn.in_proj_b + linear_attn.in_proj_a",
        "attention.convolution": "linear_attn.conv1d",
        "attention.log_rate": "linear_attn.A_log",
        "attention.rate_offset": "linear_attn.dt_bias",
        "attention.gain": "linear_attn.norm",
        "attention.output": "linear_attn.out_proj",
    }
)
MTP = MtpNames(
    "mtp_num_hidden_layers",
    prefix="mtp.",
    layer="layers.0.",
    stem={
        "token_norm": "pre_fc_norm_embedding",
        "state_norm": "pre_fc_norm_hidden",
        "projection": "fc",
        "norm": "norm",
    },
)


def _qwen3(config: Any) -> Fields:
    return read_dense(config) | {"head_norms": True, "window": config.sliding_window, "layer_types": config.layer_types}


def _qwen2(config: Any) -> Fields:
    return _qwen3(config) | {"head_norms": False, "qkv_bias": True, "out_bias": False}


def _qwen3_moe(config: Any) -> Fields:
    step = max(config.decoder_sparse_step, 1)
    dense = [
        layer for layer in range(config.num_hidden_layers) if layer in config.mlp_only_layers or (layer + 1) % step
    ]
    experts = read_experts(config, config.moe_intermediate_size) | {"routing": {"normalized": config.norm_topk_prob}}
    return read_windowed(config) | {"head_norms": True, "experts": experts | {"dense_layers": dense}}


def _qwen3_5(config: Any) -> Fields:
    require(vars(config), attn_output_gate=True, hidden_act="silu")
    delta = {
        "key_heads": config.linear_num_key_heads,
        "heads": config.linear_num_value_heads,
        "key_dim": config.linear_key_head_dim,
        "value_dim": config.linear_value_head_dim,
        "taps": config.linear_conv_kernel_dim,
    }
    own = {"norm": "rms_plus_one", "head_norms": True, "output_gate": True, "layer_types": config.layer_types}
    return read_dense(config, partial_rope=True) | own | {"delta": delta}


def _qwen3_5_moe(config: Any) -> Fields:
    shared = {"shared_size": config.shared_expert_intermediate_size, "shared_gate": True}
    return _qwen3_5(config) | {"experts": read_experts(config, config.moe_intermediate_size) | shared}


FAMILIES = {
    "qwen2": Family(_qwen2, NAMES),
    "qwen3": Family(_qwen3, NAMES),
    "qwen3_moe": Family(_qwen3_moe, NAMES),
    "qwen3_5_text": Family(_qwen3_5, NAMES, wrapper="qwen3_5", mtp=MTP),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, NAMES, wrapper="qwen3_5_moe", mtp=MTP),
}
