"""Gathers `Options`. A flag or keyword beats a `JAXSERVE_*` variable, which beats the config file."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import Field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

import msgspec

from jaxserve.config.options import NEEDLESS_SWITCHES, SERVE_ONLY, NamedPaths, Options, Words, flag
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import parse_number, plain_name, read_text

logger = logging.getLogger(__name__)

_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
# vLLM's words for some values.
_SYNONYMS = {"dtype": {"float": "float32", "half": "float16"}, "kv_cache_dtype": {"fp8_e4m3": "fp8"}}


class Spelling(NamedTuple):
    option: Field[Any]
    negated: bool = False


def spellings(option: Field[Any]) -> dict[str, Spelling]:
    """Returns every name that an option goes by, its own first."""
    names = {name: Spelling(option) for name in (option.name, *option.metadata["aliases"])}
    if is_switch(option):
        names[f"enable_{option.name}"] = Spelling(option)
        names |= {f"no_{name}": Spelling(option, negated=True) for name in names}
    return names


def is_switch(option: Field[Any]) -> bool:
    return option.type in (bool, bool | None)


def choices(option: Field[Any]) -> tuple[str, ...]:
    return get_args(option.type) if get_origin(option.type) is Literal else ()


_SPELLINGS = {name: spelling for option in fields(Options) for name, spelling in spellings(option).items()}


def load_options(given: Mapping[str, Any], *, serving: bool = False, base: Options | None = None) -> Options:
    """Reads options from `given`, which may name a `config` file, and from the environment. `base` has defaults."""
    given = {name: value for name, value in given.items() if value is not None}
    config = given.pop("config", None) or os.environ.get("JAXSERVE_CONFIG")
    variables = {name: os.environ.get(f"JAXSERVE_{name.upper()}") or None for name in _SPELLINGS}
    if (variables["port"] or "").startswith("tcp://"):  # Kubernetes sets this for a Service named jaxserve
        del variables["port"]
    explicit = _parse(given, flag)
    if not serving and (
        misplaced := [name for name in explicit if _SPELLINGS[name].option.metadata["group"] in SERVE_ONLY]
    ):
        raise InvalidArgument(f"{misplaced[0]} is an option of `jaxserve serve` only")
    stored = {}
    if config:
        stored = _parse(_read_config(Path(config)), lambda name: f"{name} in {config}")
    return replace(base or Options(), **stored | _parse(variables, lambda name: f"JAXSERVE_{name.upper()}") | explicit)


def with_values(options: Options, values: Mapping[str, Any], source: str) -> Options:
    return replace(options, **_parse(values, lambda name: f"{name} in {source}"))


def _parse(values: Mapping[str, Any], label: Callable[[str], str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for name, value in values.items():
        if plain_name(name) in NEEDLESS_SWITCHES:
            continue
        if (spelling := _SPELLINGS.get(plain_name(name))) is None:
            near = get_close_matches(plain_name(name), _SPELLINGS, n=1)
            raise InvalidArgument(f"unknown option {label(name)}" + (f"; did you mean {near[0]}?" if near else ""))
        if value is None:
            continue
        value = _convert(spelling, value, label(name))
        if parsed.setdefault(spelling.option.name, value) != value:
            raise InvalidArgument(f"{label(name)} contradicts another spelling of the same option; keep one")
    return parsed


def _convert(spelling: Spelling, value: Any, label: str) -> Any:
    option = spelling.option
    if option.type is Words:
        return _words(value, label)
    if option.type is NamedPaths:
        return _named_paths(value, label)
    # Everything goes through text, so that a Path, a dtype, a NumPy number and a quoted number all read as meant.
    text = value.__name__ if isinstance(value, type) else str(value)
    word = text.strip().lower()
    if is_switch(option):
        if word not in _TRUTH:
            raise InvalidArgument(f"{label} must be true or false, not {brief(value, 40)!r}")
        return _TRUTH[word] != spelling.negated
    if allowed := choices(option):
        word = _SYNONYMS.get(option.name, {}).get(word, word)
        if (option.name, word) == ("dtype", "float16"):
            logger.warning("%s asks for float16; bfloat16 is used, which is as small and does not overflow", label)
            word = "bfloat16"
        if word not in allowed:
            raise InvalidArgument(f"{label} must be one of {', '.join(allowed)}, not {brief(value, 40)!r}")
        return word
    try:
        if kind := _number_kind(option):
            return msgspec.convert(parse_number(text, kind), option.type)
        return msgspec.convert(value if isinstance(value, list | dict) else text, option.type)
    except (ValueError, msgspec.ValidationError) as error:
        reason = str(error).replace(" | null", "").replace("`", "").lower()
        raise InvalidArgument(f"{label} cannot be {brief(value, 40)!r}: {reason}") from None


def _words(value: Any, label: str) -> Words:
    texts = value if isinstance(value, list | tuple) else [value]
    return tuple(check_key(label, key) for text in texts or [""] for key in str(text).split(","))


def _named_paths(value: Any, label: str) -> NamedPaths:
    """Takes a mapping, a list of entries, or entries in one text with commas or spaces between them."""
    if isinstance(value, str):
        value = [value] if value.lstrip().startswith("{") else re.split(r"[,\s]+(?=[^,\s=]+=)", value.strip())
    if not isinstance(value, Mapping | list | tuple):
        raise InvalidArgument(f"{label} must be a list of NAME=PATH, or a mapping of names to paths")
    paths: dict[str, str] = {}
    for entry in value.items() if isinstance(value, Mapping) else value:
        name, path = _named_path(entry, label)
        if paths.setdefault(name, path) != path:
            raise InvalidArgument(f"{label} gives the name {brief(name, 60)!r} to two adapters; rename one")
    return tuple(paths.items())


def _named_path(entry: Any, label: str) -> tuple[str, str]:
    """Takes NAME=PATH, a pair, or vLLM's JSON object with a `name` and a `path`."""
    parsed = entry
    if isinstance(entry, str):
        try:
            parsed = json.loads(entry) if entry.lstrip().startswith("{") else entry.split("=", 1)
        except (ValueError, RecursionError):
            parsed = None
    match parsed:
        case {"name": str(name), "path": str() | os.PathLike() as path} | [str(name), str() | os.PathLike() as path]:
            if name and path:
                return name, os.fspath(path)
    raise InvalidArgument(f"{label} takes NAME=PATH, not {brief(entry, 80)!r}")


