"""The families with latent attention and routed experts: DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash."""

import math
from typing import Any

from jaxserve.families import routed
from jaxserve.families.base import Family, Fields, read_common, read_rope, require
from jaxserve.utils.errors import InvalidArgument

NAMES = routed.NAMES.with_layer(
    {
        "attention.query_down": "self_attn.q_a_proj",
        "attention.low_rank_norm": "self_attn.q_a_layernorm",
        "attention.query_up": "self_attn.q_b_proj | self_attn.q_proj",
        "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
        "attention.latent_norm": "self_attn.kv_a_layernorm",
        "attention.key_up": "self_attn.kv_b_proj",
        "attention.value_up": "self_attn.kv_b_proj",
    }
)


def read_latent(config: Any, interleaved: bool = False) -> Fields:
    """Returns the fields of a decoder with latent attention, but for its rope and its experts."""
    if config.num_key_value_heads != config.num_attention_heads:
        raise InvalidArgument("config.json has latent attention, and a num_key_value_heads that is not its heads")
    latent = {
        "rank": config.kv_lora_rank,
        "query_rank": config.q_lora_rank,
        "key_dim": config.qk_nope_head_dim,
        "value_dim": config.v_head_dim,
        "interleaved": interleaved,
    }
    return read_common(config) | {
        "latent": latent,
        "kv_heads": 1,
        "head_dim": config.qk_rope_head_dim,
        "mlp_size": config.intermediate_size,
        "activation": config.hidden_act,
    }


def _read_rope(config: Any) -> Fields:
    """Returns the rope and the scale of the scores. YaRN's `mscale_all_dim` moves a gain from the one to the other."""
    if config.qk_rope_head_dim % 2:
        raise InvalidArgument("config.json has an odd qk_rope_head_dim")
    config.standardize_rope_params()
    values = dict(config.rope_parameters)
    mscale = values.pop("mscale", None)
    all_lanes = values.pop("mscale_all_dim", None)
    rope = read_rope(config, values)

    def gain(strength: float | None) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if strength and rope["kind"] != "default" else 1

    if rope["kind"] == "yarn" and mscale and all_lanes:
        rope.setdefault("attention_factor", gain(mscale) / gain(all_lanes))
    scale = gain(all_lanes) ** 2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)
    return {"rope": rope, "attention_scale": scale}


def _deepseek_v2(config: Any) -> Fields:
    # Transformers ignores these keys, and DeepSeek's own code does not.
    require(vars(config), scoring_func="softmax")
    require({"norm_topk_prob": bool(config.norm_topk_prob)}, norm_topk_prob=False)
    routing = {"normalized": False, "scale": config.routed_scaling_factor}
    if config.topk_method == "group_limited_greedy":
        routing |= {"groups": config.n_group, "active_groups": config.topk_group}
    else:
        require(vars(config), topk_method="greedy")
    own = {"mlp_bias": config.mlp_bias, "experts": routed.read_routed_experts(config, routing)}
    return read_latent(config, interleaved=True) | _read_rope(config) | own


def _deepseek_v3(config: Any) -> Fields:
    experts = routed.read_routed_experts(config, routed.read_sigmoid_routing(config))
    return read_latent(config, bool(config.rope_interleave)) | _read_rope(config) | {"experts": experts}


FAMILIES = {
    "deepseek_v2": Family(_deepseek_v2, NAMES),
    "deepseek_v3": Family(_deepseek_v3, NAMES, mtp=routed.MTP),
    "glm4_moe_lite": Family(_deepseek_v3, NAMES, mtp=routed.MTP),
}
READ_AS = {"kimi_k2": "deepseek_v3"}  # transformers has no config class for the first, whose model is the second
