"""What a caller asks for: a prompt, and how to sample after it."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from jaxserve.core.chat import Chat, Message
from jaxserve.core.pooling import PoolingInput
from jaxserve.utils import limits
from jaxserve.utils.checks import Range, at_most, check_json, check_size, check_text
from jaxserve.utils.errors import InvalidArgument, brief

type Prompt = str | Sequence[int] | Sequence[Message] | Chat | PoolingInput
type CheckedPrompt = str | list[int] | Chat

CONSTRAINTS = "json_schema", "regex", "grammar"
ANY_OBJECT = '{"type": "object"}'
TOKEN_ID = Range(int, 0, limits.INT32)
PRIORITY = Range(int, -limits.INT32 - 1, limits.INT32)


def _field(help: str, allowed: Range | None = None, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "range": allowed})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample. A value left as None comes from the model's `generation_config.json`, else is neutral.

    Raises:
        InvalidArgument: A value is out of range, or past a stated limit.
    """

    max_tokens: int | None = _field("most tokens to make (default: fill the context)", Range(int, 1, limits.INT32))
    min_tokens: int | None = _field("tokens to make before any stop applies", Range(int, 0, limits.INT32))
    temperature: float | None = _field("0 is greedy", Range(float, 0))
    top_p: float | None = _field("keep the likeliest tokens up to this probability", Range(float, 0, 1, True))
    top_k: int | None = _field("keep this many of the likeliest tokens; 0 is off", Range(int, 0, limits.INT32))
    min_p: float | None = _field("drop tokens below this share of the best one's probability", Range(float, 0, 1))
    seed: int | None = _field("makes sampling repeatable", Range(int, 0, 2**64 - 1))
    repetition_penalty: float | None = _field("for tokens in the prompt or output", Range(float, 0, above_low=True))
    presence_penalty: float | None = _field("for tokens in the output", Range(float, -2, 2))
    frequency_penalty: float | None = _field("for each use of a token in the output", Range(float, -2, 2))
    logit_bias: Mapping[int, float] | None = _field("added to a token's logit")
    stop: str | Sequence[str] | None = _field("text that ends the output", default=())
    stop_token_ids: Sequence[int] | None = _field("tokens that end the output", default=())
    ignore_eos: bool = _field("go on past the model's end tokens", default=False)
    n: int | None = _field("how many samples", Range(int, 1, limits.SAMPLES))
    skip_special_tokens: bool = _field("leave special tokens out of the text", default=True)
    logprobs: int | None = _field("give logprobs, with this many alternatives", Range(int, 0, limits.ALTERNATIVES))
    prompt_logprobs: int | None = _field("the same for the prompt's tokens", Range(int, 0, limits.ALTERNATIVES))
    json_schema: str | Mapping[str, Any] | None = _field("the output is JSON that matches this schema")
    regex: str | None = _field("the whole output matches this regular expression")
    grammar: str | None = _field("the output follows this Lark or GBNF grammar")
    bad_words: Sequence[str] | None = _field("words whose tokens the output never has in a row", default=())
    allowed_token_ids: Sequence[int] | None = _field("the only tokens that the output may have")
    thinking_token_budget: int | None = _field("most tokens of thinking; -1 is no limit", Range(int, -1, limits.INT32))

    def __post_init__(self) -> None:
        checked = _check_constraint({name: getattr(self, name) for name in CONSTRAINTS}) | {
            "stop": _check_stop(self.stop),
            "stop_token_ids": _check_stop_ids(self.stop_token_ids),
            "logit_bias": _check_bias(self.logit_bias),
            "bad_words": _check_bad_words(self.bad_words),
            "allowed_token_ids": _check_allowed_ids(self.allowed_token_ids),
        }
        for entry in fields(self):
            value = getattr(self, entry.name)
            if entry.metadata["range"] and value is not None:
                checked[entry.name] = entry.metadata["range"].check(entry.name, value)
            elif entry.type is bool and not isinstance(value, bool):
                raise InvalidArgument(f"{entry.name} must be true or false")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidArgument(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")


def _check_constraint(values: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value is not None}
    if len(given) > 1:
        raise InvalidArgument(f"{' and '.join(given)} cannot be combined; set one")
    for name, value in given.items():
        given[name] = (check_json if name == "json_schema" else check_size)(name, value, limits.GRAMMAR_BYTES)
        if not given[name]:
            raise InvalidArgument(f"{name} is empty; leave it out")
    return given


def _check_stop(stop: Any) -> tuple[str, ...]:
    strings = at_most("stop", [stop] if isinstance(stop, str) else stop, limits.STOP_STRINGS)
    if not all(0 < len(check_text("stop", string)) <= limits.STOP_STRING_CHARACTERS for string in strings):
        raise InvalidArgument(f"each stop string must have 1 to {limits.STOP_STRING_CHARACTERS} characters")
    return strings


def _check_stop_ids(ids: Any) -> tuple[int, ...]:
    return tuple(TOKEN_ID.check("stop_token_ids", id) for id in at_most("stop_token_ids", ids, limits.STOP_TOKEN_IDS))


def _check_bad_words(given: Any) -> tuple[str, ...]:
    words = at_most("bad_words", [given] if isinstance(given, str) else given, limits.BAD_WORDS)
    lengths = [len(check_text("each of bad_words", word)) for word in words]
    if not all(lengths) or sum(lengths) > limits.BAD_WORD_CHARACTERS:
        raise InvalidArgument(f"bad_words must have no empty word, and at most {limits.BAD_WORD_CHARACTERS} characters")
    return words


def _check_allowed_ids(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    if not (ids := at_most("allowed_token_ids", given, limits.ALLOWED_TOKEN_IDS)):
        raise InvalidArgument("allowed_token_ids is empty; leave it out")
    # Checking one of each type and then the extremes is far quicker than checking every id.
    for id in dict(zip(map(type, ids), ids, strict=True)).values():
        TOKEN_ID.check("each of allowed_token_ids", id)
    for id in min(ids), max(ids):
        TOKEN_ID.check("each of allowed_token_ids", id)
    return tuple(map(int, ids))


def _check_bias(bias: Any) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise InvalidArgument("logit_bias must map token ids to numbers")
    return {
        TOKEN_ID.check("a logit_bias id", id): Range(float, -100, 100).check("a logit_bias value", bias[id])
        for id in at_most("logit_bias", bias, limits.LOGIT_BIAS_ENTRIES)
    }


def check_update(pause: object, version: object) -> int | None:
    """Checks the settings of an update of the weights, and returns the version, if one is given."""
    if not isinstance(pause, bool):
        raise InvalidArgument(f"pause must be True or False, not a {type(pause).__name__}")
    return None if version is None else int(Range(int, 0, limits.WEIGHTS_VERSION).check("version", version))


def check_labels(request_id: Any, priority: Any, cache_salt: Any, adapter: Any = "") -> None:
    PRIORITY.check("priority", priority)
    for name, label in ("request_id", request_id), ("cache_salt", cache_salt), ("adapter", adapter):
        if len(check_text(name, label)) > limits.LABEL_CHARACTERS:
            raise InvalidArgument(f"{name} has {len(label)} characters; the limit is {limits.LABEL_CHARACTERS}")


def tokens_to_keep(truncate: int | None, params: SamplingParams, context: int) -> int | None:
    """Reads vLLM's `truncate_prompt_tokens`, where -1 is as many as leave room for the output."""
    if truncate == -1:
        return max(context - max(params.max_tokens or 1, params.min_tokens or 0), 1)
    if truncate is not None and truncate < 1:
        raise InvalidArgument(f"truncate_prompt_tokens must be -1 or at least 1, not {brief(truncate, 30)}")
    return truncate


def one_of(choices: Sequence[str]) -> str:
    """Returns vLLM's `choice` as a grammar."""
    if not 0 < len(choices) <= limits.CHOICES:
        raise InvalidArgument(f"choice must have 1 to {limits.CHOICES} entries, not {len(choices)}")
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)


def prompt_size(prompt: Any) -> int:
    """Returns how many characters or token ids the prompt has."""
    return prompt.size if isinstance(prompt, Chat | PoolingInput) else len(prompt)


def check_prompt(prompt: Any) -> CheckedPrompt:
    """Tells text, token ids and chat messages apart."""
    if isinstance(prompt, Chat):
        return prompt
    if isinstance(prompt, str):
        return check_text("prompt", prompt)
    if isinstance(prompt, Iterable) and not isinstance(prompt, Mapping | bytes):
        items = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            return Chat(items)
        with suppress(TypeError):
            ids = list(map(operator.index, items))
            for extreme in min(ids, default=0), max(ids, default=0):
                TOKEN_ID.check("a token id of the prompt", extreme)
            return ids
    raise InvalidArgument("a prompt must be a string, a list of token ids or a list of chat messages")
