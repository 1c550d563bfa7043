"""Reads a published checkpoint's `quantization_config`."""

from typing import Any, NoReturn

from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.model_spec import Scheme


def published_scheme(config: Any) -> Scheme:
    """Ours that keeps its weights. Stored scales of activations and of KV are not used, since we measure each token."""
    if config is None:
        return "none"
    method = config.get("quant_method") if isinstance(config, dict) else None
    if method == "fp8":
        if config.get("fmt", "e4m3") != "e4m3":
            _refuse(f"fp8 in the format {config['fmt']}")
        _check_block(config.get("weight_block_size"))
        return "fp8"
    if method != "compressed-tensors":
        _refuse(f"quant_method {method}")
    if (form := config.get("format")) not in ("int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the format {form}")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("compressed-tensors with a transform_config or a sparsity_config")
    schemes = {_of_group(group) for group in (config.get("config_groups") or {}).values()}
    if len(schemes) != 1:
        _refuse(f"compressed-tensors with {len(schemes)} schemes in its config_groups")
    return schemes.pop()


def _of_group(group: dict[str, Any]) -> Scheme:
    weights = group.get("weights") or {}
    kind, bits, strategy = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
    if bits != 8 or kind not in ("int", "float") or strategy not in ("tensor", "channel", "block"):
        _refuse(f"compressed-tensors with {bits}-bit {kind} weights, scaled by {strategy}")
    if not weights.get("symmetric", True):
        _refuse("compressed-tensors with asymmetric weights")
    _check_block(weights.get("block_structure"))
    return "fp8" if kind == "float" else "w8a8" if group.get("input_activations") else "int8"


def _check_block(sides: list[int] | None) -> None:
    if not all(isinstance(side, int) and side.bit_count() == 1 for side in sides or ()):
        _refuse(f"for blocks of {sides}")


def _refuse(what: str) -> NoReturn:
    raise InvalidArgument(
        f"the quantization_config is {brief(what, 120)}, which is not supported; use an FP8 or a compressed-tensors "
        "W8A8 checkpoint, or the unquantized one with --quantization"
    )
