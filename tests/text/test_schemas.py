"""Whatever a schema's grammar allows passes the validation of whoever wrote the schema."""

import json
import random
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import StrEnum
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from jaxserve import Chat, SamplingParams
from jaxserve.text.grammar import describe_grammar
from jaxserve.text.grammar_worker import assemble
from jaxserve.text.reply_parser import reply_form
from jaxserve.text.tool_formats import find_tool_format
from tests import tiny
from tests.chats import HELLO

TOKENIZER = LLTokenizer(tiny.byte_tokenizer().to_str(), eos_token=tiny.END)
ENDS = [TOKENIZER.tokenize_str(character)[0] for character in '"]},']


def grammar_of(schema):
    return assemble("start: @part0", [["json_schema", "json_schema", json.dumps(schema)]])


def allows(grammar, text):
    matcher = LLMatcher(TOKENIZER, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(TOKENIZER.tokenize_str(text)) and matcher.is_accepting()


def outputs(schema, count=12):
    """Random walks through the grammar, which lean more and more to what ends a value."""
    generator, start = random.Random(0), LLMatcher(TOKENIZER, grammar_of(schema), log_level=0)
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_accepting():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error() and len(tokens) < 5000, matcher.get_error()
            ends = [token for token in ENDS if token in allowed]
            eager = generator.random() < min(0.2 + len(tokens) / 200, 0.6)
            tokens.append(generator.choice(ends if ends and eager else allowed))
            matcher.consume_token(tokens[-1])
        yield TOKENIZER.decode_str(tokens)


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER, STRING, NUMBER = {"type": "integer"}, {"type": "string"}, {"type": "number"}


class Colour(StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"


class Pack(BaseModel):
    kind: Literal["pack"] = "pack"
    leader: "Annotated[Cat | Dog | Pack, Field(discriminator='kind')]"


PYDANTIC = {
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "puppy"}),
    "recursive tagged union": (Pack, {"kind": "pack", "leader": {"kind": "pack", "leader": {"kind": "dog"}}}),
    "optional model": (Cat | None, {"kind": "cat", "lives": 3}),
    "map": (dict[str, int], {"any key": 1}),
    "open map": (dict[str, Any], {"a": {"b": [None]}}),
    "map by enum": (dict[Colour, bool], {"blue": True}),
    "map by pattern": (dict[Annotated[str, Field(pattern="^k[0-9]$")], bool], {"k1": True}),
    "map by length": (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"ab": True}),
    "map by uuid": (dict[UUID, bool], {str(UUID(int=1)): True}),
    "set of enum": (set[Colour], ["blue", "red"]),
    "tuple": (tuple[int, str], [1, "a"]),
    "path": (Path, "/tmp/a b"),
    "bytes": (bytes, "abc"),
    "secret": (pydantic.SecretStr, "abc"),
    "base64": (pydantic.Base64Bytes, "YQ=="),
    "uuid1": (pydantic.UUID1, "a8098c1a-f86e-11da-bd1a-00112444be1e"),
    "uuid4": (pydantic.UUID4, "16fd2706-8baf-433b-82eb-8c7fada847da"),
    "date": (date, "2024-02-29"),
    "time": (time, "23:59:59.5Z"),
    "datetime": (datetime, "2026-12-31T23:59:59+01:00"),
    "timedelta": (timedelta, "P1DT2H30M"),
    "url": (pydantic.AnyUrl, "https://me@example.com:8080/a%20b?c=d#e"),
    "ipv4": (IPv4Address, "10.0.0.255"),
    "ipv6": (IPv6Address, "2001:db8::1"),
    "any address": (pydantic.IPvAnyAddress, "::1"),
    "interface": (IPv4Interface, "10.0.0.7/8"),
    "ipv4 network": (IPv4Network, "172.16.0.0/12"),
    "ipv6 network": (IPv6Network, "fe80::/10"),
    "regex": (re.Pattern, r"^(\d{2,4}|[a-z_]+)\.txt$"),
    "fraction": (Annotated[Fraction, Field(ge=0, le=1)], 0.5),
}


@pytest.mark.parametrize("name", PYDANTIC)
@pytest.mark.filterwarnings("ignore::FutureWarning")  # of `re`, about sets that a later Python may read otherwise
def test_output_passes_the_validation_of_pydantic(name):
    annotation, usual = PYDANTIC[name]
    model = pydantic.create_model("Model", x=(annotation, ...))
    schema = model.model_json_schema()
    assert allows(grammar_of(schema), json.dumps({"x": usual}))
    for text in outputs(schema):
        model.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
MONEY = DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