def check_key(label: str, key: str) -> str:
    """Returns the key. An empty one, which a mistyped shell variable gives, is refused. No error quotes a key."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise InvalidArgument(f"{label} must be ASCII letters, digits or punctuation, with no spaces, and not empty")
    return key


def _number_kind(option: Field[Any]) -> type | None:
    described = msgspec.inspect.type_info(option.type)
    kinds = {msgspec.inspect.IntType: int, msgspec.inspect.FloatType: float}
    return kinds.get(type(getattr(described, "types", [described])[0]))


def _read_config(path: Path) -> dict[str, Any]:
    """Returns the file's options by name. Sections, such as `[serve]`, only group them."""
    import yaml  # it is slow to import, and `--help` needs this module

    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml"):
        raise InvalidArgument(f"the config file {path} must end in .toml, .yaml or .yml")
    try:
        content = tomllib.loads(read_text(path)) if suffix == ".toml" else _read_yaml(read_text(path))
    except (tomllib.TOMLDecodeError, yaml.YAMLError, RecursionError) as error:
        raise InvalidArgument(f"cannot parse {path}: {brief(error)}") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold options by name, such as `max-num-seqs: 8`")
    flat: dict[str, Any] = {}
    for key, value in content.items():
        is_section = isinstance(value, dict) and plain_name(key) != "lora_modules"
        for name, entry in value.items() if is_section else [(key, value)]:
            if flat.setdefault(name, entry) != entry:
                raise InvalidArgument(f"{path} sets {name} twice; keep one")
    return flat


def _read_yaml(text: str) -> Any:
    """Scalars stay text, so that YAML 1.1 does not turn `off` into False or a revision `0123` into 83."""
    import yaml

    def build(node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            names = [str(key.value) for key, _ in node.value]
            if twice := [name for name in names if names.count(name) > 1]:
                raise yaml.YAMLError(f"{twice[0]} is set twice; keep one")
            return {name: build(value) for name, (_, value) in zip(names, node.value, strict=True)}
        if isinstance(node, yaml.SequenceNode):
            return [build(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    root = yaml.compose(text, yaml.SafeLoader)
    return {} if root is None else build(root)
