"""Writes `data/tiny_logprobs.json`. Run `python -m tests.make_tiny_logprobs` with torch and transformers."""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests import tiny


def prompt_logprobs(variant):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny.write_variant(folder, variant)).eval()
        logprobs = model(torch.tensor([tiny.PROMPT])).logits[0].log_softmax(-1)
    return [round(logprobs[position, token].item(), 5) for position, token in enumerate(tiny.PROMPT[1:])]


if __name__ == "__main__":
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    lines = ",\n".join(f'"{name}": {json.dumps(prompt_logprobs(name))}' for name in tiny.VARIANTS)
    text = f'{{"made_with": "{made_with}", "logprobs": {{\n{lines}\n}}}}\n'
    (Path(__file__).parent / "data/tiny_logprobs.json").write_text(text)
