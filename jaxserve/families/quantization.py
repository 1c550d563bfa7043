"""Reads how a published checkpoint says that it is quantized."""

import re
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from jaxserve.config.model import FOUR_BITS, LARGEST_BLOCK, Packing, ScaleType, Scaling, Scheme
from jaxserve.families.base import WeightNames, list_spellings
from jaxserve.families.skipped import skipped_by
from jaxserve.utils.errors import InvalidArgument, brief

MODELOPT_CONFIG = "hf_quant_config.json"
# Of the tensors that are otherwise refused by their names, those that each 4-bit format accounts for.
PACKED_PARTS: dict[Packing | None, tuple[str, ...]] = {
    "awq": (".qweight",),
    "gptq": (".qweight",),
    "gptq_v2": (".qweight",),
    "compressed-tensors": (".weight_packed", ".weight_g_idx", ".weight_global_scale"),
    "modelopt": (".weight_scale_2",),
}


class Quantization(NamedTuple):
    """Names the scheme that keeps a checkpoint's weights as they are stored."""

    scheme: Scheme
    scaling: Scaling = Scaling()
    activation_order: bool = False


# Block scales leave activations unrounded, so they also serve FP8 weights whose activations we cannot round as stored.
FP8_WEIGHTS = Quantization("fp8", Scaling(block=LARGEST_BLOCK))
MXFP4 = Quantization("mxfp4", Scaling(block=32, scale_dtype="uint8", packing="mxfp4"))
NVFP4 = Quantization("nvfp4", Scaling(block=16, scale_dtype="float8_e4m3fn", packing="modelopt"))
MODELOPT = {
    None: Quantization("none"),  # only the KV was calibrated
    "FP8": Quantization("fp8", Scaling(static_activations=True)),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization("fp8"),
    "FP8_PB_WO": FP8_WEIGHTS,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
COMPRESSED_FLOATS = {"mxfp4-pack-quantized": MXFP4, "nvfp4-pack-quantized": NVFP4}


def with_modelopt(config: dict[str, Any], modelopt: dict[str, Any]) -> dict[str, Any]:
    """Returns a config.json with the content of `MODELOPT_CONFIG` in it, unless it names another method."""
    own = config.get("quantization_config")
    if isinstance(own, dict) and not str(own.get("quant_method", "modelopt")).startswith("modelopt"):
        return config
    values = modelopt.get("quantization", modelopt)
    if not isinstance(values, dict) or not values.keys() & {"quant_algo", "kv_cache_quant_algo"}:
        raise InvalidArgument(f"{MODELOPT_CONFIG} has no quant_algo")
    kept = {key: values.get(key) for key in ("quant_algo", "group_size", "exclude_modules")}
    return config | {"quantization_config": {"quant_method": "modelopt"} | kept}


def _refuse(what: str) -> NoReturn:
    raise InvalidArgument(
        f"the quantization_config is {brief(what, 120)}, which is not supported; use a checkpoint in FP8, W8A8, "
        "W4A16, 4-bit AWQ or GPTQ, MXFP4 or NVFP4, or the unquantized one with --quantization"
    )


def _require(method: str, config: dict[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuses a config that gives one of these keys another value. Names may be in either case."""
    for key, values in allowed.items():
        value = config.get(key)
        if value and (value.lower() if isinstance(value, str) else value) not in values:
            _refuse(f"{method} with the {key} {value}")


def published_quantization(config: Any, names: WeightNames, layers: int) -> Quantization:
    """Returns our scheme that keeps the stored weights, given a `quantization_config` or None."""
    if config is None:
        return Quantization("none")
    try:
        found = _read_method(config)
        return _with_modules(found, config, names, layers) if found.scheme in FOUR_BITS else found
    except (AttributeError, TypeError, re.error) as error:
        raise InvalidArgument(f"the quantization_config is malformed ({brief(error)})") from None


def _read_method(config: dict[str, Any]) -> Quantization:
    if "quant_algo" in config:
        return _modelopt(config)
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
    if (method := config.get("quant_method")) == "mxfp4":
        return MXFP4
    if method not in readers:
        _refuse(f"quant_method {method}")
    return readers[method](config)


def _with_modules(found: Quantization, config: dict[str, Any], names: WeightNames, layers: int) -> Quantization:
    """Adds what the config says of each module, so that a model has its true size before any tensor is seen."""
    is_skipped = skipped_by(config)
    parts = {
        module: list_spellings(stored.replace("*", "0"))[0]
        for module, stored in names.layer.items()
        if not module.endswith("norm")
    }
    unquantized = tuple(
        (layer, module)
        for layer in range(layers)
        for module in parts
        if any(is_skipped(f"{names.layers}.{layer}.{part}") for part in parts[module])
    )
    orders = tuple((module, 1) for module in parts if found.activation_order)
    return found._replace(scaling=replace(found.scaling, unquantized=unquantized, input_orders=orders))


def _modelopt(config: dict[str, Any]) -> Quantization:
    if (algorithm := config["quant_algo"]) not in MODELOPT:
        _refuse(f"ModelOpt's {algorithm}, from {MODELOPT_CONFIG} or config.json")
    if MODELOPT[algorithm] == NVFP4:
        _require(f"ModelOpt's {algorithm}", config, group_size=(NVFP4.scaling.block,))
    return MODELOPT[algorithm]


def _awq(config: dict[str, Any]) -> Quantization:
    gemm = ("gemm",)  # the other versions lay their words out for one kernel
    _require("AWQ", config, bits=(4,), w_bit=(4,), version=gemm, format=gemm, checkpoint_format=gemm)
    if str(config.get("backend")).lower() == "llm-awq":
        _refuse("AWQ with the backend llm-awq")
    group = config.get("group_size", config.get("q_group_size", 128))
    return _int4("awq", group, zero_points=bool(config.get("zero_point", True)))


def _gptq(config: dict[str, Any]) -> Quantization:
    versions = "gptq", "gptq_v2"
    _require("GPTQ", config, bits=(4,), checkpoint_format=versions, format=versions)
    _require("GPTQ", config, pack_dtype=("int32", "torch.int32"), is_marlin_format=(), rotation=(), adapter=())
    group = config.get("group_size", 128)
    for overrides in (config.get("dynamic") or {}).values():
        if isinstance(overrides, dict):
            _require("GPTQ whose `dynamic` has modules", overrides, bits=(4,), group_size=(group,), adapter=())
    version = (config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    found = _int4("gptq_v2" if version == "gptq_v2" else "gptq", group, zero_points=not config.get("sym", True))
    return found._replace(activation_order=bool(config.get("desc_act")) and not config.get("static_groups"))


def _int4(packing: Packing, group: Any, *, zero_points: bool) -> Quantization:
    """A `group` of -1 is all of an output's inputs."""
    if group != -1 and (not isinstance(group, int) or group <= 0 or group % 8):
        _refuse(f"for groups of {group} inputs, and not of a multiple of 8")
    block = None if group == -1 else group
    usual: ScaleType = "bfloat16" if packing == "compressed-tensors" else "float16"  # until the tensors are seen
    return Quantization("int4", Scaling(block=block, packing=packing, scale_dtype=usual, zero_points=zero_points))


def _fp8(config: dict[str, Any]) -> Quantization:
    for key, usual in ("fmt", "e4m3"), ("expert_dtype", "fp8"):
        if config.get(key, usual) != usual:
            _refuse(f"fp8 with the {key} {config[key]}")
    if block := _block(config.get("weight_block_size")):
        return Quantization("fp8", Scaling(block=block))
    return Quantization("fp8", Scaling(static_activations=config.get("activation_scheme") == "static"))


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("compressed-tensors with a transform_config or a sparsity_config")
    groups = (config.get("config_groups") or {}).values()
    schemes = {_read_group(group, group.get("format") or config.get("format")) for group in groups}
    if len(schemes) != 1:
        _refuse(f"compressed-tensors with {len(schemes)} schemes in its config_groups")
    return schemes.pop()


def _read_packed(weights: dict[str, Any], form: str) -> Quantization:
    """Activations are never rounded beside 4-bit weights, whatever the group says of them."""
    kind = weights.get("type", "int")
    bits = weights.get("num_bits")
    strategy = weights.get("strategy")
    group = -1 if strategy == "channel" else weights.get("group_size")
    symmetric = weights.get("symmetric", True)
    if bits == 4 and strategy in ("group", "tensor_group", "channel"):
        if form == "pack-quantized" and kind == "int" and strategy != "tensor_group":
            found = _int4("compressed-tensors", group, zero_points=not symmetric)
            return found._replace(activation_order=weights.get("actorder") in (True, "group", "dynamic"))
        floats = COMPRESSED_FLOATS.get(form)
        if floats and kind == "float" and symmetric and group == floats.scaling.block:
            return floats._replace(scaling=replace(floats.scaling, packing="compressed-tensors"))
    sides = "" if symmetric else "asymmetric "
    _refuse(f"compressed-tensors in the format {form}, with {sides}{bits}-bit {kind} weights by {strategy} of {group}")


def _read_group(group: dict[str, Any], form: Any) -> Quantization:
    weights = group.get("weights") or {}
    if form == "pack-quantized" or form in COMPRESSED_FLOATS:
        return _read_packed(weights, form)
    if form not in ("int-quantized", "float-quantized", "naive-quantized"):
        _refuse(f"compressed-tensors in the format {form}")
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
