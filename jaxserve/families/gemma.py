"""Gemma 3, which mixes windowed and full attention and has a norm after each sublayer too."""

from typing import Any

from jaxserve.families import llama
from jaxserve.families.base import Family, Fields, read_common, read_rope, require

NAMES = llama.NAMES.with_layer(
    {
        "after_attention_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "after_mlp_norm": "post_feedforward_layernorm",
    }
)


def _gemma3(config: Any) -> Fields:
    require(vars(config), attn_logit_softcapping=None, final_logit_softcapping=None)
    require(vars(config) if config.use_bidirectional_attention else {}, use_bidirectional_attention=False)
    return read_common(config) | {
        "mlp_size": config.intermediate_size,
        "activation": config.hidden_activation,
        "norm": "rms_plus_one",
        "head_norms": True,
        "after_norms": True,
        "embedding_scale": config.hidden_size**0.5,
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "layer_types": config.layer_types,
        "window": config.sliding_window,
        "rope": read_rope(config, config.rope_parameters["full_attention"]),
        "window_rope": read_rope(config, config.rope_parameters["sliding_attention"]),
    }


FAMILIES = {"gemma3_text": Family(_gemma3, NAMES, wrapper="gemma3", prescaled_ropes=("llama3", "linear"))}
