"""Forced calls and answers in each family's own format. Whatever a grammar allows is read back as what was demanded."""

import json
import random
from datetime import date
from typing import Any, Literal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from jaxserve import Chat, Chunk, SamplingParams
from jaxserve.core.outputs import FinishReason
from jaxserve.text.grammar import describe_grammar
from jaxserve.text.grammar_worker import assemble
from jaxserve.text.reply_parser import ReplyParser, reply_form
from jaxserve.text.tool_formats import find_tool_format
from tests import native_formats as native
from tests import tiny
from tests.chats import CLOCK, HELLO, WEATHER
from tests.native_formats import ANALYSIS, FINAL, NEXT_MESSAGE, TEMPLATES, THOUGHTS, WRITERS

VOCABULARY = native.tokenizer()
TOKENIZER = LLTokenizer(VOCABULARY.to_str(), eos_token=tiny.END)
CLOSERS = {*map(VOCABULARY.token_to_id, [*native.TOKENS, *'"]},b']), tiny.END}
OSLO = ("weather", {"city": "Oslo", "days": 3})


class Stop(BaseModel):
    name: str = Field(min_length=1, max_length=8)
    then: "Stop | None" = None


class Trip(BaseModel):
    """Its fields are in alphabetical order, so that Gemma's order is theirs."""

    code: str = Field(pattern=r"^[A-Z]{2}\d$")
    day: date
    extra: Any = None
    mode: Literal["bus", "3"] = "bus"
    note: str | None = None
    prices: dict[str, int] = {}
    seats: int = Field(1, ge=1, le=9)
    stops: list[Stop] = Field(min_length=1, max_length=2)


TRIP = {"code": "AB1", "day": "2026-01-31", "extra": [1, "a"], "mode": "3", "note": 'a "b"\n\\', "prices": {"x": 1}}
TRIP |= {"seats": 2, "stops": [{"name": "Oslo", "then": {"name": "Bergen", "then": None}}]}
# Some of these have no spelling but JSON's.
AWKWARD = [
    {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}}, "required": ["a"]},
    {
        "properties": {"a:<b": {"type": "string", "pattern": "^a|b$"}, "": {"enum": [1, "1", None]}},
        "required": ["a:<b"],
    },
    {"properties": {"a": {"type": "array", "prefixItems": [{"type": "string"}], "items": False}}, "required": ["a"]},
    {"properties": {"a": {"type": ["string", "null"], "pattern": "b"}}, "additionalProperties": {"type": "boolean"}},
    {"anyOf": [{"properties": {"a": {"type": kind}}, "required": ["a"]} for kind in ("string", "integer")]},
]


class Forced:
    def __init__(self, parser, params=None, **chat):
        tool_format = find_tool_format(TEMPLATES[parser], VOCABULARY.get_vocab())
        opened = {"openai": "<|start|>assistant"}.get(parser, "<think>" * THOUGHTS[parser].startswith("Hm."))
        self._form = reply_form(Chat(HELLO, **chat), tool_format, opened)
        self._constrained = bool(params)
        grammar = assemble(**json.loads(describe_grammar(params or SamplingParams(), self._form)))
        self._matcher = LLMatcher(TOKENIZER, grammar, log_level=0)
        self._thought = THOUGHTS[parser]
        assert self._matcher.consume_tokens(VOCABULARY.encode(self._thought).ids), self._matcher.get_error()

    def allows(self, text):
        """Returns whether the text may be all that follows the thought."""
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(VOCABULARY.encode(text).ids) and matcher.is_accepting()

    def random_reply(self, generator):
        """Walks through the grammar, and leans to what ends a value."""
        matcher, tokens = self._matcher.deep_copy(), []
        while tiny.END not in tokens[-1:]:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error() and len(tokens) < 5000, matcher.get_error()
            closers = [token for token in allowed if token in CLOSERS and generator.random() < 0.4]
            tokens.append(generator.choice(closers or allowed))
            matcher.consume_token(tokens[-1])
        text = self._thought + VOCABULARY.decode(tokens[:-1], False)
        return ReplyParser(self._form, self._constrained).split(Chunk(text=text, finish_reason=FinishReason.STOP))


def only_tool(schema):
    tool = {"function": {"name": "f", "parameters": schema}}
    return {"tools": [tool], "tool_choice": tool}


