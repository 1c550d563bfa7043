"""gpt-oss: attention with sinks, every second layer windowed, and experts with biases and a clamped gate."""

from typing import Any

from jaxserve.families import llama
from jaxserve.families.base import Family, Fields, read_dense, read_experts

NAMES = llama.NAMES.with_layer(
    {
        "attention.sinks": "self_attn.sinks",
        "mlp.router": "mlp.router",
        "mlp.experts_up": "mlp.experts.gate_up_proj",
        "mlp.experts_down": "mlp.experts.down_proj",
    }
)._replace(input_first_modules=("mlp.experts_up", "mlp.experts_down"))


def _gpt_oss(config: Any) -> Fields:
    # The defaults are for releases of transformers in which these are constants of the model.
    gate = {"gain": getattr(config, "swiglu_alpha", 1.702), "limit": getattr(config, "swiglu_limit", 7.0)}
    experts = read_experts(config, config.intermediate_size) | {"bias": True, "interleaved": True, "clamped_gate": gate}
    windows = {"window": config.sliding_window, "layer_types": config.layer_types}
    return read_dense(config) | windows | {"activation": "silu", "sinks": True, "experts": experts}


FAMILIES = {"gpt_oss": Family(_gpt_oss, NAMES)}
