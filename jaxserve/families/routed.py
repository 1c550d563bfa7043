"""The mixture of experts and the prediction layer that DeepSeek introduced, which GLM and Kimi spell alike."""

from typing import Any

from jaxserve.families import llama
from jaxserve.families.base import Fields, MtpNames, require
from jaxserve.utils.errors import InvalidArgument

NAMES = llama.NAMES.with_layer(
    {
        "mlp.router": "mlp.gate",
        "mlp.router.choice_bias": "mlp.gate.e_score_correction_bias",
        "mlp.experts_up": "mlp.experts.*.gate_proj + mlp.experts.*.up_proj | mlp.experts.gate_up_proj",
        "mlp.experts_down": "mlp.experts.*.down_proj | mlp.experts.down_proj",
        "mlp.shared.up": "mlp.shared_experts.gate_proj + mlp.shared_experts.up_proj",
        "mlp.shared.down": "mlp.shared_experts.down_proj",
    }
)
MTP = MtpNames(
    "num_nextn_predict_layers",
    prefix="layers.{layers}.",
    layer="",
    stem={"token_norm": "enorm", "state_norm": "hnorm", "projection": "eh_proj", "norm": "shared_head.norm"},
)


def read_sigmoid_routing(config: Any) -> Fields:
    """Returns DeepSeek V3's routing. Transformers ignores the keys that would ask for another, so they are refused."""
    require(vars(config), scoring_func="sigmoid", moe_router_activation_func="sigmoid", topk_method="noaux_tc")
    return {
        "scoring": "sigmoid",
        "choice_bias": True,
        "groups": config.n_group,
        "active_groups": config.topk_group,
        "group_leaders": 2,
        "normalized": bool(config.norm_topk_prob),
        "scale": config.routed_scaling_factor,
    }


def read_routed_experts(config: Any, routing: Fields) -> Fields:
    """Returns the fields of `Experts`. The dense layers are listed in `mlp_layer_types`, or else are the first ones."""
    require(vars(config), moe_layer_freq=1)
    layers = range(config.num_hidden_layers)
    if hasattr(type(config), "mlp_layer_types"):  # other families ignore the key
        if len(config.mlp_layer_types) < len(layers):
            raise InvalidArgument("config.json has fewer mlp_layer_types than layers")
        dense = [layer for layer in layers if config.mlp_layer_types[layer] != "sparse"]
    else:
        dense = list(layers[: max(config.first_k_dense_replace, 0)])
    return {
        "count": getattr(config, "n_routed_experts", None) or config.num_local_experts,
        "active": config.num_experts_per_tok,
        "size": config.moe_intermediate_size,
        "routing": routing,
        "shared_size": config.moe_intermediate_size * (config.n_shared_experts or 0),
        "dense_layers": dense,
    }
