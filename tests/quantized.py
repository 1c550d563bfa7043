"""Quantized checkpoints in each published layout, with the float32 weights that they stand for."""

import json
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

FP8 = jnp.float8_e4m3fn


def compressed(kind, strategy="channel", inputs=None, **more):
    group = {"weights": {"type": kind, "num_bits": 8, "strategy": strategy} | more, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "config_groups": {"group_0": group}}


class Layout(NamedTuple):
    config: dict  # a `quantization_config`, or with "quantization" in it an `hf_quant_config.json`
    block: tuple[int, int] | None = None  # outputs and inputs that share a scale, if not all do
    scale: str = "weight_scale"
    input_scale: float | None = None
    dtype: type = FP8


def modelopt(algorithm):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}}


ROW, BY_TOKEN = (1, 1024), {"num_bits": 8, "dynamic": True, "strategy": "token"}
LAYOUTS = {
    "fp8_by_block": Layout({"quant_method": "fp8", "weight_block_size": [32, 16]}, (32, 16), "weight_scale_inv"),
    "fp8_by_tensor": Layout({"quant_method": "fp8", "activation_scheme": "static"}, input_scale=0.05),
    "compressed_blocks": Layout(compressed("float", "block", block_structure=[32, 32]), (32, 32)),  # some cut short
    "compressed_fp8": Layout(compressed("float", inputs=BY_TOKEN), ROW),
    "compressed_fp8_weights": Layout(compressed("float"), ROW),
    "compressed_w8a8": Layout(compressed("int", inputs=BY_TOKEN), ROW, dtype=np.int8),
    "modelopt_fp8": Layout(modelopt("FP8"), input_scale=0.05),
    "modelopt_blocks": Layout(modelopt("FP8_PB_WO"), (16, 16)),
}


def quantize(weights, layout, skipped="^$"):
    """Returns the tensors to store, and the same multiplied out. Projections that match `skipped` stay as they are."""
    random, stored, wide = np.random.default_rng(0), dict(weights), dict(weights)
    for key, weight in weights.items():
        if not key.endswith("_proj.weight") or re.search(skipped, key):
            continue
        block = layout.block or weight.shape
        counts = [-(-size // side) for size, side in zip(weight.shape, block, strict=True)]
        scale = (random.uniform(1, 3, counts) * np.abs(weight).max() / 127).astype("f")
        each = np.kron(scale, np.ones(block, "f"))[: len(weight), : weight.shape[1]]
        stored[key] = (weight / each).astype(layout.dtype)
        wide[key] = stored[key].astype("f") * each
        if layout.block and "quantization" in layout.config:
            scale = scale[:, None, :, None]
        stored[key.removesuffix("weight") + layout.scale] = scale if layout.block else scale.reshape(())
        if layout.input_scale:
            stored[key.removesuffix("weight") + "input_scale"] = np.array(layout.input_scale, "f")
    return stored, wide


def write(folder, config, stored, layout):
    folder.mkdir(exist_ok=True)
    if "quantization" in layout.config:
        (folder / "hf_quant_config.json").write_text(json.dumps(layout.config))
    else:
        config = config | {"quantization_config": layout.config}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(stored, folder / "model.safetensors")
    return folder
