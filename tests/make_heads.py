"""Writes `data/heads`. Run `python -m tests.make_heads [NAME...]` with torch, specforge and speculators."""

import json
import os
import re
import sys
import tempfile
from importlib.metadata import version
from itertools import count
from pathlib import Path
from unittest.mock import MagicMock

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests import families
from tests.heads import DEEP_LLAMA, DRAFTS, EAGLE3, FOLDER, LOGITS, MTP, OUTPUT, PROMPTS, write_target

CLEAR = 2e-4  # the least lead of each token, so that rounding cannot change one
LAYER = DEEP_LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 8, "intermediate_size": 16}
LAYER |= {"rope_theta": 90.0, "rms_norm_eps": 0.01, "pad_token_id": 0}
IDS = "eagle_aux_hidden_state_layer_ids"
OWN = {
    "safeailab": {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 61},
    "specforge": {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 61, "fc_norm": True}
    | {"eagle_config": {IDS: [0, 3, 8], "use_aux_hidden_state": True}},
    "speculators": {"draft_vocab_size": 61, "norm_before_residual": True, IDS: [1, 5, 7]},
    "speculators_qwen3": {"draft_vocab_size": LAYER["vocab_size"], "norm_before_fc": True, "norm_output": True},
}


def noise(like, name=""):
    return (("norm" in name) + 0.25 * torch.randn(like.shape)).bfloat16()


def open_target(name, folder):
    kind = transformers.AutoModelForImageTextToText if "qwen3_5" in name else transformers.AutoModelForCausalLM
    return kind.from_pretrained(write_target(name, folder), dtype=torch.float32).eval()


def make_mtp(name, folder):
    """The layer has the tensors of the target's layer 1, which has full attention, and experts if the model does."""
    stored = load_file(families.FOLDER / name / "model.safetensors")
    apart = "qwen3_5" in name
    prefix = "mtp.layers.0." if apart else "model.layers.2."
    found = {key: re.fullmatch(r"model\.(?:language_model\.)?layers\.1\.(.*)", key) for key in stored}
    shapes = {prefix + match[1]: stored[key] for key, match in found.items() if match}
    norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    norms = norms if apart else [prefix + one for one in ("enorm", "hnorm", "shared_head.norm")]
    shapes |= {f"{norm}.weight": torch.zeros(32) for norm in norms}
    shapes["mtp.fc.weight" if apart else f"{prefix}eh_proj.weight"] = torch.zeros(32, 64)
    save_file({key: noise(like, key) for key, like in shapes.items()}, FOLDER / name / "mtp.safetensors")

    target = open_target(name, folder)
    config = target.config.get_text_config()
    config.num_mtp_layers = 1
    config.mtp_layer_types = ["full_attention"]
    config.mtp_mlp_layer_types = ["sparse"]
    target._keys_to_ignore_on_load_unexpected = [r"^mtp.*" if apart else r"model\.layers\.2.*"]
    layers = target.get_decoder().layers
    last, layers[-1] = layers[-1], layers[1]  # it takes its norms' class from the last layer
    head = MtpModel.from_pretrained(target).eval()
    layers[-1] = last

    def draft(hidden_states, tokens):
        states, tokens = hidden_states[-1], list(tokens)
        for _ in range(DRAFTS):
            positions = torch.arange(1, len(tokens))[None]
            positions = positions[None] if apart else positions
            output = head.forward_layer(0, states, positions, None, input_ids=torch.tensor([tokens[1:]]))[:, -1:]
            logits = head.shared_head(output)[0, 0]
            yield (token := logits.argmax().item()), logits
            states, tokens = torch.cat([states, output], dim=1), [*tokens, token]

    return target, draft


def randomize(head):
    for name, weight in head.named_parameters():
        weight.data = noise(weight, name).float()
    if head.d2t is not None:
        ids = torch.randperm(LAYER["vocab_size"])[: len(head.d2t)].sort().values
        head.d2t.copy_(ids - torch.arange(len(ids)))
        head.t2d.fill_(False)[ids] = True
    return {name: one.half() if one.is_floating_point() else one for name, one in head.eval().state_dict().items()}


def token_of(head, logits):
    best = logits.argmax().item()
    return best if head.d2t is None else best + head.d2t[best].item()


