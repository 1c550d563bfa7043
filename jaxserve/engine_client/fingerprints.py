"""Makes a short name for all that decides a server's answers, by which the results of two models are told apart."""

import json
from dataclasses import fields
from functools import cached_property
from hashlib import blake2b

from jaxserve.config.options import MODEL, Options
from jaxserve.processing.served_model import ServedModel

# The parts of an engine's identity that count. The rest, such as its page size, changes answers only by rounding.
OF_THE_ENGINE = "config", "weights", "--dtype", "--quantization", "--kv-cache-dtype"
# These options only name things, or say where to find what is counted by its content.
NAMES = {"revision", "download_dir", "served_model_name", "tokenizer", "chat_template", "generation_config"}
NAMES |= {"load_format", "quantization", "seed"}


class ModelFingerprint:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def of(self, identity: dict[str, str]) -> str:
        """Returns the fingerprint of the server while its engines have this identity."""
        return _digest([self._of_the_front, *map(identity.get, OF_THE_ENGINE)])

    @cached_property
    def _of_the_front(self) -> str:
        model = self._model
        options = self._model.start.options
        names = [field.name for field in fields(Options) if field.metadata["group"] == MODEL]
        chosen = {name: getattr(options, name) for name in (*names, "max_model_len") if name not in NAMES}
        tokenizer = model.tokenizer and model.tokenizer.describe()
        return _digest([chosen, model.start.vocabulary, tokenizer, vars(model.defaults), model.start.end_ids])


def _digest(content: object) -> str:
    return blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()
