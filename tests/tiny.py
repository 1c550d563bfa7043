"""Tiny checkpoints, made from a seed. `data/tiny_logprobs.json` has what transformers computes from them."""

import copy
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<pad>", "<s>", "</s>"]
VOCAB = 259  # the special tokens and the bytes; odd, so that no split of it is even
END = 2
TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
PROMPT = [(37 * index + 11) % VOCAB for index in range(45)]
OUTPUT = 20
DYNAMIC_PROMPTS = 24, 40, 45  # lengths on both sides of the original context of the variant with dynamic rope
DATA = Path(__file__).parent / "data"

LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "rope_theta": 500.0,
    "eos_token_id": END,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCAB,
    "n_embd": 32,
    "n_head": 4,
    "n_layer": 2,
    "n_positions": 128,
    "bos_token_id": 1,
    "eos_token_id": END,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

# name: (config, which of the embedding and the head are stored, and how)
VARIANTS = {
    "untied": (LLAMA, "both"),
    "tied": (LLAMA | {"tie_word_embeddings": True}, "embedding"),
    "tied_with_a_copy": (LLAMA | {"tie_word_embeddings": True}, "copy"),
    "tied_with_another_head": (LLAMA | {"tie_word_embeddings": True}, "both"),
    "tied_with_the_head_only": (LLAMA | {"tie_word_embeddings": True}, "head"),
    "biases": (LLAMA | {"attention_bias": True, "mlp_bias": True}, "both"),
    "llama3_as_rope_type": (LLAMA | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}}, "both"),
    "llama3_as_type": (LLAMA | {"rope_scaling": LLAMA3 | {"type": "llama3"}}, "both"),
    "linear": (LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}, "both"),
    "dynamic": (LLAMA | {"max_position_embeddings": 32, "rope_scaling": {"type": "dynamic", "factor": 4.0}}, "both"),
    "theta_in_rope_parameters": (
        {key: value for key, value in LLAMA.items() if key != "rope_theta"}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        "both",
    ),
    "gpt2": (GPT2, "embedding"),
}

# Few buckets, and shared by many tests, so that the compile cache spares most of the compiling.
OPTIONS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 8, "page_size": 16, "num_pages": 32}


def llama_shapes(config):
    hidden, inner, width = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    matrices = {"self_attn.q": (queries, hidden), "self_attn.k": (keys, hidden), "self_attn.v": (keys, hidden)}
    matrices |= {"self_attn.o": (hidden, queries), "mlp.gate": (inner, hidden), "mlp.up": (inner, hidden)}
    matrices |= {"mlp.down": (hidden, inner)}
    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    yield "model.norm.weight", (hidden,)
    for layer in range(config["num_hidden_layers"]):
        yield f"model.layers.{layer}.input_layernorm.weight", (hidden,)
        yield f"model.layers.{layer}.post_attention_layernorm.weight", (hidden,)
        for name, shape in matrices.items():
            yield f"model.layers.{layer}.{name}_proj.weight", shape
            if config.get("attention_bias"):
                yield f"model.layers.{layer}.{name}_proj.bias", shape[:1]


def gpt2_shapes(config):
    hidden = config["n_embd"]
    modules = {"ln_1": (hidden,), "ln_2": (hidden,), "attn.c_attn": (hidden, 3 * hidden)}
    modules |= {"attn.c_proj": (hidden, hidden), "mlp.c_fc": (hidden, 4 * hidden), "mlp.c_proj": (4 * hidden, hidden)}
    modules = {f"h.{layer}.{name}": shape for layer in range(config["n_layer"]) for name, shape in modules.items()}
    yield "wte.weight", (config["vocab_size"], hidden)
    yield "wpe.weight", (config["n_positions"], hidden)
    yield "h.0.attn.bias", (1, 1, 4, 4)  # a mask that old checkpoints store
    for name, shape in (modules | {"ln_f": (hidden,)}).items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[-1:]


def make_weights(config=LLAMA, stored="both"):
    random = np.random.RandomState(0)  # this generator's stream is frozen
    shapes = list(llama_shapes(config) if config["model_type"] == "llama" else gpt2_shapes(config))
    embedding, shape = shapes[0]
    weights = {
        name: (random.normal(len(shape) == 1 and name.endswith("weight"), 0.25, shape)).astype(np.float32)
        for name, shape in [*shapes, ("lm_head.weight", shape)]
    }
    if stored == "copy":
        weights["lm_head.weight"] = weights[embedding].copy()
    weights.pop({"embedding": "lm_head.weight", "head": embedding}.get(stored), None)
    return weights


def write_model(folder, config=LLAMA, weights=None, tokenizer=None):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights or make_weights(config), folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, tokenizer or byte_tokenizer())
    return folder


def write_variant(folder, name):
    config, stored = VARIANTS[name]
    return write_model(folder, config, make_weights(config, stored))


def byte_tokenizer():
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def write_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def expected_logprobs(variant):
    return json.loads((DATA / "tiny_logprobs.json").read_text())["logprobs"][variant]


def flags(options):
    def words(name, value):
        return [f"--{'' if value else 'no-'}{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]

    return [word for name, value in options.items() for word in words(name.replace("_", "-"), value)]


def spec_of(config):
    from transformers import AutoConfig

    from jaxserve.families.registry import describe_model, for_transformers

    return describe_model(AutoConfig.for_model(**for_transformers(copy.deepcopy(config))))