def make_specforge(name, folder):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    target, stored = open_target(name, folder), LAYER | OWN[name]
    head = LlamaForCausalLMEagle3(transformers.LlamaConfig(**json.loads(json.dumps(stored))))
    tensors = randomize(head)
    del tensors["embed_tokens.weight"]
    (FOLDER / name / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    if name == "safeailab":
        tensors["fc.weight"] = tensors["fc.weight"].T.contiguous().T  # so that a view has strides of its own
        torch.save(tensors, FOLDER / name / "pytorch_model.bin")
    else:
        save_file(tensors, FOLDER / name / "model.safetensors")
    outputs = {}
    for number, layer in enumerate(target.model.layers):
        layer.register_forward_hook(lambda _, __, output, number=number: outputs.update({number: output}))
    ids = stored.get("eagle_config", {}).get(IDS, [1, len(target.model.layers) // 2 - 1, len(target.model.layers) - 4])

    def draft(_, tokens):
        features = torch.cat([outputs[id][:, : len(tokens) - 1] for id in ids], dim=-1)
        states, tokens = head.project_hidden_states(features), list(tokens)
        for _ in range(DRAFTS):
            embedded = target.model.embed_tokens(torch.tensor([tokens[1:]]))
            output = head.backbone(embedded, states, None, None, torch.arange(len(tokens) - 1)[None])[:, -1:]
            logits = head.compute_logits(output)[0, 0]
            yield (token := token_of(head, logits)), logits
            states, tokens = torch.cat([states, output], dim=1), [*tokens, token]

    return target, draft


def make_speculators(name, folder):
    sys.modules["speculators.train.data"] = MagicMock()  # which needs all that training does
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    target = open_target(name, folder)
    layer = LAYER | {"model_type": "qwen3" if "qwen3" in name else "llama"}
    stored = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]} | OWN[name]
    stored["transformer_layer_config"] = layer
    (FOLDER / name / "config.json").write_text(json.dumps(stored, indent=2) + "\n")
    config = Eagle3SpeculatorConfig(**json.loads(json.dumps(stored)))
    config.transformer_layer_config._attn_implementation = "eager"
    head = Eagle3DraftModel(config)
    tensors = {key: one for key, one in randomize(head).items() if not key.startswith("verifier_lm_head")}
    save_file(tensors, FOLDER / name / "model.safetensors")
    steps = []
    head.lm_head.register_forward_hook(lambda _, __, output: steps.append(output))
    ids = stored.get(IDS, [2, len(target.model.layers) // 2, len(target.model.layers) - 3])

    def draft(hidden_states, tokens):
        """Its own forward pass takes several steps, on tokens that it is given. Those are the drafts so far."""
        last, tokens = len(tokens) - 2, list(tokens)
        for step in range(DRAFTS):
            features = torch.nn.functional.pad(torch.cat([hidden_states[id] for id in ids], dim=-1), (0, 0, 0, step))
            input_ids = torch.tensor([tokens[1:]])
            head(features, input_ids, torch.zeros_like(input_ids), ttt_steps=step + 1)
            logits = steps[-1][0, last]
            yield (token := token_of(head, logits)), logits
            tokens.append(token)

    return target, draft


def is_clear(logits):
    return -logits.topk(2).values.diff() > CLEAR


def run(target, draft, prompt):
    tokens, drafts, kept = list(prompt), [], []
    for number in range(OUTPUT):
        output = target(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
        assert is_clear(output.logits[0, -1])
        tokens.append(output.logits[0, -1].argmax().item())
        if number < OUTPUT - DRAFTS:
            own, logits = zip(*draft(output.hidden_states, tokens), strict=True)
            if not all(map(is_clear, logits)):
                return None
            drafts.append(own)
            kept.append([[round(value, 4) for value in one[LOGITS].tolist()] for one in logits])
    return {"tokens": tokens[len(prompt) :], "drafts": drafts, "logits": kept}


@torch.no_grad()
def write(name):
    (FOLDER / name).mkdir(parents=True, exist_ok=True)
    package = "transformers" if name in MTP else "speculators" if "speculators" in name else "specforge"
    make = {"transformers": make_mtp, "speculators": make_speculators, "specforge": make_specforge}[package]
    for seed in count():
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as folder:
            target, draft = make(name, Path(folder))
            if all(results := [run(target, draft, prompt) for prompt in PROMPTS]):
                break
    made_with = f"{package} {version(package)}, torch {torch.__version__}, float32"
    content = json.dumps({"made_with": made_with, "prompts": results}, separators=(",", ":"))
    (FOLDER / name / "expected.json").write_text(content + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:] or (*MTP, *EAGLE3):
        write(name)
