"""Finds a config's family, and turns the config into a `ModelSpec`."""

from dataclasses import replace
from typing import Any

import msgspec

from jaxserve.config.model import Experts, ModelSpec
from jaxserve.families import gemma, gemma4, glm, gpt2, gpt_oss, kimi_linear, latent, llama, mistral, qwen
from jaxserve.families.base import Family, require
from jaxserve.families.quantization import published_quantization
from jaxserve.utils.errors import InvalidArgument, brief

FAMILIES = {
    **gemma.FAMILIES,
    **gemma4.FAMILIES,
    **glm.FAMILIES,
    **gpt2.FAMILIES,
    **gpt_oss.FAMILIES,
    **kimi_linear.FAMILIES,
    **latent.FAMILIES,
    **llama.FAMILIES,
    **mistral.FAMILIES,
    **qwen.FAMILIES,
}
MODEL_TYPES = {*FAMILIES, *latent.READ_AS, *(family.wrapper for family in FAMILIES.values() if family.wrapper)}
QUANTIZATION_KEYS = "quantization_config", "compression_config"  # early compressed-tensors wrote the second


def check_model_type(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        known = sorted({name.removesuffix("_text") for name in MODEL_TYPES})
        raise InvalidArgument(f"model_type {model_type!r} is not supported; use one of {', '.join(known)}")


def for_transformers(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a config.json under a `model_type` that transformers has, so that no code of the model's is needed."""
    if stored.get("rope_scaling", True) is None:  # at which it would warn, in a family that has no rope
        stored = {key: value for key, value in stored.items() if key != "rope_scaling"}
    model_type = latent.READ_AS.get(str(stored.get("model_type")))
    return stored | {"model_type": model_type} if model_type else stored


def describe_model(whole: Any) -> ModelSpec:
    """Returns the spec for a transformers config. A value that the decoder cannot honour is refused by name."""
    config = whole.get_text_config()
    check_model_type(config.model_type)
    family = FAMILIES[config.model_type]
    _check_architectures(whole)
    _check_architectures(config)
    _check_any_family(whole, family)
    _check_any_family(config, family)
    candidates = (getattr(part, key, None) for key in QUANTIZATION_KEYS for part in (whole, config))
    published = next(filter(None, candidates), None)
    quantization = published_quantization(published, family.names, config.num_hidden_layers)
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
    if _is_scorer(whole):
        common |= {"tied_head": True, "headless": True, "score_head": True}
    try:
        wrapping = family.read_wrapper(whole) if family.read_wrapper and whole is not config else {}
        spec = msgspec.convert(common | family.read_config(config) | wrapping, ModelSpec)
    except (msgspec.ValidationError, ArithmeticError, TypeError) as error:
        raise InvalidArgument(f"config.json has a value that is not supported: {error}") from None
    _check(spec)
    return replace(spec, context=_context(spec))


def _context(spec: ModelSpec) -> int:
    """Returns the context length after rope scaling, since users add a scaling and leave the length as it was."""
    rope = spec.rope
    if not rope or rope.kind in ("default", "proportional", *FAMILIES[spec.family].prescaled_ropes):
        return spec.context
    return max(spec.context, int(rope.factor * rope.original_max_position_embeddings))


def _check_any_family(config: Any, family: Family) -> None:
    """Refuses the keys that transformers follows in every model."""
    require(vars(config), is_causal=True, configuration_files=None, transformers_weights=None)
    if getattr(config, "is_heterogeneous", False):
        followed = family.per_layer_keys
        others = sorted(set(config.per_layer_attributes or ()) - set(followed))
        if others or not followed or any(getattr(layer, "skip", None) for layer in config.per_layer_config):
            detail = f" for {brief(others[0], 80) if others else 'skip'}" if followed else ""
            raise InvalidArgument(f"config.json sets per_layer_config{detail}, which is not supported")


def _is_scorer(config: Any) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.architectures or ())


def _check_architectures(config: Any) -> None:
    if _is_scorer(config) and config.num_labels != 1:
        raise InvalidArgument(f"config.json has a classifier with {config.num_labels} labels; a reranker has one")
    for name in config.architectures or ():
        if str(name).endswith(("Classification", "ForQuestionAnswering", "RewardModel")) and not _is_scorer(config):
            raise InvalidArgument(f"config.json has {brief(name, 80)} in its architectures, which writes no text")


def _routing_faults(experts: Experts) -> dict[str, bool]:
    routing = experts.routing
    size, rest = divmod(experts.count, routing.groups)
    return {
        "a num_experts_per_tok above the number of experts": experts.active > experts.count,
        f"{experts.count} experts, which an n_group of {routing.groups} does not divide": rest > 0,
        "a topk_group above n_group": routing.active_groups > routing.groups,
        "a num_experts_per_tok above the experts in topk_group groups": experts.active > routing.active_groups * size,
        f"an n_group that leaves a group fewer than {routing.group_leaders} experts": size < routing.group_leaders,
    }


def _check(spec: ModelSpec) -> None:
    types = spec.layer_types
    kv_heads = [kind.kv_heads for kind in spec.kinds]
    faults = {
        **{f"{spec.heads} heads, which {count} KV heads do not divide": spec.heads % count for count in kv_heads},
        f"{len(types)} layer_types for {spec.layers} layers": types and len(types) != spec.layers,
        "sliding_attention layers and no sliding_window": "sliding_attention" in types and not spec.window,
        f"linear_attention layers, which {spec.family} lacks": "linear_attention" in types and not spec.delta,
        "layer_types with no attention layer": set(types) == {"linear_attention"},
        "linear_num_value_heads that linear_num_key_heads does not divide": (
            spec.delta and spec.delta.heads % spec.delta.key_heads
        ),
        **(_routing_faults(spec.experts) if spec.experts else {}),
    }
    if fault := next((text for text, found in faults.items() if found), None):
        raise InvalidArgument(f"config.json has {fault}")
