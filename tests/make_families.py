"""Writes `data/families`. Run `python -m tests.make_families [FAMILY...]` with torch and transformers."""

import copy
import json
import shutil
import sys

import torch
import transformers

from tests.families import CONFIGS, FOLDER, OUTPUT, PROMPTS

CLEAR = 2e-3  # the least lead of each greedy token, so that rounding cannot change one
SAVED_AS = {"kimi_k2": "deepseek_v3"}  # transformers has no class for the first


def make(family, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(SAVED_AS.get(family, family), **copy.deepcopy(CONFIGS[family]))
    wrapped = "text_config" in CONFIGS[family]
    kind = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        # Norms, biases and decay rates leave their initial values, which would hide a mistake in them.
        start = weight.data if weight.ndim == 1 and "A_log" not in name else -1.5 * ("A_log" in name)
        weight.data = (start + 0.25 * torch.randn_like(weight)).bfloat16().float()
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.copy_((0.25 * torch.randn_like(bias)).bfloat16())
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.uniform_(0.4, 0.9).copy_(scalar.bfloat16())
    return model.eval()


@torch.no_grad()
def continue_greedily(model, prompt):
    tokens = list(prompt)
    for _ in range(OUTPUT):
        logprobs = model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)
        if -logprobs[-1].topk(2).values.diff() < CLEAR:
            return None
        tokens.append(logprobs[-1].argmax().item())
    values = [round(logprobs[position, token].item(), 5) for position, token in enumerate(tokens[1:])]
    cut = len(prompt) - 1
    return {"prompt_logprobs": values[:cut], "tokens": tokens[len(prompt) :], "logprobs": values[cut:]}


def write(family):
    for seed in range(20):
        model = make(family, seed)
        if all(results := [continue_greedily(model, prompt) for prompt in PROMPTS]):
            break
    assert all(results)
    shutil.rmtree(FOLDER / family, ignore_errors=True)
    # Qwen3.5 is published with each layer's experts in one tensor, and the others with a tensor for each.
    model.bfloat16().save_pretrained(FOLDER / family, save_original_format=family != "qwen3_5_moe")
    if family in SAVED_AS:
        file = FOLDER / family / "config.json"
        file.write_text(file.read_text().replace(f'"{SAVED_AS[family]}"', f'"{family}"'))
    made_with = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    (FOLDER / family / "expected.json").write_text(json.dumps({"made_with": made_with, "prompts": results}) + "\n")


if __name__ == "__main__":
    for family in sys.argv[1:] or CONFIGS:
        write(family)
