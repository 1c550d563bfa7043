"""Kimi Linear: Kimi's delta attention beside latent attention with no rope, and DeepSeek V3's mixture of experts."""

from typing import Any

from jaxserve.families import latent, routed
from jaxserve.families.base import Family, Fields, require

# Where there are two forms, the first is as published, and the second as transformers holds it.
NAMES = latent.NAMES.with_layer(
    {
        "attention.inputs": "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj",
        "attention.rates": "self_attn.b_proj",
        "attention.convolution": "self_attn.q_conv1d + self_attn.k_conv1d + self_attn.v_conv1d | self_attn.conv1d",
        "attention.forgetting.down": "self_attn.f_a_proj | self_attn.forget_gate.f_a_proj",
        "attention.forgetting.up": "self_attn.f_b_proj | self_attn.forget_gate.f_b_proj",
        "attention.log_rate": "self_attn.A_log | self_attn.forget_gate.A_log",
        "attention.rate_offset": "self_attn.dt_bias | self_attn.forget_gate.dt_bias",
        "attention.output_gate.down": "self_attn.g_a_proj",
        "attention.output_gate.up": "self_attn.g_b_proj",
        "attention.gain": "self_attn.o_norm",
        "attention.output": "self_attn.o_proj",
    }
)
# Its mixture of experts is published under another name than the dense MLP.
_PUBLISHED = {
    "mlp.router": "block_sparse_moe.gate",
    "mlp.router.choice_bias": "block_sparse_moe.gate.e_score_correction_bias",
    "mlp.experts_up": "block_sparse_moe.experts.*.w1 + block_sparse_moe.experts.*.w3",
    "mlp.experts_down": "block_sparse_moe.experts.*.w2",
    "mlp.shared.up": "block_sparse_moe.shared_experts.gate_proj + block_sparse_moe.shared_experts.up_proj",
    "mlp.shared.down": "block_sparse_moe.shared_experts.down_proj",
}
# Transformers saves the dense MLP under that name too.
_SAVED = {
    "mlp.up": "block_sparse_moe.gate_proj + block_sparse_moe.up_proj",
    "mlp.down": "block_sparse_moe.down_proj",
}
NAMES = NAMES.with_layer(
    {module: f"{stored} | {NAMES.layer[module]}" for module, stored in _PUBLISHED.items()}
    | {module: f"{NAMES.layer[module]} | {stored}" for module, stored in _SAVED.items()}
)


def _kimi_linear(config: Any) -> Fields:
    # Later Kimi models have this `model_type` too, with these keys, which transformers ignores.
    require(vars(config), mla_use_nope=True, mla_use_output_gate=False, hidden_act="silu")
    require(vars(config), attn_res_block_size=None, routed_expert_hidden_size=None, dsa_config=None)
    require(getattr(config, "linear_attn_config", None) or {}, gate_lower_bound=None, use_full_rank_gate=False)
    delta = {
        "key_heads": config.linear_num_heads,
        "heads": config.linear_num_heads,
        "key_dim": config.linear_head_dim,
        "value_dim": config.linear_head_dim,
        "taps": config.linear_conv_kernel_dim,
        "by_channel": True,
    }
    experts = routed.read_routed_experts(config, routed.read_sigmoid_routing(config))
    own = {"rope": None, "layer_types": config.layer_types, "delta": delta, "experts": experts}
    return latent.read_latent(config) | own


FAMILIES = {"kimi_linear": Family(_kimi_linear, NAMES)}
