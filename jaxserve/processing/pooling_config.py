"""Reads what sentence-transformers' files in a model's folder say of its embeddings or scores.

A module or a key that would change that library's answer, and that jaxserve lacks, is refused by name.
"""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from jaxserve.core.pooling import PoolingMode
from jaxserve.hub.manifest import MODULES, POOLING_FILES
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_json_object, read_text

Count = Annotated[int, Meta(ge=1)]
TokenId = Annotated[int, Meta(ge=0)]
Nothing = Annotated[dict[str, Any], Meta(max_length=0)]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]

CHAINS = [(), ("Pooling",), ("Pooling", "Normalize"), ("LogitScore",)]  # what may follow the Transformer
# In the order in which their results are joined.
OLDER_MODE_KEYS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
TOKENIZER_CONFIG = "tokenizer_config.json"


class PoolingConfig(Struct, frozen=True):
    """The defaults are those of a folder that has none of the files."""

    modes: tuple[PoolingMode, ...] = ()  # of an embedding model
    include_prompt: bool = True  # whether an instruction's tokens are pooled too
    normalize: bool = True
    dimensions: int | None = None  # to which a vector is cut, after it is normalized
    similarity: Similarity = "cosine"
    logit_ids: tuple[int, ...] = ()  # of a reranker: the tokens that mean yes and no, or only the first
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    longest: int | None = None  # tokens
    message_format: Literal["", "flat", "structured"] = ""  # if texts go through the chat template
    template_variables: dict[str, Any] = {}
    adds_end_token: bool = False  # which transformers 5 no longer does where only tokenizer_config.json asks


class _Module(Struct):
    type: str
    path: str = ""


class _Model(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Similarity | None = None
    truncate_dim: Count | None = None
    activation_fn: Literal["torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"] | None = None


class _Modality(Struct):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] = "last_hidden_state"
    format: Literal["flat", "structured"] = "flat"


class _Modalities(Struct):  # no request can have the others, such as images
    text: _Modality | None = None
    message: _Modality | None = None


class _Processing(Struct, forbid_unknown_fields=True):
    chat_template: dict[str, Any] = {}


class _Transformer(Struct, forbid_unknown_fields=True):
    max_seq_length: Count | None = None
    modality_config: _Modalities = msgspec.field(default_factory=_Modalities)
    processing_kwargs: _Processing | None = None
    transformer_task: Literal["feature-extraction", "text-generation", "any-to-any", "sequence-classification"] = (
        "feature-extraction"
    )
    module_output_name: Literal["token_embeddings", "causal_logits", "scores"] = "token_embeddings"
    unpad_inputs: bool | None = None
    # These may only say that they are not used.
    do_lower_case: bool = False
    query_length: None = None
    document_length: None = None
    query_expansion: None = None
    model_args: Nothing = {}
    tokenizer_args: Nothing = {}
    config_args: Nothing = {}


class _Pooling(Struct, forbid_unknown_fields=True):
    pooling_mode: PoolingMode | Annotated[tuple[PoolingMode, ...], Meta(min_length=1, max_length=6)] = "mean"
    include_prompt: bool = True
    embedding_dimension: int = 0
    word_embedding_dimension: int = 0


class _Normalize(Struct):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _LogitScore(Struct, forbid_unknown_fields=True):
    true_token_id: TokenId
    false_token_id: TokenId | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class _Tokenizer(Struct):
    model_max_length: float | None = None
    add_eos_token: bool | None = None


def read_pooling_config(folder: Path, vocab_size: int) -> PoolingConfig:
    if not (folder / MODULES).exists():
        return PoolingConfig()
    paths = _list_modules(folder)
    config = _read_common(folder)
    if "Pooling" in paths:
        pooling = _read_pooling(folder, paths["Pooling"])
        modes = (pooling.pooling_mode,) if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
        config = replace(config, modes=modes, include_prompt=pooling.include_prompt, normalize="Normalize" in paths)
    if "Normalize" in paths:
        _read(folder, paths["Normalize"], _Normalize)
    if "LogitScore" in paths:
        score = _read(folder, paths["LogitScore"], _LogitScore)
        ids = tuple(id for id in (score.true_token_id, score.false_token_id) if id is not None)
        if max(ids) >= vocab_size:
            raise InvalidArgument(f"{paths['LogitScore']} has token id {max(ids)}, outside the vocabulary")
        config = replace(config, logit_ids=ids)
    return config


