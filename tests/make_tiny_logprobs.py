"""Writes `data/tiny_logprobs.json`. Run `python -m tests.make_tiny_logprobs` with torch, transformers and peft."""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests import adapters, tiny


def load(write, name):
    with tempfile.TemporaryDirectory() as folder:
        return transformers.AutoModelForCausalLM.from_pretrained(write(folder, name)).eval()


def load_adapter(name):
    if name != "dora":
        return load(adapters.write_beside_its_base, name)
    with tempfile.TemporaryDirectory() as folder:  # transformers' own loader drops DoRA's magnitudes
        base = load(tiny.write_variant, adapters.ADAPTERS[name][0])
        return peft.PeftModel.from_pretrained(base, adapters.write_adapter(folder, name)).eval()


def prompt_logprobs(model):
    logprobs = model(torch.tensor([tiny.PROMPT])).logits[0].log_softmax(-1)
    return [round(logprobs[position, token].item(), 5) for position, token in enumerate(tiny.PROMPT[1:])]


def greedy_logprobs(model, prompt):
    wanted = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    output = model.generate(torch.tensor([prompt]), max_new_tokens=tiny.OUTPUT, **wanted)
    return [round(logits.log_softmax(-1).max().item(), 5) for logits in output.logits]


if __name__ == "__main__":
    found = {name: prompt_logprobs(load(tiny.write_variant, name)) for name in tiny.VARIANTS}
    found |= {name: prompt_logprobs(load_adapter(name)) for name in adapters.ADAPTERS}
    for size in tiny.DYNAMIC_PROMPTS:
        found[f"dynamic_after_{size}"] = greedy_logprobs(load(tiny.write_variant, "dynamic"), tiny.PROMPT[:size])
    made_with = ", ".join(f"{one.__name__} {one.__version__}" for one in (transformers, peft, torch)) + ", float32"
    lines = ",\n".join(f'"{name}": {json.dumps(values)}' for name, values in found.items())
    text = f'{{"made_with": "{made_with}", "logprobs": {{\n{lines}\n}}}}\n'
    (Path(__file__).parent / "data/tiny_logprobs.json").write_text(text)
