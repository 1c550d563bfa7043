"""Writes `data/four-bit`: a tiny checkpoint in each published 4-bit format, packed by that format's own library.

The same library unpacks each matrix again, and transformers computes the expected logprobs from those weights. It needs
torch, and these with `--no-deps`: autoawq, auto-gptq, compressed-tensors and nvidia-modelopt.
"""

import json
import sys
import tempfile
import types
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.four_bit import FOLDER, GPT_OSS, PROMPT, QWEN, SKIPPED, probe


def module_of(name):
    """Imports one module without its packages' `__init__`, which in these libraries needs a GPU or old releases."""
    top, *inner = name.split(".")
    root = Path(sys.modules[top].__path__[0] if top in sys.modules else find_spec(top).submodule_search_locations[0])
    for depth in range(len(inner)):
        package = sys.modules.setdefault(".".join([top, *inner[:depth]]), types.ModuleType(top))
        package.__path__ = [str(root.joinpath(*inner[:depth]))]
    return import_module(name)


def linear(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    return layer


def grid(weight, groups, symmetric=False):
    """Returns float16 scales and whole zero points, `[outputs, groups]`, with room to spare for rounding."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = (torch.stack([end(one, 1) for one in members], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        return (torch.maximum(high, -low) / 7).half().float(), torch.full_like(high, 8)
    scale = ((high.clamp(min=0.1) - low.clamp(max=-0.1)) / 13.9).half().float()
    return scale, (-low.clamp(max=-0.1) / scale).ceil()


def shuffled(groups, name):
    """Matrices with the same inputs share an order, except for the second layer's keys and one expert's gate."""
    own = name.endswith(("1.self_attn.k_proj", "experts.2.gate_proj", "o_proj", "down_proj"))
    seed = list((name if own else name.rpartition(".")[0]).encode())
    return groups[np.random.default_rng(seed).permutation(len(groups))]


def awq(weight, name):
    scale, zero = grid(weight, torch.arange(weight.shape[1]) // 32)
    packer = module_of("awq.modules.linear.gemm").WQLinear_GEMM
    layer = packer.from_linear(linear(weight), 4, 32, scales=scale.T.contiguous(), zeros=zero.T.contiguous())
    unpack = module_of("awq.utils.packing_utils").dequantize_gemm
    return layer.state_dict(), unpack(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T


def gptq(group, symmetric=False, ordered=False, version=1):
    def pack(weight, name):
        outputs, inputs = weight.shape
        layer = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(4, group, inputs, outputs, False)
        groups = shuffled(layer.g_idx, name) if ordered else layer.g_idx
        layer.pack(linear(weight), *grid(weight, groups, symmetric), groups)
        wide = layer(torch.eye(inputs)).T
        tensors = layer.state_dict() | {"scales": layer.scales.half()}
        if version == 2:  # as GPTQModel converts from version 1
            tensors["qzeros"] = tensors["qzeros"] + 0x11111111
        return tensors, wide

    settings = {"bits": 4, "group_size": group, "sym": symmetric, "desc_act": ordered}
    settings |= {"checkpoint_format": "gptq" if version == 1 else "gptq_v2", "dynamic": {f"-:.*{SKIPPED}": {}}}
    return pack, {"quant_method": "gptq"} | settings


def compressed(preset, form, ordered=False):
    from compressed_tensors.compressors.base import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights
    args.group_size = min(args.group_size, 16 if ordered else 32)
    compressor = BaseCompressor.get_value_from_registry(form)

    def pack(weight, name):
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // args.group_size
        groups = shuffled(groups, name) if ordered else groups
        order = groups.argsort(stable=True)
        tensors = {"weight": weight[:, order].bfloat16()}
        by_group = tensors["weight"].unflatten(1, (-1, args.group_size))
        whole = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4" else None
        if preset == "NVFP4":
            tensors |= {"weight_global_scale": whole, "input_global_scale": torch.ones(1)}
        scale, zero = calculate_qparams(by_group.amin(-1), by_group.amax(-1), args, global_scale=whole)
        tensors = compressor.compress(tensors | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        scale = tensors["weight_scale"]
        if form != "pack-quantized":  # whose own `decompress` rounds to bfloat16
            values = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape).float()
            scale = decompress_mx_scale(scale) if preset == "MXFP4" else scale
            return tensors, dequantize(values, scale.float(), args=args, global_scale=whole, dtype=torch.float32)
        wide = compressor.decompress(tensors | {"weight_scale": scale.float()}, scheme)["weight"]
        if ordered:  # as the library saved such weights until it dropped `actorder: group`
            values = unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, order.argsort()]
            tensors |= {"weight_packed": pack_to_int32(values, 4), "weight_g_idx": groups}
        return tensors, wide[:, order.argsort()]

    group = json.loads(json.dumps(scheme.model_dump(), default=str))
    group["weights"]["actorder"] = "group" if ordered else None
    settings = {"format": form, "config_groups": {"group_0": group}, "ignore": ["lm_head", SKIPPED]}
    return pack, {"quant_method": "compressed-tensors"} | settings


def modelopt(weight, name):
    packer = import_module("modelopt.torch.quantization.qtensor.nvfp4_tensor").NVFP4QTensor
    packed, scale, whole = packer.quantize(weight.clone(), 16)
    wide = packed.dequantize(torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
    scales = {"weight_scale": scale, "weight_scale_2": whole, "input_scale": torch.tensor(0.01)}
    return {"weight": packed._quantized_data} | scales, wide


def random_weights(config):
    """Returns the tensors under the names that transformers saves."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
        shapes = {key: tensor.shape for key, tensor in load_file(f"{folder}/model.safetensors").items()}
    return {key: (torch.randn(shape) * 0.15 + ("norm" in key)).bfloat16() for key, shape in sorted(shapes.items())}


def write(name, config, quantization, stored, wide):
    def save(folder, config, tensors):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
        save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")

    if "quantization" in quantization:
        save(FOLDER / name, config, stored)
        (FOLDER / name / "hf_quant_config.json").write_text(json.dumps(quantization) + "\n")
    else:
        save(FOLDER / name, config | {"quantization_config": quantization}, stored)
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), config, {key: tensor.float() for key, tensor in wide.items()})
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    expected = {
        "logprobs": [round(float(logprobs[index, id]), 6) for index, id in enumerate(PROMPT[1:])],
        "probes": {
            key: round(probe(tensor.numpy()), 6) for key, tensor in wide.items() if tensor is not stored.get(key)
        },
    }
    (FOLDER / name / "expected.json").write_text(json.dumps(expected) + "\n")


