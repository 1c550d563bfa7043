"""Reads what the front needs of a model, and refuses an unusable one before its weights are fetched."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path

from msgspec import structs

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import MODEL, Options
from jaxserve.config.parallel import check_split
from jaxserve.core.messages import DraftModel, Start, Weights
from jaxserve.core.params import SamplingParams
from jaxserve.hub.manifest import MODULES, MTP, TOKENIZER_FILES
from jaxserve.hub.repository import Repository
from jaxserve.processing.adapters import AdapterRegistry, open_adapters
from jaxserve.processing.generation_config import GENERATION_CONFIG, sampling_defaults
from jaxserve.processing.model_config import (
    describe_checkpoint,
    describe_draft,
    describe_prediction_layer,
    read_config,
    stored_config,
)
from jaxserve.processing.pooler import Pooler
from jaxserve.processing.pooling_config import read_pooling_config
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_json_object, read_text, user_path

logger = logging.getLogger(__name__)


# The parts of an engine's identity that enter a fingerprint. The rest, such as its page size, change only rounding.
FINGERPRINTED = "config", "weights", "--dtype", "--quantization", "--kv-cache-dtype"
# These options only name things, or say where to find what a fingerprint counts by its content.
NAMING_OPTIONS = {"revision", "download_dir", "served_model_name", "tokenizer", "chat_template", "generation_config"}
NAMING_OPTIONS |= {"load_format", "quantization", "seed"}


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer | None
    defaults: SamplingParams
    start: Start
    base: Repository  # the model's own, or that of the base model if it is an adapter
    adapters: AdapterRegistry  # those that requests may ask for
    pooler: Pooler
    pooling_folder: Path  # where the files of sentence-transformers are, if it has any

    @property
    def folder(self) -> Path:
        return self.base.folder

    @property
    def end_ids(self) -> frozenset[int]:
        return frozenset(self.start.end_ids)

    def fingerprint(self, identity: dict[str, str], adapter: str = "") -> str:
        """Returns a short name for all that decides the server's answers while its engines have this identity."""
        with_adapter = [adapter, self.adapters.names[adapter].digest] if adapter in self.adapters.names else []
        return _digest([self._front_digest, *map(identity.get, FINGERPRINTED), *with_adapter])

    @cached_property
    def _front_digest(self) -> str:
        names = [field.name for field in fields(Options) if field.metadata["group"] == MODEL] + ["max_model_len"]
        chosen = {name: getattr(self.start.options, name) for name in names if name not in NAMING_OPTIONS}
        tokenizer = self.tokenizer and self.tokenizer.describe()
        defaults = vars(self.defaults), structs.asdict(self.pooler.config)
        return _digest([chosen, self.start.vocabulary, tokenizer, *defaults, self.start.end_ids])


def _digest(content: object) -> str:
    return blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()


def open_model(options: Options, *, fixed_adapters: bool = False) -> ServedModel:
    """With `fixed_adapters`, no adapter will be loaded but those that the options name."""
    repository = Repository(options.model, options.revision, options.download_dir)
    config = read_config(repository)
    spec = describe_checkpoint(config, repository)
    check_split(spec, options)
    tokenizer = open_tokenizer(repository, options)
    vocab_size = min(spec.vocab_size, tokenizer.vocab_size if tokenizer else spec.vocab_size)

    own = repository.base.folder / GENERATION_CONFIG
    generation = read_json_object(own if own.exists() else own.with_name("config.json"))  # as transformers does
    in_configs = (getattr(part, "eos_token_id", None) for part in (config, config.get_text_config()))
    named = generation.get("eos_token_id"), *in_configs, tokenizer and tokenizer.end_ids
    end_ids = [id for ids in named for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)]
    defaults = sampling_defaults(generation, options.generation_config, vocab_size)

    ends = tuple(sorted({id for id in end_ids if 0 <= id < vocab_size}))
    vocabulary = tokenizer.as_json() if tokenizer else ""
    pooling_folder = repository.folder if (repository.folder / MODULES).exists() else repository.base.folder
    pooling = read_pooling_config(pooling_folder, vocab_size)
    pooler = Pooler(pooling, spec, tokenizer, getattr(config.get_text_config(), "pad_token_id", None))
    draft = _open_draft(options.draft_model, options, spec, tokenizer, vocab_size) if options.draft_model else None
    mtp = describe_prediction_layer(config, repository, spec) if options.mtp else None
    name = options.served_model_name or options.model
    is_bare = any(str(one).endswith("Model") and "LMHead" not in str(one) for one in config.architectures or ())
    weights = structs.replace(_weights(repository, options, spec), may_lack_head=is_bare or bool(pooling.modes))
    draft = DraftModel(mtp, _mtp_weights(weights)) if mtp else draft
    start = Start(options, spec, vocab_size, weights, draft, vocabulary, ends)
    adapters, start = open_adapters(name, start, fixed=fixed_adapters)
    return ServedModel(name, tokenizer, defaults, start, repository.base, adapters, pooler, pooling_folder)


