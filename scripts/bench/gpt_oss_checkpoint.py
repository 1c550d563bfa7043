"""Writes a checkpoint with random values in the format that gpt-oss is published in.

`--load-format dummy` would flatter a mixture of experts: its tokens all choose the same few, so a step reads few. Here
the embedding outweighs what the layers add, so that each token chooses by its own id and all experts are read.
"""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from scripts.bench.configs import write_config

type Shapes = dict[str, tuple[int, ...]]

PERIOD = 1_000_003  # of the noise; a prime, so that no two rows of a matrix are alike
EMBEDDING_SIZE = 100
CODE_SIZE = 3  # about the root mean square of random E2M1 codes
BLOCK = 32  # inputs that share a scale


def list_shards(config: dict[str, Any]) -> list[Shapes]:
    """Returns the tensors outside the layers, and then those of each layer."""
    hidden = config["hidden_size"]
    size = config["intermediate_size"]
    experts = config["num_local_experts"]
    heads = config["num_attention_heads"]
    queries = heads * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    layer: Shapes = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.sinks": (heads,),
    }
    for module, outputs, inputs in [
        ("self_attn.q_proj", queries, hidden),
        ("self_attn.k_proj", keys, hidden),
        ("self_attn.v_proj", keys, hidden),
        ("self_attn.o_proj", hidden, queries),
        ("mlp.router", experts, hidden),
    ]:
        layer[f"{module}.weight"] = outputs, inputs
        layer[f"{module}.bias"] = (outputs,)
    for module, outputs, inputs in ("gate_up_proj", 2 * size, hidden), ("down_proj", hidden, size):
        layer[f"mlp.experts.{module}_blocks"] = experts, outputs, inputs // BLOCK, BLOCK // 2
        layer[f"mlp.experts.{module}_scales"] = experts, outputs, inputs // BLOCK
        layer[f"mlp.experts.{module}_bias"] = experts, outputs
    table = config["vocab_size"], hidden
    stem: Shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": (hidden,)}
    numbers = range(config["num_hidden_layers"])
    return [stem, *({f"model.layers.{number}.{name}": shape for name, shape in layer.items()} for number in numbers)]


def write_checkpoint(folder: str | Path, config: dict[str, Any]) -> Path:
    random = np.random.default_rng(0)

    def values(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("_blocks"):
            return np.resize(random.integers(256, size=PERIOD, dtype=np.uint8), shape)
        if name.endswith("_scales"):
            return np.full(shape, 127 - round(math.log2(CODE_SIZE * math.sqrt(shape[-1] * BLOCK))), np.uint8)
        if name.endswith("bias") or len(shape) == 1:
            return np.full(shape, name.endswith("weight"), ml_dtypes.bfloat16)
        size = EMBEDDING_SIZE if "embed_tokens" in name else shape[-1] ** -0.5
        return np.resize((size * random.standard_normal(PERIOD, np.float32)).astype(ml_dtypes.bfloat16), shape)

    files: dict[str, str] = {}
    for number, shapes in enumerate(list_shards(config)):
        file = f"model-{number:05}.safetensors"
        save_file({name: values(name, shape) for name, shape in shapes.items()}, Path(folder, file))
        files |= dict.fromkeys(shapes, file)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return write_config(folder, config)
