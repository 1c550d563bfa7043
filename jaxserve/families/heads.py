"""Reads draft heads: a checkpoint's own multi-token prediction (MTP) layer, and EAGLE-3 checkpoints.

EAGLE-3 is published in two layouts. SafeAILab's and SpecForge's config is a Llama's with a few more keys, and the
speculators library nests that config in one of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from jaxserve.config.model import DraftHead, ModelSpec
from jaxserve.families.base import WeightNames
from jaxserve.families.registry import FAMILIES
from jaxserve.utils.errors import InvalidArgument, brief

LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def describe_mtp(config: Any, target: ModelSpec) -> ModelSpec:
    """Returns the spec of a model's first prediction layer, which then makes all the drafts."""
    needs = "--speculative mtp needs prediction layers"
    if (mtp := FAMILIES[target.family].mtp) is None:
        raise InvalidArgument(f"{needs}, which {target.family} models lack; use an EAGLE-3 checkpoint, or ngram")
    if not getattr(config.get_text_config(), mtp.count_key, 1):
        raise InvalidArgument(f"{needs}, and the {mtp.count_key} of config.json says that there are none")
    layer = mtp.prefix.format(layers=target.layers) + mtp.layer
    return replace(
        target,
        layers=1,
        layer_types=(),
        delta=None,
        experts=target.experts and replace(target.experts, dense_layers=()),
        scaling=replace(target.scaling, unquantized=(), int8_layers=()),
        draft_head=DraftHead(form="mtp", stored_layer=layer, feeds_normed=True),
    )


def is_eagle3(stored: Mapping[str, Any]) -> bool:
    """Says whether a config.json is an EAGLE-3 head's. SafeAILab's can be told only by its draft vocabulary."""
    if (kind := stored.get("speculators_model_type", "eagle3")) != "eagle3":
        raise InvalidArgument(f"its speculators_model_type is {brief(kind, 40)}, and only eagle3 is supported")
    named = "eagle3" in str(stored.get("architectures")).lower()
    return named or "speculators_model_type" in stored or "draft_vocab_size" in stored


def eagle3_layer_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config of a plain model that has the head's layer."""
    if "speculators_model_type" not in stored:
        return {**stored, "model_type": "llama", "architectures": None}
    nested = stored.get("transformer_layer_config")
    if not isinstance(nested, dict) or nested.get("model_type", "qwen3") not in ("llama", "qwen3"):
        raise InvalidArgument("its transformer_layer_config must have a model_type of llama or qwen3")
    return {"model_type": "qwen3"} | nested | {"quantization_config": stored.get("quantization_config")}


def describe_eagle3(stored: Mapping[str, Any], layer: ModelSpec, target: ModelSpec) -> ModelSpec:
    """Returns the head's spec, given that of `eagle3_layer_config`. Its tensors decide which tables it shares."""
    nested = found if isinstance(found := stored.get("eagle_config"), dict) else {}
    values = {**stored, **nested}
    width = values.get("target_hidden_size") or layer.hidden_size
    if (width, layer.vocab_size) != (target.hidden_size, target.vocab_size):
        raise InvalidArgument(
            f"it is for a model with a hidden size of {brief(width, 20)} and {layer.vocab_size} tokens, and this one "
            f"has {target.hidden_size} and {target.vocab_size}"
        )
    if layer.layers != 1:
        raise InvalidArgument(f"its num_hidden_layers is {layer.layers}, and only 1 is supported")
    if values.get("use_aux_hidden_state") is False:
        raise InvalidArgument("its use_aux_hidden_state is false, which is not supported")
    each = bool(values.get("fc_norm") or values.get("use_aux_norm"))
    if each and values.get("norm_before_fc"):
        raise InvalidArgument("it sets both fc_norm and norm_before_fc")
    outputs = values.get("draft_vocab_size") or layer.vocab_size
    fields = {
        "form": "eagle3",
        "stored_layer": "midlayer.",
        "taps": _taps(stored, nested, target.layers),
        "feature_norm": "each" if each else "whole" if values.get("norm_before_fc") else "none",
        "norm_before_residual": bool(values.get("norm_before_residual")),
        "feeds_normed": bool(values.get("norm_output")),
        "own_embedding": "speculators_model_type" in stored or width != layer.hidden_size,
        "outputs": outputs,
        "mapped": outputs != layer.vocab_size,
    }
    try:
        return replace(layer, draft_head=msgspec.convert(fields, DraftHead))
    except msgspec.ValidationError:
        raise InvalidArgument(f"its draft_vocab_size is {brief(outputs, 20)}") from None


def _taps(stored: Mapping[str, Any], nested: Mapping[str, Any], layers: int) -> list[int]:
    """SpecForge's `eagle_config` names the layers whose outputs are read, and speculators those whose inputs are."""
    ids = nested.get(LAYER_IDS) or stored.get(LAYER_IDS) or [2, layers // 2, layers - 3]
    if isinstance(ids, list) and all(isinstance(id, int) for id in ids):
        taps = sorted({id + bool(nested.get(LAYER_IDS)) for id in ids})
        if len(taps) == len(ids) and taps[0] >= 0 and taps[-1] <= layers:
            return taps
    raise InvalidArgument(f"its {LAYER_IDS} are {brief(str(ids), 60)}, which are not distinct layers of {layers}")


def mtp_prefix(spec: ModelSpec) -> str:
    """Returns what the stored names of all of a prediction layer's tensors start with."""
    mtp = FAMILIES[spec.family].mtp
    assert mtp and spec.draft_head
    return spec.draft_head.stored_layer.removesuffix(mtp.layer)


def head_names(spec: ModelSpec) -> WeightNames:
    """Returns the stored names of the modules of `models/draft_head.py`."""
    head = spec.draft_head
    assert head
    family = FAMILIES[spec.family]
    layer = head.stored_layer
    if head.form == "eagle3":
        stem = {"tokens": "embed_tokens", "head": "lm_head", "offsets": "d2t", "norm": "norm", "projection": "fc"}
        stem["state_norm"] = f"{layer}hidden_norm"
        each = " + ".join(f"fc_norm.{number}" for number in range(len(head.taps)))
        stem["feature_norm"] = f"input_norm | {each} | aux_norm_low + aux_norm_mid + aux_norm_high"
    else:
        assert family.mtp
        stem = {module: mtp_prefix(spec) + stored for module, stored in family.mtp.stem.items()}
    return family.names._replace(stem=stem, only_layer=layer)
