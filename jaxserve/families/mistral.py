"""Mistral, and Mixtral, which is Mistral with a mixture of experts."""

from typing import Any

from jaxserve.families import llama
from jaxserve.families.base import Family, Fields, read_experts, read_windowed, require

MIXTRAL_NAMES = llama.NAMES.with_layer(
    {
        "mlp.router": "block_sparse_moe.gate | mlp.gate",
        "mlp.experts_up": "block_sparse_moe.experts.*.w1 + block_sparse_moe.experts.*.w3 | mlp.experts.gate_up_proj",
        "mlp.experts_down": "block_sparse_moe.experts.*.w2 | mlp.experts.down_proj",
    }
)


def _mistral(config: Any) -> Fields:
    require(vars(config), layer_types=None)
    return read_windowed(config) | {"qkv_bias": False, "out_bias": False}


def _mixtral(config: Any) -> Fields:
    return _mistral(config) | {"experts": read_experts(config, config.intermediate_size)}


FAMILIES = {"mistral": Family(_mistral, llama.NAMES, wrapper="mistral3"), "mixtral": Family(_mixtral, MIXTRAL_NAMES)}
