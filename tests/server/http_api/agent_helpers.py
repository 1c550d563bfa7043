"""A server whose model calls a tool, and strict checks of replies against the SDKs' own types."""

import json
import os
from contextlib import contextmanager
from functools import cache

from pydantic import BaseModel, TypeAdapter

from tests import chats, tiny
from tests.server.helpers import scripted_server

MODEL = "Qwen/Qwen3-8B"
QUESTION = "Do I need an umbrella in Oslo?"
RESULT = "Rain in Oslo"
THOUGHT = "Hm, é."
ANSWER = "Yes, take one ☂."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# What the model writes, by the first of these texts that its prompt has.
ANSWERS = {
    RESULT: f"<think>Wet.</think>{ANSWER}",
    QUESTION: f"<think>{THOUGHT}</think>Let me look.\n{CALL}",
    "Two calls": f"{CALL}\nAnd again.\n{CALL}",
    "As JSON": '{"city":"Oslo"}',
    "Only think": "<think>Hm.</think>",
    "Hi": "Hello there.",
}
# The fields of replies that the published types lack.
OWN_FIELDS = {"Response.store", "ResponseErrorEvent.error"}
OWN_FIELDS |= {f"{kind}.weights_version" for kind in ("Response", "Message", "RawMessageDeltaEvent")}


def encode(text):
    return chats.marked_tokenizer().encode(text).ids


@contextmanager
def agent_server(folder, *flags):
    answers = folder / "answers.json"
    answers.write_text(json.dumps([[encode(cue), [*encode(text), tiny.END]] for cue, text in ANSWERS.items()]))
    flags = "--served-model-name", MODEL, "--chat-template", chats.TEMPLATES["qwen"], *flags
    env = os.environ | {"SCRIPTED_ANSWERS": str(answers)}
    with scripted_server(chats.write_model(folder / "model"), *flags, env=env) as server:
        yield server
        assert "Traceback" not in server.log


def conform(kind, text):
    """Returns the JSON as plain data, once it has passed as this type with no coercion and no unknown field."""
    unknown = set(_unknown_fields(_adapter(kind).validate_json(text, strict=True))) - OWN_FIELDS
    assert not unknown, unknown
    return json.loads(text)


def read_events(kind, reply):
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.text
    *blocks, rest = reply.text.split("\n\n")
    assert not rest
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(conform(kind, data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


_adapter = cache(TypeAdapter)


def _unknown_fields(value):
    if isinstance(value, BaseModel):
        yield from (f"{type(value).__name__}.{name}" for name in value.model_extra or ())
        value = list(vars(value).values())
    for inner in value if isinstance(value, list) else ():
        yield from _unknown_fields(inner)
