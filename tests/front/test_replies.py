"""The reader of thoughts and calls. Every case is read whole, cut at every place, and a character at a time."""

import json
import random

import pytest

from jaxserve import Chat, Chunk
from jaxserve.core.outputs import FinishReason, join
from jaxserve.front.dialect import find_dialect
from jaxserve.front.replies import ReplyReader, reply_form
from tests.chats import CALLS, HELLO, TEMPLATES, TOOLS, WRITTEN

TYPES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "word": {"enum": ["1"]},
}
TYPES |= {"flag": {"type": "boolean"}, "list": {"type": "array"}, "named": {"allOf": [{"$ref": "#/$defs/a"}]}}
TYPES |= {"round": {"$ref": "#/properties/round"}}
ALL = [*TOOLS, {"function": {"name": "typed", "parameters": {"properties": TYPES, "$defs": {"a": {"const": "1"}}}}}]


def chunks_of(family, pieces, prompt_end=None, **chat):
    end = ("<think>\n" if family == "qwen3_5" else ":") if prompt_end is None else prompt_end
    reader = ReplyReader(reply_form(Chat(HELLO, **{"tools": ALL} | chat), find_dialect(TEMPLATES[family], {}), end))
    return [
        *(reader.split(Chunk(text=piece)) for piece in pieces),
        reader.split(Chunk(finish_reason=FinishReason.STOP)),
    ]


def read(family, text, **settings):
    results = []
    for pieces in [text], list(text), *([text[:cut], text[cut:]] for cut in range(len(text))):
        whole = join(chunks_of(family, pieces, **settings))
        assert [(call.index, len(call.id)) for call in whole.tool_calls] == [
            (n, 9) for n in range(len(whole.tool_calls))
        ]
        results.append((whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]))
    assert results == results[:1] * len(results)
    return results[0]


@pytest.mark.parametrize("family", WRITTEN)
def test_each_format_gives_the_same_calls(family):
    _, text, calls = read(family, WRITTEN[family])
    assert (text, [(name, json.loads(arguments)) for name, arguments in calls]) == ("", CALLS)


@pytest.mark.parametrize("family", WRITTEN)
def test_an_answer_that_is_cut_short_anywhere_keeps_what_it_had(family):
    whole = read(family, WRITTEN[family])[2]
    for end in range(len(WRITTEN[family])):
        calls = join(chunks_of(family, WRITTEN[family][:end])).tool_calls
        assert [call.name for call in calls] == [name for name, _ in whole[: len(calls)]]
        if family != "qwen3_5":  # whose half-written closing tag is taken for a value's end
            assert all(full.startswith(call.arguments) for call, (_, full) in zip(calls, whole, strict=False))


@pytest.mark.parametrize("family", WRITTEN)
def test_arguments_stream_before_the_call_has_ended(family):
    chunks = chunks_of(family, WRITTEN[family][: WRITTEN[family].index("rich")])[:-1]
    assert [(call.name, call.arguments) for call in join(chunks).tool_calls] == [("weather", '{"city": "Zü')]


CLOCK = [("clock", "{}")]


@pytest.mark.parametrize(
    ("family", "written", "expected"),
    [
        ("qwen", " Just text. <tool \n", ("", " Just text. <tool \n", [])),
        ("qwen", "<think>\na <tool_call> b\n</think>\n\n Yes", ("a <tool_call> b", " Yes", [])),
        ("qwen", "<think>never ends", ("never ends", "", [])),
        ("qwen", "A tag: <think>x</think>", ("", "A tag: <think>x</think>", [])),
        ("qwen", 'First.\n\n<tool_call>{"name":"clock"}</tool_call>\nThen.\n', ("", "First.\nThen.", CLOCK)),
        ("qwen", '<tool_call>{"arguments": {"a": [1]}, "name": "new"}</tool_call>', ("", "", [("new", '{"a": [1]}')])),
        ("qwen", '<tool_call>{"name": "clock", "arguments": "{\\"a\\": 1}"}', ("", "", [("clock", '{"a": 1}')])),
        ("qwen", "Use <tool_call> tags {as} shown", ("", "Use <tool_call> tags {as} shown", [])),
        ("qwen", '<tool_call>{"nom": 1}</tool_call>', ("", '<tool_call>{"nom": 1}</tool_call>', [])),
        ("qwen3_5", "Why?</think>So.", ("Why?", "So.", [])),
        ("qwen3_5", "Now.\n<tool_call><function=clock></tool_call>\n</think>\nOk", ("Now.", "Ok", CLOCK)),
        (
            "qwen3_5",
            "</think><tool_call><function=weather><parameter=city>\nOslo\n<parameter=days>\n2\n</function></tool_call>",
            ("", "", [("weather", '{"city": "Oslo", "days": 2}')]),
        ),
        ("llama", ' {"type": "function", "name": "clock", "parameters": {}}\n', ("", "", CLOCK)),
        ("llama", '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
        ("llama", '{"name": "clock"}; done', ("", "; done", CLOCK)),
        ("llama", "<|python_tag|>print(1)", ("", "<|python_tag|>print(1)", [])),
        ("mistral", "Sure[TOOL_CALLS]clock{}", ("", "Sure", CLOCK)),
        ("mistral", "[TOOL_CALLS]no call here", ("", "[TOOL_CALLS]no call here", [])),
    ],
)
def test_text_thoughts_and_calls_are_told_apart(family, written, expected):
    assert read(family, written) == expected


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", " 12\n\n<b>\\ ", " 12\n\n<b>\\ "),
        ("text", "", ""),
        ("maybe", "12", "12"),
        ("maybe", "None", None),
        ("word", "1", "1"),
        ("named", "1", "1"),
        ("round", "1", 1),
        ("flag", "True", True),
        ("list", '[1, "a"]', [1, "a"]),
        ("list", "[1,", "[1,"),
        ("unknown", "1.5", 1.5),
    ],
)
def test_a_tagged_value_gets_the_type_of_its_schema(key, written, value):
    text = f"</think><tool_call><function=typed><parameter={key}>\n{written}\n</parameter></function></tool_call>"
    assert json.loads(read("qwen3_5", text)[2][0][1]) == {key: value}


def test_only_what_the_chat_allows_is_read():
    assert [name for name, _ in read("qwen", WRITTEN["qwen"], parallel_tool_calls=False)[2]] == ["weather"]
    assert read("qwen", WRITTEN["qwen"], tool_choice="none") == ("", WRITTEN["qwen"], [])
    assert read("qwen", "<think>a</think>", prompt_end="</think>\n\n") == ("", "<think>a</think>", [])
    assert reply_form(Chat(HELLO), find_dialect(TEMPLATES["llama"], {}), ":") is None


@pytest.mark.parametrize("family", WRITTEN)
def test_damaged_answers_read_the_same_however_they_are_cut(family):
    generator = random.Random(0)
    for _ in range(150):
        text = WRITTEN[family]
        for _ in range(3):
            cut, start = generator.randrange(len(text)), generator.randrange(len(text))
            text = text[:cut] + text[start : start + generator.randrange(15)] + text[cut + generator.randrange(6) :]
        whole, single = (join(chunks_of(family, pieces)) for pieces in ([text], text))
        assert (whole.reasoning, whole.text) == (single.reasoning, single.text)
        assert [(one.name, one.arguments) for one in whole.tool_calls] == [
            (one.name, one.arguments) for one in single.tool_calls
        ]
