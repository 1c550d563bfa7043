"""transformers' side of first light, in float32 on the CPU. It needs torch and transformers, and nothing of jaxserve.

`write` gives each folder's `config.json` random weights. `score` reads each folder's `answers.json`, and writes
`scores.json`: for each answer, the logprob of each of its tokens, and the best logprob at each place.

A config with a `quantization_config` gets 4-bit weights, and is scored with the very values that they stand for.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

WIDENED = "widened"  # the subfolder with the model that is scored, if the folder's own has 4 bits


def write(folder: Path) -> None:
    torch.manual_seed(7)
    config = json.loads((folder / "config.json").read_text())
    quantization = config.pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).float()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # slow decays, so that a recurrent state still matters many tokens later
            weight.copy_(torch.logspace(-2.5, -1.5, weight.numel()).log().view_as(weight))
        elif name.endswith("sinks"):  # large enough to matter beside hundreds of keys
            weight += 4 + torch.randn_like(weight)
        elif weight.ndim == 1 or name.endswith("bias"):  # their initial values would hide a mistake in them
            weight += 0.1 * torch.randn_like(weight)
        if model.config.model_type == "gemma4_text" and name.endswith("k_norm.weight"):
            weight *= len(weight) ** -0.5  # nothing else scales its scores
        weight.copy_(weight.bfloat16())
    for name, scalar in model.named_buffers():
        if name.endswith("layer_scalar"):
            scalar.fill_(0.75)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias += 0.1 * torch.randn_like(bias)
    model.save_pretrained(folder / WIDENED if quantization else folder)
    if quantization:
        write_w4a16(folder, quantization["config_groups"]["group_0"]["weights"]["group_size"])


def write_w4a16(folder: Path, group: int) -> None:
    """Rounds the widened model's projections in place, and writes their codes in the format of compressed-tensors."""
    file = folder / WIDENED / "model.safetensors"
    widened = load(file.read_bytes())
    stored = dict(widened)
    for name in [name for name in widened if name.endswith("_proj.weight")]:
        weight = stored.pop(name)
        groups = weight.reshape(len(weight), -1, group)
        scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
        codes = (groups / scales).round()
        widened[name] = (codes * scales).reshape(weight.shape)
        nibbles = (codes + 8).to(torch.uint8).reshape(len(weight), -1, 2)
        stored[f"{name}_packed"] = (nibbles[..., 0] | nibbles[..., 1] << 4).view(torch.int32)
        stored[f"{name}_scale"] = scales[..., 0].contiguous()
        stored[f"{name}_shape"] = torch.tensor(weight.shape)
    save_file(widened, file, {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def score(folder: Path) -> None:
    source = folder / WIDENED if (folder / WIDENED).exists() else folder
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scores = []
    for answer in json.loads((folder / "answers.json").read_text()):
        prompt, tokens = answer["prompt"], answer["tokens"]
        logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        logprobs = logits.log_softmax(-1)
        scores.append({"own": logprobs[range(len(tokens)), tokens].tolist(), "best": logprobs.amax(-1).tolist()})
    (folder / "scores.json").write_text(json.dumps(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "score"))
    parser.add_argument("folders", type=Path, nargs="*")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    torch.set_num_threads(1)  # more would spin, while the servers keep every core busy
    with torch.no_grad():
        for folder in arguments.folders:
            (write if arguments.action == "write" else score)(folder)


if __name__ == "__main__":
    main()
