"""Reads which modules a 4-bit checkpoint's config says were left unquantized.

The tensors have the last word. This serves what has only the config: `plan`, `simulate` and dummy weights.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from jaxserve.families.base import WRAPPING

WRAPPERS = "model.", "model.language_model.", "language_model.model."
LISTS = "modules_to_not_convert", "ignore", "exclude_modules"  # AWQ's and MXFP4's, compressed-tensors', ModelOpt's


def skipped_by(config: Mapping[str, Any]) -> Callable[[str], bool]:
    """Returns a test of whether a module, such as `layers.0.mlp.up_proj`, is unquantized."""
    listed = [pattern for key in LISTS for pattern in config.get(key) or ()]
    listed += [f"re:{pattern[2:]}" for pattern in config.get("dynamic") or () if pattern.startswith("-:")]  # GPTQ's
    targets = [one for group in (config.get("config_groups") or {}).values() for one in group.get("targets") or ()]
    targets += [one for block in config.get("modules_in_block_to_quantize") or () for one in block]
    if config.get("quant_method") == "mxfp4":
        targets = ["experts"]
    is_listed = _matcher(listed)
    is_target = _matcher(targets if targets and "Linear" not in targets else ["*"])
    return lambda module: is_listed(module) or not is_target(module)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A pattern is a regular expression after `re:`, or else names some consecutive parts of a path, with wildcards."""
    expressions = [re.compile(pattern[3:]) for pattern in patterns if pattern.startswith("re:")]
    names = {WRAPPING.sub("", pattern).strip(".") for pattern in patterns if not pattern.startswith("re:")}
    wildcards = [name for name in names if "*" in name]

    def matches(module: str) -> bool:
        parts = module.split(".")
        spans = {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}
        return (
            not names.isdisjoint(spans)
            or any(fnmatchcase(f"{module}.", f"{name}.*") or fnmatchcase(module, f"*.{name}") for name in wildcards)
            or any(expression.match(wrapper + module) for expression in expressions for wrapper in WRAPPERS)
        )

    return matches
