"""The model families. Each is a way to read a transformers config, and a map of weight names."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from jaxserve.config.model import ModelSpec
from jaxserve.families import weight_names
from jaxserve.families.quantization import published_quantization
from jaxserve.utils.errors import InvalidArgument, brief

type Fields = dict[str, Any]  # of `ModelSpec`

ORIGINAL = "original_max_position_embeddings"


class Family(NamedTuple):
    describe: Callable[[Any], Fields]  # a transformers config
    names: weight_names.Names


def _rope(config: Any, values: Mapping[str, Any], partial: bool = False) -> Fields:
    _require(values, mscale=None, mscale_all_dim=None, llama_4_scaling_beta=None)
    _require({} if partial else values, partial_rotary_factor=1.0)
    if values["rope_type"] != "default" and values.get("factor") is None:
        raise InvalidArgument(f"config.json has a rope scaling, {values['rope_type']}, with no factor")
    given = {name: value for name, value in values.items() if value is not None}
    if values["rope_type"] == "linear":
        given.setdefault(ORIGINAL, config.max_position_embeddings)
    elif values["rope_type"] == "dynamic":  # which in transformers ignores that key
        given[ORIGINAL] = config.max_position_embeddings
    return given | {"theta": values["rope_theta"], "kind": values["rope_type"]}


def _common(config: Any) -> Fields:
    """What all but GPT-2 spell alike."""
    bias = getattr(config, "attention_bias", False)
    return {
        "kv_heads": config.num_key_value_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "norm_epsilon": config.rms_norm_eps,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def _plain(config: Any, partial_rope: bool = False) -> Fields:
    size = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
    config.standardize_rope_params()  # as transformers' model does, which brings in a top-level `ORIGINAL`
    rope = _rope(config, config.rope_parameters, partial_rope)
    return _common(config) | {"mlp_size": size, "activation": config.hidden_act, "rope": rope}


def _llama(config: Any) -> Fields:
    return _plain(config) | {"mlp_bias": config.mlp_bias}


def _windowed_throughout(config: Any) -> Fields:
    types = ["sliding_attention"] * config.num_hidden_layers if config.sliding_window is not None else []
    return _plain(config) | {"window": config.sliding_window, "layer_types": types}


def _mistral(config: Any) -> Fields:
    _require(vars(config), layer_types=None)
    return _windowed_throughout(config) | {"qkv_bias": False, "out_bias": False}


def _mixtral(config: Any) -> Fields:
    return _mistral(config) | {"experts": _experts(config, config.intermediate_size)}


def _experts(config: Any, size: int) -> Fields:
    return {"count": config.num_experts, "active": config.num_experts_per_tok, "size": size}


def _qwen3(config: Any) -> Fields:
    return _plain(config) | {"head_norms": True, "window": config.sliding_window, "layer_types": config.layer_types}


def _qwen2(config: Any) -> Fields:
    return _qwen3(config) | {"head_norms": False, "qkv_bias": True, "out_bias": False}


def _qwen3_moe(config: Any) -> Fields:
    layers, step = range(config.num_hidden_layers), max(config.decoder_sparse_step, 1)
    dense = [layer for layer in layers if layer in config.mlp_only_layers or (layer + 1) % step]
    experts = _experts(config, config.moe_intermediate_size) | {"normalized": config.norm_topk_prob}
    return _windowed_throughout(config) | {"head_norms": True, "experts": experts | {"dense_layers": dense}}


def _qwen3_5(config: Any) -> Fields:
    _require(vars(config), attn_output_gate=True, hidden_act="silu")
    delta = {
        "key_heads": config.linear_num_key_heads,
        "heads": config.linear_num_value_heads,
        "key_dim": config.linear_key_head_dim,
        "value_dim": config.linear_value_head_dim,
        "taps": config.linear_conv_kernel_dim,
    }
    own = {"norm": "rms_plus_one", "head_norms": True, "output_gate": True, "layer_types": config.layer_types}
    return _plain(config, partial_rope=True) | own | {"delta": delta}


def _qwen3_5_moe(config: Any) -> Fields:
    shared = {"shared_size": config.shared_expert_intermediate_size}
    return _qwen3_5(config) | {"experts": _experts(config, config.moe_intermediate_size) | shared}


def _gemma3(config: Any) -> Fields:
    _require(vars(config), attn_logit_softcapping=None, final_logit_softcapping=None)
    _require(vars(config) if config.use_bidirectional_attention else {}, use_bidirectional_attention=False)
    return _common(config) | {
        "mlp_size": config.intermediate_size,
        "activation": config.hidden_activation,
        "norm": "rms_plus_one",
        "head_norms": True,
        "after_norms": True,
        "embedding_scale": config.hidden_size**0.5,
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "layer_types": config.layer_types,
        "window": config.sliding_window,
        "rope": _rope(config, config.rope_parameters["full_attention"]),
        "window_rope": _rope(config, config.rope_parameters["sliding_attention"]),
    }


def _gpt2(config: Any) -> Fields:
    _require(vars(config), scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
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


FAMILIES = {
    "llama": Family(_llama, weight_names.LLAMA),
    "mistral": Family(_mistral, weight_names.LLAMA),
    "mixtral": Family(_mixtral, weight_names.MIXTRAL),
    "qwen2": Family(_qwen2, weight_names.QWEN),
    "qwen3": Family(_qwen3, weight_names.QWEN),
    "qwen3_moe": Family(_qwen3_moe, weight_names.QWEN),
    "qwen3_5_text": Family(_qwen3_5, weight_names.QWEN),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, weight_names.QWEN),
    "gemma3_text": Family(_gemma3, weight_names.GEMMA),
    "gpt2": Family(_gpt2, weight_names.GPT2),
}
WRAPPERS = "gemma3", "mistral3", "qwen3_5", "qwen3_5_moe"  # multimodal models, whose `text_config` is served
QUANTIZATION_KEYS = "quantization_config", "compression_config"  # early compressed-tensors wrote the second


def check_model_type(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in (*FAMILIES, *WRAPPERS):
        known = sorted({name.removesuffix("_text") for name in (*FAMILIES, *WRAPPERS)})
        raise InvalidArgument(f"model_type {model_type!r} is not supported; use one of {', '.join(known)}")


def describe_model(whole: Any) -> ModelSpec:
    """The spec for a transformers config. A value that the decoder cannot honour is refused by name."""
    config = whole.get_text_config()
    check_model_type(config.model_type)
    _check_any_family(whole)
    _check_any_family(config)
    places = (getattr(part, key, None) for key in QUANTIZATION_KEYS for part in (whole, config))
    quantization = published_quantization(next(filter(None, places), None))
    common = {
        "family": config.model_type,
        "vocab_size": config.vocab_size,
        "context": config.max_position_embeddings,
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "heads": config.num_attention_heads,
        "tied_head": bool(config.tie_word_embeddings or whole.tie_word_embeddings),
        "quantization": quantization.scheme,
        "scaling": vars(quantization.scaling),
    }
    try:
        spec = msgspec.convert(common | FAMILIES[config.model_type].describe(config), ModelSpec)
    except (msgspec.ValidationError, ArithmeticError, TypeError) as error:
        raise InvalidArgument(f"config.json has a value that is not supported: {error}") from None
    _check(spec)
    return replace(spec, context=_context(spec))


def _context(spec: ModelSpec) -> int:
    """Users add a rope scaling and leave the length as it was. Llama 3 and Gemma 3 publish the scaled length."""
    rope = spec.rope
    if not rope or rope.kind in ("default", "llama3") or (rope.kind, spec.family) == ("linear", "gemma3_text"):
        return spec.context
    return max(spec.context, int(rope.factor * rope.original_max_position_embeddings))


def _check_any_family(config: Any) -> None:
    """Refuses the keys that transformers follows in every model."""
    _require(vars(config), is_causal=True, configuration_files=None, transformers_weights=None)
    if getattr(config, "is_heterogeneous", False):
        raise InvalidArgument("config.json sets per_layer_config, which is not supported")
    for name in config.architectures or ():
        if str(name).endswith(("Classification", "ForQuestionAnswering", "RewardModel")):
            raise InvalidArgument(f"config.json has {brief(name, 80)} in its architectures, which writes no text")


def _check(spec: ModelSpec) -> None:
    types, delta, experts = spec.layer_types, spec.delta, spec.experts
    faults = {
        f"{spec.heads} heads, which {spec.kv_heads} KV heads do not divide": spec.heads % spec.kv_heads,
        f"{len(types)} layer_types for {spec.layers} layers": types and len(types) != spec.layers,
        "sliding_attention layers and no sliding_window": "sliding_attention" in types and not spec.window,
        f"linear_attention layers, which {spec.family} lacks": "linear_attention" in types and not delta,
        "layer_types with no attention layer": set(types) == {"linear_attention"},
        "linear_num_value_heads that linear_num_key_heads does not divide": delta and delta.heads % delta.key_heads,
        "a num_experts_per_tok above the number of experts": experts and experts.active > experts.count,
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise InvalidArgument(f"config.json has {fault}")


def _require(config: Mapping[str, Any], **needed: Any) -> None:
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise InvalidArgument(f"config.json sets {name}, which is not supported")