def _weights(repository: Repository, options: Options, spec: ModelSpec) -> Weights:
    return Weights() if options.load_format == "dummy" else repository.weights(spec.scaling)


def _open_draft(
    name: str, options: Options, target: ModelSpec, tokenizer: Tokenizer | None, vocab_size: int
) -> DraftModel:
    try:
        repository = Repository(name, None, options.download_dir)
        spec = describe_draft(stored_config(repository), repository, target)
        own_options = replace(options, tokenizer=None, chat_template=None)
        own = None if spec.draft_head else open_tokenizer(repository, own_options)
    except InvalidArgument as error:
        raise InvalidArgument(f"--speculative must be ngram, mtp, an EAGLE-3 head or a model: {error}") from None
    if spec.draft_head:
        return DraftModel(
            spec, Weights() if options.load_format == "dummy" else repository.eagle3_weights(spec.scaling)
        )
    mismatch = f"the draft model {name} has another vocabulary than the model"
    if (size := min(spec.vocab_size, own.vocab_size if own else spec.vocab_size)) < vocab_size:
        raise InvalidArgument(f"{mismatch}: {size} tokens, not {vocab_size}")
    if own and tokenizer and (id := tokenizer.differs_from(own)) is not None:
        raise InvalidArgument(f"{mismatch}: its token {id} is {own.names([id])[0]!r}, not {tokenizer.names([id])[0]!r}")
    if spec.headless:
        raise InvalidArgument(f"the draft model {name} has no head, so it writes no text")
    if spec.delta:
        raise InvalidArgument(f"the draft model {name} has recurrent layers; use one without, or --speculative ngram")
    return DraftModel(spec, _weights(repository, options, spec))


def _mtp_weights(weights: Weights) -> Weights:
    """Returns where a model's prediction layer is, given where the model is."""
    if not weights.orbax:
        return Weights(shards=weights.shards, scaling=weights.scaling)
    own = {name.removeprefix(f"{MTP}/"): one for name, one in weights.checksums.items() if name.startswith(f"{MTP}/")}
    return Weights(orbax=f"{weights.orbax}/{MTP}", checksums=own)


def find_mtp(model: ServedModel) -> DraftModel | None:
    """Returns the prediction layer that a model's config says it has."""
    try:
        spec = describe_prediction_layer(read_config(model.base), model.base, model.start.spec)
    except InvalidArgument:
        return None
    return DraftModel(spec, _mtp_weights(model.start.weights))


def find_update(name: str, serving: ServedModel, locate: Callable[[str], str] = str) -> Weights:
    """Returns a checkpoint's weights. Its config.json, if it has one, must describe the model that is being served.

    An adapter's base is the served one, or else is opened where `locate` says, which raises if that is not allowed.
    """
    download_dir = serving.start.options.download_dir
    ours = serving.start.spec

    def open_base(base: str, revision: str | None) -> Repository:
        if os.path.realpath(user_path(base)) != os.path.realpath(user_path(serving.base.name)):
            return Repository(locate(base), revision, download_dir)
        return Repository(serving.base.name, revision, download_dir) if revision else serving.base

    repository = Repository(name, None, download_dir, open_base)
    theirs = ours
    if (repository.base.folder / "config.json").exists():
        theirs = describe_checkpoint(read_config(repository), repository)
        for field, value in vars(theirs).items():
            if field not in ("quantization", "scaling", "context") and value != getattr(ours, field):
                raise InvalidArgument(f"{name} is another model: its {field} is {value}, not {getattr(ours, field)}")
    return repository.weights(theirs.scaling)


def open_tokenizer(repository: Repository, options: Options) -> Tokenizer | None:
    if options.tokenizer:
        repository = Repository(options.tokenizer, None, options.download_dir)
    if not _has_tokenizer(repository):
        repository = repository.base
    if _has_tokenizer(repository):
        template = options.chat_template
        template = read_text(template) if template and "{" not in template else template
        return Tokenizer(repository.folder, template, options.tool_call_parser, options.reasoning_parser)
    if options.tokenizer:
        raise InvalidArgument(f"--tokenizer {options.tokenizer} has no tokenizer.json")
    logger.info("%s has no tokenizer, so it takes and gives token ids only", repository.name)
    return None


def _has_tokenizer(repository: Repository) -> bool:
    return any((repository.folder / name).exists() for name in TOKENIZER_FILES)
