"""Gemma 4, whose full layers have wider heads than its windowed ones.

E2B and E4B add per-layer embeddings and share KV between layers, and 26B-A4B has experts beside its MLP. The 12B has a
`model_type` of its own, whose config lacks the keys for per-layer embeddings and experts.
"""

from typing import Any

from jaxserve.families import gemma
from jaxserve.families.base import Family, Fields, read_rope
from jaxserve.utils.errors import InvalidArgument

FULL = "full_attention"
SLIDING = "sliding_attention"
HEAD_KEYS = "head_dim", "num_key_value_heads"

NAMES = gemma.NAMES.with_layer(
    {
        "attention.qk": "self_attn.q_proj + self_attn.k_proj",
        "attention.q": "self_attn.q_proj",
        "mlp.shared.up": "mlp.gate_proj + mlp.up_proj",
        "mlp.shared.down": "mlp.down_proj",
        "mlp.after_shared_norm": "post_feedforward_layernorm_1",
        "mlp.router_norm": "router.scale",
        "mlp.router": "router.proj",
        "mlp.router.expert_scales": "router.per_expert_scale",
        "mlp.routed_norm": "pre_feedforward_layernorm_2",
        "mlp.experts_up": "experts.gate_up_proj | experts.*.gate_proj + experts.*.up_proj",
        "mlp.experts_down": "experts.down_proj | experts.*.down_proj",
        "mlp.after_routed_norm": "post_feedforward_layernorm_2",
        "embedding.gate": "per_layer_input_gate",
        "embedding.out": "per_layer_projection",
        "embedding.norm": "post_per_layer_input_norm",
        "residual_scale": "layer_scalar",
    }
)._replace(
    stem={
        **gemma.NAMES.stem,
        "layer_embeddings.tokens": "embed_tokens_per_layer",
        "layer_embeddings.projection": "per_layer_model_projection",
        "layer_embeddings.norm": "per_layer_projection_norm",
    }
)


def _unified(config: Any) -> Fields:
    """Returns the fields that all sizes have. Text attends causally even where an image's tokens would not."""
    if config.use_bidirectional_attention not in (None, "vision"):
        raise InvalidArgument("config.json sets use_bidirectional_attention, which is not supported")
    ropes = {name: _rope(config, name) for name in config.layer_types}
    full_heads = _heads(config, FULL)
    return (_heads(config, SLIDING) if SLIDING in ropes else full_heads) | {
        "full_heads": full_heads | {"projections": "qk" if config.attention_k_eq_v else "qkv"},
        "mlp_size": config.intermediate_size,
        "activation": config.hidden_activation,
        "norm_epsilon": config.rms_norm_eps,
        "qkv_bias": config.attention_bias,
        "out_bias": config.attention_bias,
        "head_norms": True,
        "value_norm": True,
        "after_norms": True,
        "layer_scales": True,
        "embedding_scale": config.hidden_size**0.5,
        "attention_scale": 1.0,
        "logit_cap": config.final_logit_softcapping,
        "layer_types": config.layer_types,
        "window": config.sliding_window,
        "rope": ropes[FULL],
        "window_rope": ropes.get(SLIDING),
        "shared_kv": _shared_kv(config),
    }


def _gemma4(config: Any) -> Fields:
    size = config.hidden_size_per_layer_input or 0
    if size and config.vocab_size_per_layer_input != config.vocab_size:
        raise InvalidArgument("config.json has a vocab_size_per_layer_input that is not its vocab_size")
    experts = _experts(config) if config.enable_moe_block else None
    return _unified(config) | {"layer_embedding_size": size, "experts": experts}


def _rope(config: Any, layer_type: str) -> Fields:
    values = config.rope_parameters.get(layer_type)
    if not isinstance(values, dict) or not values.keys() >= {"rope_type", "rope_theta"}:
        raise InvalidArgument(f"config.json has no rope_type and rope_theta in its rope_parameters for {layer_type}")
    if values["rope_type"] == "proportional":
        return values | {"kind": "proportional", "theta": values["rope_theta"]}
    return read_rope(config, values)


def _heads(config: Any, layer_type: str) -> Fields:
    """Returns the heads of the layers of one type, which must all be alike."""
    if getattr(config, "is_heterogeneous", False):
        typed = zip(config.per_layer_config, config.layer_types, strict=False)
        shapes = {(layer.num_key_value_heads, layer.head_dim) for layer, name in typed if name == layer_type}
    else:
        shapes = {(config.num_key_value_heads, config.head_dim)}
    if len(shapes) != 1:
        raise InvalidArgument(f"config.json has a per_layer_config in which the {layer_type} layers differ")
    kv_heads, head_dim = shapes.pop()
    return {"kv_heads": kv_heads, "head_dim": head_dim}


def _shared_kv(config: Any) -> Fields | None:
    if not (layers := config.num_kv_shared_layers):
        return None
    if set(config.layer_types[:-layers]) != set(config.layer_types):
        raise InvalidArgument("config.json has a num_kv_shared_layers that leaves some layers no KV to read")
    return {"layers": layers, "mlp_size": config.intermediate_size * (2 if config.use_double_wide_mlp else 1)}


def _experts(config: Any) -> Fields:
    if config.use_double_wide_mlp and config.num_kv_shared_layers:
        raise InvalidArgument("config.json sets use_double_wide_mlp with enable_moe_block, which is not supported")
    return {
        "count": config.num_experts,
        "active": config.top_k_experts,
        "size": config.moe_intermediate_size,
        "routing": {"expert_scales": True},
        "shared_size": config.intermediate_size,
        "own_norms": True,
    }


def _placeholders(whole: Any) -> Fields:
    """A token that stands for an image, a video or a sound is embedded as padding when there is none to put there."""
    ids = (getattr(whole, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
    padding = whole.get_text_config().pad_token_id
    return {"embedded_as": [(token, padding) for token in ids if token is not None and padding is not None]}


FAMILIES = {
    f"{wrapper}_text": Family(read_config, NAMES, wrapper, read_wrapper=_placeholders, per_layer_keys=HEAD_KEYS)
    for wrapper, read_config in (("gemma4", _gemma4), ("gemma4_unified", _unified))
}
