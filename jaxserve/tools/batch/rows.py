"""Turns the lines of `generate --input` into request bodies. What a body means is for the HTTP API's reader to say."""

import json
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.core.params import check_prompt
from jaxserve.server.http_api.in_memory import check_url
from jaxserve.server.http_api.openai.generate import CHAT_URL, TEXT_URL
from jaxserve.tools.batch.columns import CONSTRAINT_KEYS, SETTINGS, read_json_cell, read_setting
from jaxserve.tools.records import located, readers, text_lines
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import open_lines, plain_name

PROMPT_KEYS = "prompt", "messages", "tokens"
BATCH_KEYS = "custom_id", "method", "url", "body"
_WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}  # a plain result is made from these


class Flags(NamedTuple):
    """What the command line says about every row."""

    sampling: dict[str, Any]  # the fields of `SamplingParams` that were given, and any adapter as `model`
    chat: bool = False


class Row(NamedTuple):
    location: str  # for messages, such as "line 7"
    url: str
    body: dict[str, Any]
    labels: dict[str, Any]  # what its result repeats: `custom_id`, or `prompt` and `extra`
    settings: tuple[str, ...] = ()  # the keys or columns that acted as settings

    @property
    def in_batch_format(self) -> bool:
        return "custom_id" in self.labels

    @property
    def samples(self) -> int:
        count = self.body.get("n")
        return max(count, 1) if isinstance(count, int) else 1

    def digest(self) -> int:
        """Returns 64 bits that stand for all of the row that shows in its result."""
        content = json.dumps([self.url, self.body, self.labels]).encode()
        return int.from_bytes(blake2b(content, digest_size=8).digest())


def read_rows(name: str, flags: Flags) -> Iterator[Row]:
    missing = "no row has a column named prompt; add a header, or use a .txt file with one prompt a line"
    by_ending = readers(lambda cell: plain_name(cell) in ("prompt", "messages"), missing) | {".txt": text_lines}
    if (reader := by_ending.get(Path(name).suffix.lower())) is None:
        raise InvalidArgument(f"--input {name} must end in .txt, .jsonl or .csv")
    with open_lines(name) as lines, located(name):
        for number, pairs in reader(lines):
            keys = {plain_name(key) for key, _ in pairs}
            read = _batch_row if keys & {"custom_id", "body"} and keys.isdisjoint(PROMPT_KEYS) else plain_row
            with located(location := f"line {number}"):
                row = read(location, pairs, flags)
            yield row


def _batch_row(location: str, pairs: list[tuple[str, Any]], flags: Flags) -> Row:
    """Reads a line of OpenAI's batch format."""
    line = {plain_name(key): value for key, value in pairs}
    if unknown := sorted(line.keys() - BATCH_KEYS):
        raise InvalidArgument(
            f"a line has one of {', '.join(PROMPT_KEYS)}, or else OpenAI's {', '.join(BATCH_KEYS)} and nothing more; "
            f"this one has {brief(unknown, 80)}"
        )
    custom_id = line.get("custom_id")
    body = line.get("body")
    if not isinstance(custom_id, str | int) or custom_id == "":
        raise InvalidArgument("custom_id must be a string that names the request")
    if str(line.get("method", "POST")).upper() != "POST":
        raise InvalidArgument("method must be POST")
    url = check_url(line.get("url"))
    if not isinstance(body, dict):
        raise InvalidArgument("body must be a JSON object")
    defaults = _defaults(body, flags)
    if url == CHAT_URL:
        defaults = _with_chat_logprobs(defaults, body)
    elif url != TEXT_URL:  # which samples nothing
        defaults = {name: value for name, value in defaults.items() if name == "model"}
    return Row(location, url, body | defaults, {"custom_id": custom_id})


def plain_row(location: str, pairs: list[tuple[str, Any]], flags: Flags) -> Row:
    """Reads a prompt with its settings, among which may be keys that mean nothing to us, such as an id."""
    known = []
    extra = {}
    for key, value in pairs:
        name = "model" if plain_name(key) == "adapter" else plain_name(key)  # as a body names it
        if name in PROMPT_KEYS or name in SETTINGS:
            known.append((name, value))
        else:
            extra[key] = value
    if twice := [name for name, count in Counter(name for name, _ in known).items() if count > 1]:
        raise InvalidArgument(f"{twice[0]} is given twice; keep one")
    prompt = _prompt({name: value for name, value in known if name in PROMPT_KEYS and value is not None})
    own = {name: read_setting(name, value) for name, value in known if name in SETTINGS and value not in (None, "")}
    settings = own | _defaults(own, flags) | _WITH_IDS

    # An empty cell stays a text, which fails, where a chat would get an answer to nothing.
    sent = [{"role": "user", "content": prompt}] if flags.chat and prompt and isinstance(prompt, str) else prompt
    if isinstance(sent, list) and sent and isinstance(sent[0], dict):
        url = CHAT_URL
        body = {"messages": sent} | _with_chat_logprobs(settings, settings)
    else:
        for one in sent if isinstance(sent, list) and sent and isinstance(sent[0], str | list) else [sent]:
            check_prompt(one)
        url = TEXT_URL
        body = {"prompt": sent, "max_tokens": None} | settings  # null fills the context
    return Row(location, url, body, {"prompt": prompt} | ({"extra": extra} if extra else {}), tuple(own))


def _prompt(given: dict[str, Any]) -> Any:
    filled = {name: value for name, value in given.items() if value != ""} or given  # a table may have several
    if len(filled) != 1:
        raise InvalidArgument(f"expected exactly one of {', '.join(PROMPT_KEYS)}, and found {len(filled)}")
    ((name, value),) = filled.items()
    return read_json_cell(name, value) if name != "prompt" and isinstance(value, str) else value


def _defaults(body: dict[str, Any], flags: Flags) -> dict[str, Any]:
    """Returns the flags that the row leaves in force. Its constraint replaces theirs, however each is spelt."""
    taken = {name for name, value in body.items() if value is not None}
    if taken & CONSTRAINT_KEYS:
        taken |= CONSTRAINT_KEYS
    return {name: value for name, value in flags.sampling.items() if name not in taken}


def _with_chat_logprobs(values: dict[str, Any], body: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a count of `logprobs`, from a flag or a column, as the two fields that a chat's body has for it."""
    if type(count := values.get("logprobs")) is not int:
        return values
    return values | {"logprobs": True, "top_logprobs": body.get("top_logprobs") or count}
