"""transformers' side of first light, in float32 on the CPU. It needs torch and transformers, and nothing of jaxserve.

`write` gives each folder's `config.json` random weights. `score` reads each folder's `answers.json`, and writes
`scores.json`: for each answer, the logprob of each of its tokens, and the best logprob at each place.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging


def write(folder: Path) -> None:
    torch.manual_seed(7)
    config = AutoConfig.for_model(**json.loads((folder / "config.json").read_text()))
    model = AutoModelForCausalLM.from_config(config).float()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # slow decays, so that a recurrent state still matters many tokens later
            weight.copy_(torch.logspace(-2.5, -1.5, weight.numel()).log().view_as(weight))
        elif name.endswith("sinks"):  # large enough to matter beside hundreds of keys
            weight += 4 + torch.randn_like(weight)
        elif weight.ndim == 1 or name.endswith("bias"):  # their initial values would hide a mistake in them
            weight += 0.1 * torch.randn_like(weight)
        weight.copy_(weight.bfloat16())
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias += 0.1 * torch.randn_like(bias)
    model.save_pretrained(folder)


def score(folder: Path) -> None:
    model, scores = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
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
