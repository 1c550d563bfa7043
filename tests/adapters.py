"""PEFT adapters for the tiny checkpoints, made from a seed and laid out as PEFT saves them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests import families, tiny

PROJECTIONS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
USUAL = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS}
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*\.o_proj": 1}, "use_rslora": True}

# name: (the variant that is its base, and how its config differs from the usual one)
ADAPTERS = {
    "lora": ("untied", {}),
    "lora_with_patterns": ("untied", PATTERNS),
    "dora": ("biases", {"use_dora": True}),
    "lora_on_a_tied_embedding": ("tied", {"target_modules": ["embed_tokens", "k_proj"]}),
    "lora_with_a_whole_head": ("tied", {"modules_to_save": ["lm_head", "post_attention_layernorm"]}),
    "lora_on_gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
}

FOLDER = tiny.DATA / "adapters"
PROMPT = tiny.PROMPT[:21]
_PATTERNS = {"rank_pattern": {"v_proj": 11, "up_proj": 1}, "alpha_pattern": {r"1\.mlp\.down_proj": 9, "lm_head": 1}}
# Those that `make_adapters.py` writes. name: (their base's family, and their settings, or None for a module an expert)
OF_EVERY_LAYER = {
    "qwen3": ("qwen3", _PATTERNS | {"use_rslora": True}),
    "gpt2": ("gpt2", {"fan_in_fan_out": True}),
    "gemma4": ("gemma4", {"exclude_modules": ".*(vision|audio).*"}),
    "gemma4_text": ("gemma4_text", {}),
    "gpt_oss": ("gpt_oss", {"alpha_pattern": {"experts.down_proj": 7, "router.weight": 1}}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "deepseek_v3": ("deepseek_v3", {}),
    "kimi_linear": ("kimi_linear", {}),
    "mixtral_by_expert": ("mixtral", None),
}


def base_of(name, scratch):
    family = OF_EVERY_LAYER[name][0]
    return tiny.write_variant(scratch, family) if family == "gpt2" else families.FOLDER / family


def expected(name):
    return json.loads((FOLDER / name / "expected.json").read_text())


def make_tensors(name):
    variant, own = ADAPTERS[name]
    config, random, tensors = USUAL | own, np.random.RandomState(1), {}
    for key, weight in tiny.make_weights(tiny.VARIANTS[variant][0]).items():
        module = "transformer." * (variant == "gpt2") + key.removesuffix(".weight")
        last, shapes = module.rpartition(".")[2], {}
        rank = config.get("rank_pattern", {}).get(last, config["r"])
        if last in config.get("modules_to_save", ()):
            shapes["weight"] = weight.shape
        elif last == "embed_tokens" and last in config["target_modules"]:
            shapes |= {"lora_embedding_A": (rank, len(weight)), "lora_embedding_B": (weight.shape[1], rank)}
        elif last in config["target_modules"]:
            outputs, inputs = weight.shape[:: -1 if variant == "gpt2" else 1]
            shapes |= {"lora_A.weight": (rank, inputs), "lora_B.weight": (outputs, rank)}
            shapes |= {"lora_magnitude_vector": (outputs,)} if config.get("use_dora") else {}
        for part, shape in shapes.items():
            tensors[f"base_model.model.{module}.{part}"] = random.normal(len(shape) == 1, 0.2, shape).astype("f")
    return tensors


def write_adapter(folder, name="lora", base="not/needed", tensors=None, **changes):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    config = USUAL | ADAPTERS[name][1] | {"base_model_name_or_path": base and str(base)} | changes
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors or make_tensors(name), folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def write_beside_its_base(folder, name="lora"):
    return write_adapter(tiny.write_variant(folder, ADAPTERS[name][0]), name)


def with_whole_head(folder, weights):
    """Writes a LoRA with the head of these weights beside it, as PEFT saves one."""
    head = {"base_model.model.lm_head.base_layer.weight": weights["lm_head.weight"]}
    return write_adapter(folder, tensors=make_tensors("lora") | head)