def write_qwen(name, pack, quantization):
    wide = random_weights(QWEN)
    stored = dict(wide)
    for key, weight in list(wide.items()):
        if (module := key.removesuffix(".weight")).endswith("_proj") and module != SKIPPED:
            tensors, wide[key] = pack(weight.float(), module)
            assert 0 < (wide[key] - weight).norm() < 0.2 * weight.float().norm()
            del stored[key]
            stored |= {f"{module}.{part}": tensor for part, tensor in tensors.items()}
    write(name, QWEN, quantization, stored, wide)


def write_gpt_oss():
    """The packer of transformers needs a GPU, so compressed-tensors packs, and transformers unpacks."""
    pack, _ = compressed("MXFP4", "mxfp4-pack-quantized")
    wide = random_weights(GPT_OSS)
    stored = dict(wide)
    for key in [key for key in wide if key.endswith("_proj")]:
        experts = [pack(weight.T.float(), key)[0] for weight in stored.pop(key)]
        blocks = torch.stack([expert["weight_packed"] for expert in experts]).unflatten(-1, (-1, 16))
        scales = torch.stack([expert["weight_scale"] for expert in experts])
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        wide[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    write("gpt_oss", GPT_OSS, {"quant_method": "mxfp4", "modules_to_not_convert": skipped}, stored, wide)


@torch.no_grad()
def main():
    settings = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    write_qwen("awq", awq, {"quant_method": "awq", "modules_to_not_convert": [SKIPPED]} | settings)
    write_qwen("gptq_ordered", *gptq(32, ordered=True))
    write_qwen("gptq_by_row", *gptq(-1, symmetric=True))
    write_qwen("gptq_v2", *gptq(24, ordered=True, version=2))  # most of whose matrices end with a short group
    write_qwen("w4a16", *compressed("W4A16", "pack-quantized"))
    write_qwen("w4a16_ordered", *compressed("W4A16_ASYM", "pack-quantized", ordered=True))
    write_qwen("mxfp4", *compressed("MXFP4", "mxfp4-pack-quantized"))
    write_qwen("nvfp4", *compressed("NVFP4", "nvfp4-pack-quantized"))
    write_gpt_oss()
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": [SKIPPED]}
    write_qwen("modelopt", modelopt, {"producer": {"name": "modelopt"}, "quantization": settings})


if __name__ == "__main__":
    main()
