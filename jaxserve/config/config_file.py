"""Reads `--config FILE`."""

import tomllib
from pathlib import Path
from typing import Any

import yaml

from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_text


def read_config(path: Path) -> dict[str, Any]:
    """Returns the file's options by name. Sections, such as `[serve]`, only group them."""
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
        for name, entry in value.items() if isinstance(value, dict) else [(key, value)]:
            if flat.setdefault(name, entry) != entry:
                raise InvalidArgument(f"{path} sets {name} twice; keep one")
    return flat


def _read_yaml(text: str) -> Any:
    """Scalars stay text, so that YAML 1.1 does not turn `off` into False or a revision `0123` into 83."""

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
