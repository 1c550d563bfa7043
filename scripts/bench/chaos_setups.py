"""The servers that `chaos.py` runs against. Each has a toy model with dummy weights."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxserve.config.options import Options
from jaxserve.processing.model_config import read_spec
from scripts.bench.configs import MXFP4, TOY, TOY_EAGLE3, TOY_GPT_OSS, write_config
from scripts.bench.random_adapter import write_adapter

# The pool is small enough to preempt.
FLAGS = "--load-format dummy --dtype float32 --max-num-seqs 8 --max-num-batched-tokens 16 --num-pages 12"
FLAGS += " --max-restarts 1000 --watchdog-seconds 10 --log-format json"
SWAP = "--preemption swap --swap-space 0.01"
KEYS = "first-key", "second-key"
LASTING = "lasting-0", "lasting-1"  # adapters that the server has from its start
PASSING = "passing-0", "passing-1"  # those that it has only while a call needs one
ADAPTER_SLOTS = 2

_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 2,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
_ONE_SPARSE_LAYER = _ROUTED | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
DEEPSEEK_V3 = TOY | _LATENT | _ONE_SPARSE_LAYER | {"model_type": "deepseek_v3", "q_lora_rank": 32}
GLM4_MOE = TOY | _ONE_SPARSE_LAYER | {"model_type": "glm4_moe", "head_dim": 64}
GPT_OSS = TOY_GPT_OSS | MXFP4 | {"sliding_window": 20, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
GEMMA4 = TOY | {"model_type": "gemma4_text", "head_dim": 32, "global_head_dim": 64, "sliding_window": 20}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TOY["vocab_size"]}
KIMI_LINEAR = TOY | _LATENT | {"model_type": "kimi_linear", "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
KIMI_LINEAR |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
KIMI_LINEAR["linear_attn_config"] = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 16}


class Setup(NamedTuple):
    config: dict[str, Any]
    flags: str = ""  # which override `FLAGS`
    drafter: Literal["ngram", "mtp", "eagle3"] | None = None
    adapters: bool = False
    embeddings: bool = False
    tenants: bool = False


SETUPS = {
    "llama": Setup(TOY, "--max-num-batched-tokens 32"),
    "gpt_oss": Setup(GPT_OSS, "--num-pages 20", "eagle3", tenants=True),
    "gemma4": Setup(GEMMA4, f"--num-pages 20 {SWAP}", "ngram", embeddings=True, tenants=True),
    "deepseek_v3": Setup(DEEPSEEK_V3, SWAP, "mtp", adapters=True, embeddings=True),
    "glm4_moe": Setup(GLM4_MOE, "--quantization int4", adapters=True, embeddings=True, tenants=True),
    "kimi_linear": Setup(KIMI_LINEAR, SWAP, embeddings=True),
}


def write_setup(setup: Setup, folder: Path) -> list[object]:
    """Writes the files that the server needs, and returns its arguments."""
    arguments: list[object] = [write_config(folder, setup.config), *FLAGS.split(), *setup.flags.split()]
    if setup.drafter == "eagle3":
        (folder / "head").mkdir()
        write_config(folder / "head", TOY_EAGLE3)
    if setup.drafter:
        drafter = folder / "head" if setup.drafter == "eagle3" else setup.drafter
        arguments += "--speculative", drafter, "--num-speculative-tokens", 3
    if setup.adapters:
        spec = read_spec(str(folder), Options())
        for seed, name in enumerate(LASTING + PASSING):
            write_adapter(folder / name, spec, rank=1 + seed, seed=seed)
        arguments += "--max-loras", ADAPTER_SLOTS, "--max-lora-rank", 4, "--allow-weight-updates", folder
        arguments += "--lora-modules", *(f"{name}={folder / name}" for name in LASTING)
    if setup.tenants:
        arguments += "--api-key", ",".join(KEYS), "--tenant-weight", f"{KEYS[0]}=3", "--admin-tenant", KEYS[0]
    return arguments
