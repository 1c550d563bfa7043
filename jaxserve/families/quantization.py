"""Reads how a published checkpoint says that it is quantized."""

from typing import Any, NamedTuple, NoReturn

from jaxserve.config.model import LARGEST_BLOCK, Scaling, Scheme
from jaxserve.utils.errors import InvalidArgument, brief

MODELOPT_CONFIG = "hf_quant_config.json"


class Quantization(NamedTuple):
    """Names the scheme that keeps a checkpoint's weights as they are stored."""

    scheme: Scheme
    scaling: Scaling = Scaling()


# Block scales leave activations unrounded, so they also serve FP8 weights whose activations we cannot round as stored.
FP8_WEIGHTS = Quantization("fp8", Scaling(block=LARGEST_BLOCK))
MODELOPT = {
    None: Quantization("none"),  # only the KV was calibrated
    "FP8": Quantization("fp8", Scaling(static_activations=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization("fp8"),
    "FP8_PB_WO": FP8_WEIGHTS,
}


def with_modelopt(config: dict[str, Any], modelopt: dict[str, Any]) -> dict[str, Any]:
    """Returns a config.json with the content of `MODELOPT_CONFIG` in it, unless it names another method."""
    own = config.get("quantization_config")
    if isinstance(own, dict) and not str(own.get("quant_method", "modelopt")).startswith("modelopt"):
        return config
    values = modelopt.get("quantization", modelopt)
    if not isinstance(values, dict) or not values.keys() & {"quant_algo", "kv_cache_quant_algo"}:
        raise InvalidArgument(f"{MODELOPT_CONFIG} has no quant_algo")
    return config | {"quantization_config": {"quant_method": "modelopt", "quant_algo": values.get("quant_algo")}}


def _refuse(what: str) -> NoReturn:
    raise InvalidArgument(
        f"the quantization_config is {brief(what, 120)}, which is not supported; use an FP8 or a compressed-tensors "
        "W8A8 checkpoint, or the unquantized one with --quantization"
    )


def published_quantization(config: Any) -> Quantization:
    """Returns our scheme that keeps the stored weights, given a `quantization_config` or None."""
    if config is None:
        return Quantization("none")
    try:
        if "quant_algo" in config:
            return _modelopt(config["quant_algo"])
        if (method := config.get("quant_method")) == "fp8":
            return _fp8(config)
        if method == "compressed-tensors":
            return _compressed_tensors(config)
    except (AttributeError, TypeError) as error:
        raise InvalidArgument(f"the quantization_config is malformed ({brief(error)})") from None
    _refuse(f"quant_method {method}")


def _modelopt(algorithm: str | None) -> Quantization:
    if algorithm not in MODELOPT:
        _refuse(f"ModelOpt's {algorithm}, from {MODELOPT_CONFIG} or config.json")
    return MODELOPT[algorithm]


def _fp8(config: dict[str, Any]) -> Quantization:
    for key, usual in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
        if config.get(key, usual) != usual:
            _refuse(f"fp8 with the {key} {config[key]}")
    if block := _block(config.get("weight_block_size")):
        return Quantization("fp8", Scaling(block=block))
    return Quantization("fp8", Scaling(static_activations=config.get("activation_scheme") == "static"))


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    if (form := config.get("format")) not in ("int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the format {form}")
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("compressed-tensors with a transform_config or a sparsity_config")
    schemes = {_read_group(group) for group in (config.get("config_groups") or {}).values()}
    if len(schemes) != 1:
        _refuse(f"compressed-tensors with {len(schemes)} schemes in its config_groups")
    return schemes.pop()


def _read_group(group: dict[str, Any]) -> Quantization:
    weights = group.get("weights") or {}
    inputs = group.get("input_activations") or {}
    kind, bits, strategy = weights.get("type"), weights.get("num_bits"), weights.get("strategy")
    if bits != 8 or kind not in ("int", "float") or strategy not in ("tensor", "channel", "block"):
        _refuse(f"compressed-tensors with {bits}-bit {kind} weights, scaled by {strategy}")
    if not weights.get("symmetric", True):
        _refuse("compressed-tensors with asymmetric weights")
    if block := _block(weights.get("block_structure")):
        return Quantization("fp8" if kind == "float" else "int8", Scaling(block=block))
    rounds_as_we_do = (
        inputs.get("num_bits") == 8
        and inputs.get("type", kind) == kind
        and inputs.get("symmetric", True)
        and inputs.get("strategy") in (None, "tensor", "token")
    )
    if not rounds_as_we_do:
        return FP8_WEIGHTS if kind == "float" else Quantization("int8")
    return Quantization("fp8" if kind == "float" else "w8a8", Scaling(static_activations=not inputs.get("dynamic")))


def _block(sides: list[int] | None) -> int | None:
    """Returns how many inputs share a scale, given the outputs and inputs of a block."""
    if not sides:
        return None
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 and side.bit_count() == 1 for side in sides):
        _refuse(f"for blocks of {sides}")
    return min(sides[1], LARGEST_BLOCK)
