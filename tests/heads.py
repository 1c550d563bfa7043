"""Tiny draft heads. `make_heads.py` has their reference implementations save them, with the drafts that they make."""

import json
import shutil

from safetensors import deserialize

from tests import families, tiny

FOLDER = tiny.DATA / "heads"
MTP = "qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm4_moe", "glm4_moe_lite"
EAGLE3 = "safeailab", "specforge", "speculators", "speculators_qwen3"
DEEP_LLAMA = tiny.LLAMA | {"num_hidden_layers": 9}  # the target of every EAGLE-3 head
# The prompts part at the end of a page, whose last KV in a head is made from the first token that differs.
PROMPTS = tiny.PROMPT[:21], tiny.PROMPT[:12] + tiny.PROMPT[30:35]
OUTPUT = 18
DRAFTS = 3
LOGITS = slice(0, 60, 12)  # those that are kept


def write_target(name, folder):
    """Returns a folder with the head's target, which for MTP has the head in a shard of its own."""
    if name in EAGLE3:
        return tiny.write_model(folder, DEEP_LLAMA)
    shutil.copytree(families.FOLDER / name, folder, dirs_exist_ok=True)
    (folder / "model.safetensors").rename(folder / "main.safetensors")
    shutil.copy(FOLDER / name / "mtp.safetensors", folder)
    shards = "main.safetensors", "mtp.safetensors"
    weight_map = {key: shard for shard in shards for key, _ in deserialize((folder / shard).read_bytes())}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def speculative(name):
    return str(FOLDER / name) if name in EAGLE3 else "mtp"


def expected(name):
    """For each prompt: its greedy `tokens`, and after each but the last `DRAFTS`, the `drafts` and their `logits`."""
    return json.loads((FOLDER / name / "expected.json").read_text())["prompts"]