@pytest.mark.parametrize("parser", WRITERS)
def test_a_forced_call_is_written_as_the_model_writes_one(parser):
    write = WRITERS[parser]
    required = Forced(parser, tools=[WEATHER, CLOCK], tool_choice="required")
    assert required.allows(write([OSLO])) and required.allows(write([("clock", {})]))
    assert required.allows(write([OSLO, ("clock", {})])) == (parser != "openai")  # whose reply ends with a call
    for wrong in {"city": "Oslo"}, {"city": "Oslo", "days": 0}, {"city": "x" * 13, "days": 3}:
        assert not required.allows(write([("weather", wrong)]))
    assert not (required.allows("Hello") or required.allows(f"{FINAL}Hello"))

    named = Forced(parser, **only_tool(Trip.model_json_schema()))
    assert named.allows(write([("f", TRIP)])) and not named.allows(write([("f", TRIP)] * 2))
    for wrong in {"code": "AB12"}, {"day": "2026-02-31"}, {"mode": "car"}, {"stops": []}, {"prices": {"x": "1"}}:
        assert not named.allows(write([("f", TRIP | wrong)]))


@pytest.mark.parametrize("parser", WRITERS)
def test_a_strict_tool_cannot_be_called_past_its_schema(parser):
    write = WRITERS[parser]
    forced = Forced(parser, tools=[{"function": WEATHER["function"] | {"strict": True}}, CLOCK])
    answer, preamble = "So.", "So."
    if parser == "openai":
        answer, preamble = f"{FINAL}So.", f"<|channel|>commentary<|message|>So.{NEXT_MESSAGE}"
    assert forced.allows(answer) and forced.allows(preamble + write([OSLO]))
    assert forced.allows(write([("clock", {"any": ["thing", 1]})]))
    assert not forced.allows(preamble + write([("weather", {"city": "Oslo"})]))


@pytest.mark.parametrize("parser", WRITERS)
def test_a_constrained_answer_follows_the_thought(parser):
    forced = Forced(parser, SamplingParams(json_schema=WEATHER["function"]["parameters"]))
    header = FINAL * (parser == "openai")
    assert forced.allows(header + json.dumps(OSLO[1])) and not forced.allows(header + "{}")
    reply = forced.random_reply(random.Random(0))
    jsonschema.validate(json.loads(reply.text), WEATHER["function"]["parameters"])
    assert reply.reasoning.startswith("Hm.")


def test_harmony_takes_a_recipient_before_the_channel_and_no_answer_outside_the_final_one():
    arguments = json.dumps(OSLO[1])
    forced = Forced("openai", tools=[WEATHER], tool_choice="required")
    assert forced.allows(f" to=functions.weather<|channel|>commentary json<|message|>{arguments}")
    forced = Forced("openai", SamplingParams(json_schema={"type": "object"}))
    assert not (forced.allows(arguments) or forced.allows(ANALYSIS + arguments))


@pytest.mark.parametrize("parser", WRITERS)
def test_whatever_is_forced_is_read_as_a_call_that_matches_its_schema(parser, replies=8):
    generator = random.Random(0)
    for schema in Trip.model_json_schema(), *AWKWARD * (parser in ("gemma4", "glm47")):
        forced = Forced(parser, **only_tool(schema))
        for _ in range(replies):
            reply = forced.random_reply(generator)
            (call,) = reply.tool_calls
            assert (reply.text, call.name) == ("", "f")
            jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize("parser", WRITERS)
def test_a_call_is_forced_even_if_no_marker_is_a_token(parser):
    letters = LLTokenizer(tiny.byte_tokenizer().to_str(), eos_token=tiny.END)
    chat = Chat(HELLO, tools=[WEATHER], tool_choice="required")
    form = reply_form(chat, find_tool_format("", {}, parser), "<|start|>assistant")
    matcher = LLMatcher(letters, assemble(**json.loads(describe_grammar(SamplingParams(), form))), log_level=0)
    thought = THOUGHTS[parser] * (parser == "openai")
    assert matcher.consume_tokens(letters.tokenize_str(thought + WRITERS[parser]([OSLO]))), matcher.get_error()
    assert matcher.is_accepting()