@pytest.mark.parametrize(
    ("limits", "number", "pattern", "usual"),
    [
        ({}, {}, DECIMAL + r"\d*\.?\d*$", "-12.5"),
        ({"decimal_places": 1}, {}, DECIMAL + r"\d*\.?\d{0,1}0*$", "1234.5"),
        ({"max_digits": 3}, {}, DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", "1.25"),
        ({"max_digits": 5, "decimal_places": 2}, {}, MONEY, "999.99"),
        ({"max_digits": 5, "decimal_places": 2, "ge": 1}, {"minimum": 1}, MONEY, 19.99),
    ],
)
def test_a_decimal_keeps_to_its_limits(limits, number, pattern, usual):
    """These are the schemas of pydantic 2.12. Those of 2.14 do not show that the string is a number."""
    schema = record(["x"], x={"anyOf": [NUMBER | number, STRING | {"pattern": pattern}]})
    model = pydantic.create_model("Model", x=(Annotated[Decimal, Field(**limits)], ...))
    assert allows(grammar_of(schema), json.dumps({"x": usual}))
    for text in outputs(schema):
        model.model_validate_json(text)


def keyed(names):
    return {"type": "object", "propertyNames": STRING | names, "additionalProperties": INTEGER}


EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+.-]*)[\w+-]@([a-z0-9][a-z0-9-]*\.)+[a-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?)$"
ZOD = {
    "record": (keyed({}), {"a b": 1}),
    "record by enum": (keyed({"enum": ["a", "b"]}) | {"required": ["a", "b"]}, {"a": 1, "b": 2}),
    "record by pattern": (keyed({"pattern": r"^-?\d+$"}), {"12": 1}),
    "email": (STRING | {"format": "email", "pattern": EMAIL}, "a.b+c@example.co.uk"),
    "duration": (STRING | {"format": "duration", "pattern": DURATION}, "PT90M"),
    "local time": (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, "12:30"),
    "named check": (STRING | {"format": "starts_with", "pattern": "^ab.*"}, "abc"),
    "two checks": (STRING | {"format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": r"\w$"}]}, "a-b"),
    "lookaheads": (STRING | {"pattern": r"^(?=.*[A-Z(])(?=.*\d).{4,8}$"}, "ab1C"),
    "never": ({"anyOf": [{"not": {}}, INTEGER]}, 1),
    "intersection": ({"allOf": [record(["a"], a=INTEGER), record(["b"], b=STRING)]}, {"a": 1, "b": ""}),
    "reference to a property": (record(["b"], a=INTEGER, b={"$ref": "#/properties/x/properties/a"}), {"b": 1}),
}


@pytest.mark.parametrize("name", ZOD)
def test_output_matches_a_schema_of_the_kind_that_zod_writes(name):
    field, usual = ZOD[name]
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **record(["x"], x=field)}
    assert allows(grammar_of(schema), json.dumps({"x": usual}))
    for text in outputs(schema):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("format", "real", "unreal"),
    [
        ("date", ["2024-02-29", "2000-02-29", "0001-12-31"], ["0000-01-21", "2023-02-29", "1900-02-29", "2023-04-31"]),
        ("time", ["23:59:59Z", "00:00:00.123-08:00"], ["12:30:60Z", "23:59:60Z", "24:00:00Z", "12:30:00z"]),
        ("date-time", ["2023-02-28T12:30:59Z"], ["2016-12-31T23:59:60Z", "2023-02-29T00:00:00Z"]),
        ("email", ["a.b+c@example.com"], ["a..b@example.com", "a@example", "a" * 65 + "@example.com"]),
        ("uri", ["mailto:a@b.c", "file:///tmp/a", "s3://a/b", "http://[::1]"], ["http:", "http://a:65536", "a b"]),
    ],
)
def test_a_format_allows_only_what_parses(format, real, unreal):
    grammar = grammar_of(STRING | {"format": format})
    assert [text for text in real + unreal if allows(grammar, json.dumps(text))] == real


