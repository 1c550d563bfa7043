"""What a model family is, and the parts of a config and of its weight names that families spell alike."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxserve.utils.errors import InvalidArgument, brief

type Fields = dict[str, Any]  # values for the fields of `ModelSpec`

ORIGINAL_CONTEXT = "original_max_position_embeddings"
WRAPPING = re.compile(r"^((model|language_model|transformer)\.)*")
NOT_TEXT = (  # the rest of a wrapper's weights
    *("visual.", "vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector."),
    *("audio_tower.", "embed_audio.", "mtp."),
)
# Each of these holds weights in a form that we cannot read, or changes what the weight beside it means.
UNSUPPORTED_PARTS = {
    *("qweight", "weight_packed", "weight_g_idx", "weight_scale_2", "weight_global_scale", "pre_quant_scale"),
    *("SCB", "absmax", "lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"),
}


class WeightNames(NamedTuple):
    """Maps each of the decoder's modules to its name in published checkpoints.

    `a + b` stacks the outputs of two stored modules, `a | b` takes the first that is there, and `*` is an expert's
    number.
    """

    stem: Mapping[str, str]  # the modules outside the layers
    layer: Mapping[str, str]
    layers: str = "layers"  # what stands before a layer's number
    input_first: bool = False  # whether the layers' matrices are stored as [inputs, outputs]
    input_first_modules: tuple[str, ...] = ()  # the layer's modules that are stored so, if not all are
    only_layer: str = ""  # in a draft head, all that stands before its layer's names

    def with_layer(self, layer: Mapping[str, str]) -> "WeightNames":
        return self._replace(layer={**self.layer, **layer})


def list_spellings(stored: str) -> list[list[str]]:
    """Takes one of the values of `WeightNames` to each way in which a module may be stored, as a list of its parts."""
    return [spelling.split(" + ") for spelling in stored.split(" | ")]


class MtpNames(NamedTuple):
    """Says where a family's checkpoints have their first layer for multi-token prediction (MTP)."""

    count_key: str  # the key of the config that counts such layers
    prefix: str  # of all the layer's tensors, with `{layers}` for the number of the model's own layers
    layer: str  # what follows the prefix before the names of a usual layer
    stem: Mapping[str, str]  # what follows it for each other module of `models/draft_head.py`


class Family(NamedTuple):
    """Says how to read the checkpoints of one `model_type`."""

    read_config: Callable[[Any], Fields]  # takes a transformers config
    names: WeightNames
    wrapper: str | None = None  # the `model_type` of a multimodal model whose `text_config` is of this family
    prescaled_ropes: tuple[str, ...] = ("llama3",)  # with these scalings, a config's context length is already scaled
    read_wrapper: Callable[[Any], Fields] | None = None  # takes the wrapper's config, if that changes the text model
    per_layer_keys: tuple[str, ...] = ()  # the keys of a `per_layer_config` that `read_config` follows
    mtp: MtpNames | None = None


def check_tensor_names(names: Iterable[str]) -> None:
    for name in names:
        if not UNSUPPORTED_PARTS.isdisjoint(name.split(".")) and not WRAPPING.sub("", name).startswith(NOT_TEXT):
            raise InvalidArgument(f"the weights have {brief(name)}, which is not supported")


def require(config: Mapping[str, Any], **needed: Any) -> None:
    """Refuses a config that gives one of these keys another value."""
    for name, value in needed.items():
        if config.get(name, value) != value:
            raise InvalidArgument(f"config.json sets {name}, which is not supported")


def read_rope(config: Any, values: Mapping[str, Any], partial: bool = False) -> Fields:
    require(values, mscale=None, mscale_all_dim=None, llama_4_scaling_beta=None)
    require({} if partial else values, partial_rotary_factor=1.0)
    if values["rope_type"] == "proportional":
        raise InvalidArgument(f"config.json has proportional rope, which is not supported in {config.model_type}")
    if values["rope_type"] != "default" and values.get("factor") is None:
        raise InvalidArgument(f"config.json has a rope scaling, {values['rope_type']}, with no factor")
    given = {name: value for name, value in values.items() if value is not None}
    if values["rope_type"] == "linear":
        given.setdefault(ORIGINAL_CONTEXT, config.max_position_embeddings)
    elif values["rope_type"] == "dynamic":  # which in transformers ignores that key
        given[ORIGINAL_CONTEXT] = config.max_position_embeddings
    return given | {"theta": values["rope_theta"], "kind": values["rope_type"]}


def read_common(config: Any) -> Fields:
    """Returns the fields that every family but GPT-2 spells alike."""
    bias = getattr(config, "attention_bias", False)
    return {
        "kv_heads": config.num_key_value_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "norm_epsilon": config.rms_norm_eps,
        "qkv_bias": bias,
        "out_bias": bias,
    }


def read_dense(config: Any, partial_rope: bool = False) -> Fields:
    """Returns the fields of a decoder like Llama's, with a gated MLP and one rope."""
    size = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
    config.standardize_rope_params()  # as transformers' model does, for a top-level `ORIGINAL_CONTEXT`
    rope = read_rope(config, config.rope_parameters, partial_rope)
    return read_common(config) | {"mlp_size": size, "activation": config.hidden_act, "rope": rope}


def read_windowed(config: Any) -> Fields:
    """Returns the fields of a decoder whose sliding window, if it has one, is on every layer."""
    types = ["sliding_attention"] * config.num_hidden_layers if config.sliding_window is not None else []
    return read_dense(config) | {"window": config.sliding_window, "layer_types": types}


def read_experts(config: Any, size: int) -> Fields:
    return {"count": config.num_experts, "active": config.num_experts_per_tok, "size": size}
