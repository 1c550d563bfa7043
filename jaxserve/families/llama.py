"""The Llama family, whose weight names most others extend."""

from typing import Any

from jaxserve.families.base import Family, Fields, WeightNames, read_dense

NAMES = WeightNames(
    {"tokens": "embed_tokens", "norm": "norm", "head": "lm_head", "score": "score"},
    {
        "attention_norm": "input_layernorm",
        "attention.qkv": "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.gate_proj + mlp.up_proj",
        "mlp.down": "mlp.down_proj",
    },
)


def _llama(config: Any) -> Fields:
    return read_dense(config) | {"mlp_bias": config.mlp_bias}


FAMILIES = {"llama": Family(_llama, NAMES)}
