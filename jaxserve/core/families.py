"""The model families. Each is a way to read a transformers config, and a map of weight names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.model_spec import ModelSpec


@dataclass(frozen=True)
class Family:
    describe: Callable[[Any], dict[str, Any]]  # from a transformers config to the fields of `ModelSpec`
    prefix: str  # that some checkpoints put before the names below
    names: Mapping[str, tuple[str, ...]]  # our module: the stored ones, whose outputs are stacked in this order
    input_first: bool = False  # whether the layers' matrices are stored as [inputs, outputs]


def _llama(config: Any) -> dict[str, Any]:
    rope = dict(config.rope_parameters)
    _require(rope, partial_rotary_factor=1.0)
    return {
        "mlp_size": config.intermediate_size,
        "kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "norm": "rms",
        "norm_epsilon": config.rms_norm_eps,
        "activation": config.hidden_act,
        "gated_mlp": True,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "rope": rope | {"theta": rope["rope_theta"], "kind": rope["rope_type"]},
    }


def _gpt2(config: Any) -> dict[str, Any]:
    _require(vars(config), scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
    return {
        "mlp_size": config.n_inner or 4 * config.n_embd,
        "kv_heads": config.n_head,
        "head_dim": config.n_embd // config.n_head,
        "norm": "layer",
        "norm_epsilon": config.layer_norm_epsilon,
        "activation": config.activation_function,
        "gated_mlp": False,
        "attention_bias": True,
        "mlp_bias": True,
        "rope": None,
    }


FAMILIES = {
    "llama": Family(
        _llama,
        prefix="model.",
        names={
            "stem.tokens": ("embed_tokens",),
            "stem.norm": ("norm",),
            "stem.head": ("lm_head",),
            "layers.{}.attention_norm": ("layers.{}.input_layernorm",),
            "layers.{}.attention.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
            "layers.{}.attention.out": ("layers.{}.self_attn.o_proj",),
            "layers.{}.mlp_norm": ("layers.{}.post_attention_layernorm",),
            "layers.{}.mlp.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
            "layers.{}.mlp.down": ("layers.{}.mlp.down_proj",),
        },
    ),
    "gpt2": Family(
        _gpt2,
        prefix="transformer.",
        names={
            "stem.tokens": ("wte",),
            "stem.positions": ("wpe",),
            "stem.norm": ("ln_f",),
            "stem.head": ("lm_head",),
            "layers.{}.attention_norm": ("h.{}.ln_1",),
            "layers.{}.attention.qkv": ("h.{}.attn.c_attn",),
            "layers.{}.attention.out": ("h.{}.attn.c_proj",),
            "layers.{}.mlp_norm": ("h.{}.ln_2",),
            "layers.{}.mlp.up": ("h.{}.mlp.c_fc",),
            "layers.{}.mlp.down": ("h.{}.mlp.c_proj",),
        },
        input_first=True,
    ),
}


def find_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InvalidArgument(f"model_type {model_type!r} is not supported; use a {' or '.join(FAMILIES)} model")
    return FAMILIES[model_type]


def describe_model(config: Any) -> ModelSpec:
    """The spec for a transformers config. A value that the decoder cannot honour is refused by name."""
    _require(vars(config), quantization_config=None)
    common = {
        "family": config.model_type,
        "vocab_size": config.vocab_size,
        "context": config.max_position_embeddings,
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "tied_head": config.tie_word_embeddings,
    }
    try:
        spec = msgspec.convert(common | find_family(config.model_type).describe(config), ModelSpec)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"config.json has a value that is not supported: {error}") from None
    if spec.heads % spec.kv_heads:
        raise InvalidArgument(f"config.json has {spec.heads} heads, which {spec.kv_heads} KV heads do not divide")
    return spec


def _require(config: Mapping[str, Any], **needed: Any) -> None:
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise InvalidArgument(f"config.json sets {name}, which is not supported")
