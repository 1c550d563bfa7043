"""Times transformers' `generate` on one left-padded batch, read as JSON from standard input. It needs torch."""

import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def generate(model: Any, prompts: list[list[int]], count: int) -> None:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    output = model.generate(ids, attention_mask=mask.long(), do_sample=False, pad_token_id=0, **lengths)
    assert output.shape == (len(prompts), width + count)


if __name__ == "__main__":
    prompts, counts = zip(*json.load(sys.stdin), strict=True)
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2]).eval()
    generate(model, [prompt[:16] for prompt in prompts], 4)  # warm-up
    began = time.perf_counter()
    generate(model, list(prompts), max(counts))
    print(sum(counts) / (time.perf_counter() - began))
