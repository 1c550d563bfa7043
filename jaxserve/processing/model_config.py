"""Reads a model's config.json, and describes the model and its draft model or head from it. It reads no weights."""

import os
from dataclasses import replace
from typing import Any

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.families.heads import describe_eagle3, describe_mtp, eagle3_layer_config, is_eagle3
from jaxserve.families.quantization import MODELOPT_CONFIG, with_modelopt
from jaxserve.families.registry import check_model_type, describe_model, for_transformers
from jaxserve.hub.repository import Repository
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_json_object, user_path

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing


def read_spec(name: str, options: Options) -> ModelSpec:
    """Describes a model as the server would, from its id, its folder or its config.json alone."""
    stored, repository = _find_config(name, options)
    return describe_checkpoint(_config_of(stored, name), repository)


def read_drafters(options: Options, target: ModelSpec) -> list[ModelSpec]:
    """Describes the draft model or head that the options ask for, if any, as `read_spec` does the model."""
    if options.mtp:
        stored, repository = _find_config(options.model, options)
        return [describe_prediction_layer(_config_of(stored, options.model), repository, target)]
    return [describe_draft(*_find_config(options.draft_model, options), target)] if options.draft_model else []


def read_config(repository: Repository) -> Any:
    """Returns transformers' config object, for a family that jaxserve serves."""
    return _config_of(stored_config(repository), repository.base.name)


def any_config(stored: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the text model's values, under transformers' common names too, even for a family that jaxserve lacks."""
    from transformers import CONFIG_MAPPING

    if str(stored.get("model_type")) not in CONFIG_MAPPING:
        return any_config(nested, name) if isinstance(nested := stored.get("text_config"), dict) else stored
    config = _complete(stored, name).get_text_config()
    return config.to_dict() | {common: getattr(config, common, None) for common in config.attribute_map}


def describe_checkpoint(config: Any, repository: Repository | None) -> ModelSpec:
    """A converted checkpoint's manifest overrides the config where they differ."""
    spec = describe_model(config)
    manifest = repository.base.manifest if repository else None
    if manifest is None:
        return spec
    spec = replace(spec, headless=spec.headless or (manifest.tied_head and not spec.tied_head))
    return replace(spec, quantization=manifest.quantization, scaling=manifest.scaling, tied_head=manifest.tied_head)


def describe_draft(stored: dict[str, Any], repository: Repository | None, target: ModelSpec) -> ModelSpec:
    """Describes an EAGLE-3 head or a draft model."""
    name = repository.name if repository else "the draft model"
    try:
        if is_eagle3(stored):
            return describe_eagle3(stored, describe_model(_complete(eagle3_layer_config(stored), name)), target)
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot use {name} as an EAGLE-3 head: {error}") from None
    return describe_checkpoint(_config_of(stored, name), repository)


def describe_prediction_layer(config: Any, repository: Repository | None, target: ModelSpec) -> ModelSpec:
    """Describes the draft head of `--speculative mtp`."""
    spec = describe_mtp(config, target)
    if not (repository and (manifest := repository.base.manifest)):
        return spec
    if manifest.mtp_scaling is None:
        remedy = "convert a checkpoint that has them"
        raise InvalidArgument(f"--speculative mtp needs prediction layers, and {repository.name} has none; {remedy}")
    return replace(spec, scaling=manifest.mtp_scaling)


def stored_config(repository: Repository) -> dict[str, Any]:
    base = repository.base
    if not (base.folder / "config.json").exists():
        raise InvalidArgument(f"{base.name} has no config.json; give a Hugging Face model's folder or id")
    stored = read_json_object(base.folder / "config.json")
    if (base.folder / MODELOPT_CONFIG).exists():
        stored = with_modelopt(stored, read_json_object(base.folder / MODELOPT_CONFIG))
    return stored


def _find_config(name: str, options: Options) -> tuple[dict[str, Any], Repository | None]:
    if (file := user_path(name)).is_file():
        return read_json_object(file), None
    repository = Repository(name, options.revision if name == options.model else None, options.download_dir)
    return stored_config(repository), repository


def _config_of(stored: dict[str, Any], name: str) -> Any:
    check_model_type(stored.get("model_type"))
    return _complete(stored, name)


def _complete(stored: dict[str, Any], name: str) -> Any:
    from transformers import AutoConfig

    try:  # transformers knows each family's defaults, and every spelling of rope's values
        return AutoConfig.for_model(**for_transformers(stored))
    except Exception as error:
        raise InvalidArgument(f"cannot use the config.json of {name}: {brief(error)}") from None