A, B = record(["a"], a=INTEGER), record(["b"], b=INTEGER)
CLOSED = {"additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (A, '{"a": 1}', '{"a": 1, "z": 1}'),
        (A, '{"a": 1}', '{"a": 1, "a": 1}'),
        (record(x={"items": A}), '{"x": [{"a": 1}]}', '{"x": [{"a": 1, "z": 1}]}'),
        (record(x={"type": "object"}), '{"x": {"z": 1}}', '{"z": 1}'),
        (record(["a", "b"], a=INTEGER), '{"a": 1, "b": null}', '{"a": 1, "b": 1, "z": 1}'),
        (A | {"additionalProperties": STRING}, '{"a": 1, "z": ""}', '{"a": 1, "z": 1}'),
        (A | {"patternProperties": {"^x": INTEGER}}, '{"a": 1, "xy": 1}', '{"a": 1, "z": 1}'),
        ({"anyOf": [A, B]}, '{"b": 1}', '{"a": 1, "b": 1}'),
        ({"allOf": [A, B]}, '{"a": 1, "b": 1}', '{"a": 1, "b": 1, "z": 1}'),
        ({"allOf": [A | CLOSED, B | CLOSED]}, '{"a": 1, "b": 1}', '{"a": 1, "b": 1, "z": 1}'),
        ({"allOf": [record(x=A), record(x=B)]}, '{"x": {"a": 1, "b": 1}}', '{"z": 1}'),
        ({"$ref": "#/$defs/a", **B, "$defs": {"a": A}}, '{"a": 1, "b": 1}', '{"a": 1, "b": 1, "z": 1}'),
        (record(x={"$ref": "#a"}) | {"$defs": {"a": A | {"$anchor": "a"}}}, '{"x": {"a": 1}}', '{"x": {}}'),
        (record(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b": 1}', "{}"),
        (record(force={"const": True}), "{}", '{"force": false}'),
        (record(format=STRING, default=INTEGER), '{"format": "date", "default": 1}', '{"default": ""}'),
        (record(x={"const": {"format": "date"}}), '{"x": {"format": "date"}}', '{"x": {}}'),
        ({"type": "object", "properties": {}}, "{}", '{"z": 1}'),
        ({}, "{}", '{"z": 1}'),
    ],
)
def test_a_forced_call_has_only_the_declared_properties(schema, allowed, refused):
    chat = Chat(HELLO, tools=[{"function": {"name": "f", "parameters": schema}}], tool_choice="required")
    tool_format = find_tool_format("", {})
    grammar = assemble(**json.loads(describe_grammar(SamplingParams(), reply_form(chat, tool_format, ""))))
    assert [text for text in (allowed, refused) if allows(grammar, tool_format.calls.write([("f", text)]))] == [allowed]


@pytest.mark.parametrize("parser", ["hermes", "llama3_json", "pythonic", "mistral", "deepseek_v3", "kimi_k2"])
def test_a_strict_tool_cannot_be_called_past_its_schema(parser):
    chat = Chat(HELLO, tools=[{"function": {"name": "f", "parameters": A, "strict": True}}])
    tool_format = find_tool_format("", {}, parser)
    grammar = assemble(**json.loads(describe_grammar(SamplingParams(), reply_form(chat, tool_format, ""))))
    sound, unsound = (tool_format.calls.write([("f", text)]) for text in ('{"a": 1}', '{"a": ""}'))
    texts = ["Hello", sound, unsound, f"So {tool_format.calls.markers.opener}{unsound}"]
    assert [text for text in texts if allows(grammar, text)] == ["Hello", sound]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"oneOf": [INTEGER, NUMBER]}, 'several choices of a "oneOf"; use "anyOf"'),
        ({"oneOf": [A, record(b=INTEGER)]}, '"oneOf"'),
        (STRING | {"format": "isbn"}, "format: isbn"),
        (STRING | {"pattern": "a(?!b)"}, "look-ahead"),
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems"),
        (keyed({"pattern": "^a", "maxLength": 3}), "propertyNames"),
        ({"$ref": "#/$defs/missing"}, "#/\\$defs/missing points to nothing"),
        ({"$ref": "https://example.com/a.json"}, "points to nothing"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_the_schemas_own_terms(schema, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        grammar_of(schema)
    assert not re.search("coerce|lenient|guidance", str(refusal.value))


def test_nonsense_in_any_keyword_is_taken_or_refused_with_a_reason():
    keywords = "type properties required additionalProperties patternProperties propertyNames items uniqueItems enum"
    keywords += " const default format pattern anyOf oneOf allOf not $ref $id $anchor minLength maxItems minProperties"
    generator = random.Random(0)

    def value(depth):
        if not depth or generator.random() < 0.3:
            return generator.choice([None, True, 1, "", "#", "object", "date", "^(?=", [], {}, A, [A, B], [[1]]])
        members = {key: value(depth - 1) for key in generator.sample(keywords.split(), 3)}
        return generator.choice([members, members, [members]])

    reasons = []
    for _ in range(1500):
        try:
            grammar_of(record(x=value(2)))
        except ValueError as error:
            reasons.append(str(error))
    assert len(reasons) < 1500 and all(reason.startswith("json_schema cannot be used: ") for reason in reasons)