def copy_pooling_files(source: Path, config: PoolingConfig, target: Path) -> None:
    """Copies the files to a folder that has the saved tokenizer already."""
    for name in POOLING_FILES:
        if (source / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
    if config.adds_end_token and (path := target / TOKENIZER_CONFIG).exists():  # saving a tokenizer drops the key
        path.write_text(json.dumps(read_json_object(path) | {"add_eos_token": True}, indent=2))


def _list_modules(folder: Path) -> dict[str, str]:
    """Returns the name of the config of each module after the Transformer, by the module's class."""
    try:
        listed = msgspec.json.decode(read_text(folder / MODULES), type=list[_Module])
    except msgspec.DecodeError as error:
        raise InvalidArgument(f"cannot use {MODULES}: {brief(error)}") from None
    known = {"Transformer", "Dropout", *(name for chain in CHAINS for name in chain)}
    for module in listed:
        if not module.type.startswith("sentence_transformers.") or module.type.rpartition(".")[2] not in known:
            raise InvalidArgument(f"{MODULES} has the module {brief(module.type, 100)}, which is not supported")
    modules = [(module.type.rpartition(".")[2], module.path) for module in listed]
    modules = [(name, path) for name, path in modules if name != "Dropout"]  # which acts only in training
    names = tuple(name for name, _ in modules)
    if names[:1] != ("Transformer",) or names[1:] not in CHAINS:
        raise InvalidArgument(f"{MODULES} has the modules {brief(', '.join(names))}, which is not supported")
    for name, path in modules:
        if not (path == "" if name == "Transformer" else f"{path}/config.json" in POOLING_FILES):
            raise InvalidArgument(f"{MODULES} has its {name} in {brief(path, 80)!r}, which is not the usual folder")
    return {name: f"{path}/config.json" for name, path in modules[1:]}


def _read_common(folder: Path) -> PoolingConfig:
    model = _read(folder, "config_sentence_transformers.json", _Model)
    transformer = _read(folder, "sentence_bert_config.json", _Transformer)
    tokenizer = _read(folder, TOKENIZER_CONFIG, _Tokenizer)
    if transformer.do_lower_case:
        raise InvalidArgument("sentence_bert_config.json sets do_lower_case, which is not supported")
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in model.prompts.items()}
    if model.default_prompt_name and model.default_prompt_name not in prompts:
        raise InvalidArgument("config_sentence_transformers.json has a default_prompt_name that is not in its prompts")
    message = transformer.modality_config.message
    return PoolingConfig(
        dimensions=model.truncate_dim,
        similarity=model.similarity_fn_name or "cosine",
        prompts=prompts,
        default_prompt=prompts[model.default_prompt_name] if model.default_prompt_name else "",
        longest=transformer.max_seq_length or int(min(tokenizer.model_max_length or 0, 2**31)) or None,
        message_format=message.format if message else "",
        template_variables=transformer.processing_kwargs.chat_template if transformer.processing_kwargs else {},
        adds_end_token=bool(tokenizer.add_eos_token),
    )


def _read_pooling(folder: Path, name: str) -> _Pooling:
    stored = read_json_object(folder / name)
    if older := [mode for key, mode in OLDER_MODE_KEYS.items() if stored.pop(key, False)]:
        stored.setdefault("pooling_mode", older)
    return _convert(stored, name, _Pooling)


def _read[T: Struct](folder: Path, name: str, kind: type[T]) -> T:
    """A missing file is an empty one."""
    return _convert(read_json_object(folder / name) if (folder / name).exists() else {}, name, kind)


def _convert[T: Struct](stored: dict[str, Any], name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"cannot use {name}: {brief(error).replace('`', '')}") from None
