"""GPT-2, which has learned positions, layer norms and an MLP with no gate."""

from typing import Any

from jaxserve.families.base import Family, Fields, WeightNames, require

NAMES = WeightNames(
    {"tokens": "wte", "positions": "wpe", "norm": "ln_f", "head": "lm_head", "score": "score"},
    {
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    layers="h",
    input_first=True,
)


def _gpt2(config: Any) -> Fields:
    require(vars(config), scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return {
        "mlp_size": config.n_inner or 4 * config.n_embd,
        "kv_heads": config.n_head,
        "head_dim": config.n_embd // config.n_head,
        "norm": "layer",
        "norm_epsilon": config.layer_norm_epsilon,
        "activation": config.activation_function,
        "gated_mlp": False,
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "rope": None,
    }


FAMILIES = {"gpt2": Family(_gpt2, NAMES)}
