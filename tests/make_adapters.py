"""Writes `data/adapters`. Run `python -m tests.make_adapters [NAME...]` with torch, transformers and peft.

PEFT itself names and shapes the tensors, and the expected logprobs are from loading what it saved.
"""

import json
import shutil
import sys
import tempfile

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families
from tests.adapters import FOLDER, OF_EVERY_LAYER, PROMPT, base_of
from tests.make_families import SAVED_AS


def load_base(name, folder):
    family = OF_EVERY_LAYER[name][0]
    assert family not in SAVED_AS
    wrapped = "text_config" in families.CONFIGS.get(family, {})
    kind = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    return kind.from_pretrained(base_of(name, folder), dtype=torch.float32, experts_implementation="eager").eval()


def save_with_peft(model, settings, folder):
    """Every linear layer, embedding, router and stack of experts is a target."""
    kinds = torch.nn.Linear, torch.nn.Embedding, transformers.pytorch_utils.Conv1D
    modules = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    ends = "experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "mlp.router.weight"
    parameters = [name for name, _ in model.named_parameters() if name.endswith(ends)]
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=modules, target_parameters=parameters, **settings)
    adapted = peft.get_peft_model(model, config)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = 0.15 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers="rank_pattern" in settings)
    (folder / "README.md").unlink()
    stored = json.loads((folder / "adapter_config.json").read_text())
    return stored | {"base_model_name_or_path": None, "auto_mapping": None}


def save_by_expert(name, folder):
    """As PEFT saved them while each expert was a module of its own."""
    tensors = {}
    for key, weight in load_file(base_of(name, None) / "model.safetensors").items():
        if ".experts." in key:
            module = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = 0.3 * torch.randn(2, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.3 * torch.randn(weight.shape[0], 2)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    return {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["w1", "w2", "w3"]}


@torch.no_grad()
def write(name, scratch):
    torch.manual_seed(0)
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    settings = OF_EVERY_LAYER[name][1]
    by_expert = settings is None
    config = save_by_expert(name, folder) if by_expert else save_with_peft(load_base(name, scratch), settings, folder)
    (folder / "adapter_config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    file = folder / "adapter_model.safetensors"
    save_file({key: tensor.bfloat16() for key, tensor in load_file(file).items()}, file)

    base = load_base(name, scratch)
    expected = {"base": prompt_logprobs(base), "adapted": prompt_logprobs(peft.PeftModel.from_pretrained(base, folder))}
    made_with = ", ".join(f"{one.__name__} {one.__version__}" for one in (transformers, peft, torch)) + ", float32"
    (folder / "expected.json").write_text(json.dumps({"made_with": made_with, **expected}) + "\n")


def prompt_logprobs(model):
    logprobs = model.eval()(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0].log_softmax(-1)
    return [round(logprobs[position, token].item(), 5) for position, token in enumerate(PROMPT[1:])]


if __name__ == "__main__":
    for adapter in sys.argv[1:] or OF_EVERY_LAYER:
        with tempfile.TemporaryDirectory() as directory:
            write(adapter, directory)
