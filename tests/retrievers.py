"""Tiny embedding models and rerankers, laid out as Qwen's are published. `make_retrievers.py` records their answers."""

import json
from pathlib import Path

import numpy as np
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from tests import tiny

QUERY = "where is é?"
DOCUMENTS = ["Here.", "It is no longer than one page, or two, or at the most three of them.", ""]
PROMPTS = {"query": "Instruct: find it\nQuery:", "document": ""}
END_OF_TEXT = "<|endoftext|>"
OPTIONS = tiny.OPTIONS | {"max_num_batched_tokens": 80}  # more than one tile of the pooling


def tokenizer(single="$A", pair="$A $B:1"):
    made = tiny.byte_tokenizer()
    made.add_special_tokens([END_OF_TEXT, "<|im_start|>", "<|im_end|>"])
    made.add_tokens([AddedToken(word, normalized=False) for word in ("<think>", "</think>", "yes", "no")])
    special = [(word, made.token_to_id(word)) for word in ("<s>", "</s>", END_OF_TEXT)]
    made.post_processor = TemplateProcessing(single=single, pair=pair, special_tokens=special)
    return made


END, YES, NO = map(tokenizer().token_to_id, (END_OF_TEXT, "yes", "no"))
CONFIG = tiny.LLAMA | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": tokenizer().get_vocab_size(),
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
PAIR_TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'Task', 'query': 'Q', 'document': 'D'}[m.role] }}: {{ m.content }}\n"
    "{% endfor %}<|im_start|>Answer:"
)
OLD = "sentence_transformers.models."
NEW = {
    "Transformer": "sentence_transformers.base.modules.transformer.",
    "LogitScore": "sentence_transformers.cross_encoder.modules.logit_score.",
    "Pooling": "sentence_transformers.sentence_transformer.modules.pooling.",
}


def modules(*names, old=True):
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names, 1))]
    return [
        {"idx": index, "name": str(index), "path": path, "type": (OLD if old else NEW[name]) + name}
        for index, (name, path) in enumerate(zip(["Transformer", *names], paths, strict=True))
    ]


def embedder(pooling, *others, **model):
    return {
        "modules.json": modules("Pooling", *others),
        "1_Pooling/config.json": {"word_embedding_dimension": 32} | pooling,
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": None} | model,
    }


def with_messages(output, name):
    forward = {"method": "forward", "method_output_name": output}
    return {"modality_config": {"text": forward, "message": forward | {"format": "flat"}}, "module_output_name": name}


LAST = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
EVERY_MODE = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"]
EMBEDDERS = {
    "qwen3": embedder(LAST, "Normalize", similarity_fn_name="cosine"),
    "headless": embedder(LAST, "Normalize") | {"config.json": CONFIG | {"tie_word_embeddings": False}},
    "mean": embedder({"pooling_mode_mean_tokens": True}, similarity_fn_name="dot"),
    "first_and_max": embedder(
        {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
        "Normalize",
        truncate_dim=40,
        similarity_fn_name="euclidean",
    ),
    "every_mode_without_the_prompt": embedder(
        {"pooling_mode": EVERY_MODE, "include_prompt": False}, default_prompt_name="query"
    ),
    "through_the_template": embedder(LAST, similarity_fn_name="manhattan")
    | {"sentence_bert_config.json": with_messages("last_hidden_state", "token_embeddings")},
}
RERANKERS = {
    "reranker": {
        "modules.json": modules("LogitScore", old=False),
        "1_LogitScore/config.json": {"true_token_id": YES, "false_token_id": NO},
        "sentence_bert_config.json": {"transformer_task": "text-generation"} | with_messages("logits", "causal_logits"),
        "config_sentence_transformers.json": {
            "model_type": "CrossEncoder",
            "activation_fn": "torch.nn.modules.linear.Identity",
            "prompts": {"query": "find it"},
            "default_prompt_name": "query",
        },
    },
    "first_reranker": {},  # which is a plain chat model to look at
    "classifier": {
        "config.json": CONFIG
        | {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "LABEL_0"}, "pad_token_id": END}
    },
}


def write(folder, name, files=None):
    """`files` are written over the model's own."""
    folder = Path(folder)
    weights = tiny.make_weights(CONFIG | {"model_type": "llama"}, "embedding")
    random = np.random.RandomState(1)
    for key in (f"model.layers.{layer}.self_attn.{part}_norm.weight" for layer in (0, 1) for part in "qk"):
        weights[key] = random.normal(1, 0.25, 16).astype(np.float32)
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": END_OF_TEXT}
    words = tokenizer()
    if name in EMBEDDERS:  # the bare decoder, whose tokenizer ends a text with another token than its `eos_token`
        weights = {key.removeprefix("model."): values for key, values in weights.items()}
        words = tokenizer(single=f"$A {END_OF_TEXT}")
    if name == "classifier":
        weights["score.weight"] = random.normal(0, 0.25, (1, 32)).astype(np.float32)
        words = tokenizer(pair=f"<s> $A </s> $B:1 {END_OF_TEXT}:1")
    else:
        settings["chat_template"] = PAIR_TEMPLATE if name == "reranker" else tiny.TEMPLATE
    tiny.write_model(folder, CONFIG, weights, words)
    for path, content in ({"tokenizer_config.json": settings} | (EMBEDDERS | RERANKERS)[name] | (files or {})).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(content))
    return folder


def expected(name):
    """An embedder has its `documents`, its `query`, their `scores` and one `truncated`. A reranker has `scores`."""
    return json.loads((tiny.DATA / "retrievers.json").read_text())[name]
