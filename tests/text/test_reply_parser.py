"""The reader of thoughts and calls. Every case is read whole, cut at every place, and a character at a time."""

import json
import random
from typing import get_args, get_type_hints

import pytest

from jaxserve import Chat, Chunk
from jaxserve.config.options import Options
from jaxserve.core.outputs import FinishReason, join
from jaxserve.text.reply_parser import ReplyParser, reply_form
from jaxserve.text.scanner import Scanner
from jaxserve.text.tool_formats import LLAMA, MISTRAL, QWEN, REASONING_PARSERS, TOOL_CALL_PARSERS, find_tool_format
from tests.chats import CALLS, HELLO, TEMPLATES, TOOLS, WRITTEN

TYPES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "word": {"enum": ["1"]},
}
TYPES |= {"flag": {"type": "boolean"}, "list": {"type": "array"}, "named": {"allOf": [{"$ref": "#/$defs/a"}]}}
TYPES |= {"either": {"anyOf": [{"properties": {"a": {"type": "integer"}}}, {"additionalProperties": TYPES["text"]}]}}
TYPES |= {"round": {"$ref": "#/properties/round"}}
ALL = [*TOOLS, {"function": {"name": "typed", "parameters": {"properties": TYPES, "$defs": {"a": {"const": "1"}}}}}]


def chunks_of(family, pieces, prompt_end=None, parser="auto", constrained=False, reason=FinishReason.STOP, **chat):
    end = ("<think>\n" if family == "qwen3_5" else ":") if prompt_end is None else prompt_end
    form = reply_form(Chat(HELLO, **{"tools": ALL} | chat), find_tool_format(TEMPLATES[family], {}, parser), end)
    reader = ReplyParser(form, constrained)
    return [*(reader.split(Chunk(text=piece)) for piece in pieces), reader.split(Chunk(finish_reason=reason))]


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
        calls = join(chunks_of(family, WRITTEN[family][:end], reason=FinishReason.LENGTH)).tool_calls
        assert [call.name for call in calls] == [name for name, _ in whole[: len(calls)]]
        assert all(full.startswith(call.arguments) for call, (_, full) in zip(calls, whole, strict=False))


@pytest.mark.parametrize("family", WRITTEN)
def test_arguments_parse_wherever_the_model_stops(family):
    for end in range(len(WRITTEN[family])):
        for call in join(chunks_of(family, [WRITTEN[family][:end]])).tool_calls:
            assert isinstance(json.loads(call.arguments), dict)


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
        ("qwen", '<tool_call>{"arguments": {"a": [1]}, "name": "clock"}', ("", "", [("clock", '{"a": [1]}')])),
        ("qwen", '<tool_call>{"name": "clock", "arguments": "{\\"a\\": 1}"}', ("", "", [("clock", '{"a": 1}')])),
        ("qwen", "Use <tool_call> tags {as} shown", ("", "Use <tool_call> tags {as} shown", [])),
        ("qwen", '<tool_call>{"nom": 1}</tool_call>', ("", '<tool_call>{"nom": 1}</tool_call>', [])),
        ("qwen3_5", "Why?</think>So.", ("Why?", "So.", [])),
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
        ("either", '{"a": "1"}', {"a": "1"}),
        ("unknown", "1.5", 1.5),
    ],
)
def test_a_tagged_value_gets_the_type_of_its_schema(key, written, value):
    text = f"</think><tool_call><function=typed><parameter={key}>\n{written}\n</parameter></function></tool_call>"
    assert json.loads(read("qwen3_5", text)[2][0][1]) == {key: value}


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def tagged(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return hermes(f"<function={name}>\n{parameters}</function>")


SKETCHES = [hermes('{"name": "weather", "arguments": {"city": "Oslo"}}'), tagged("weather", city="Oslo")]
OSLO = [("weather", '{"city": "Oslo"}')]


@pytest.mark.parametrize("sketch", SKETCHES)
def test_a_call_in_a_thought_counts_only_if_the_thought_never_closes(sketch):
    thought = f"I could:\n{sketch}\nNo."
    assert read("qwen3_5", f"{thought}\n</think>\n\nDone.") == (thought, "Done.", [])
    real = f"{thought}\n</think>\n\n{tagged('clock')}"
    assert read("qwen3_5", real, parallel_tool_calls=False) == (thought, "", CLOCK)
    assert read("qwen3_5", f"Now.\n{sketch}") == ("Now.", "", OSLO)
    assert read("qwen3_5", thought, reason=FinishReason.LENGTH) == (thought, "", [])


def test_only_a_sound_call_can_hide_the_end_of_a_thought():
    value = "a\n</think>\nb"
    assert read("qwen3_5", tagged("typed", text=value)) == ("", "", [("typed", json.dumps({"text": value}))])
    sketch = "<tool_call>\n<function=typed>\n<parameter=text>\nor not"
    assert read("qwen3_5", f"{sketch}</think>\n\n{tagged('clock')}") == (sketch, "", CLOCK)


@pytest.mark.parametrize("call", [hermes('{"name": "remove", "arguments": {"path": "a"}}'), tagged("remove", path="a")])
def test_a_tool_that_was_not_offered_is_never_called(call):
    assert read("qwen", call) == ("", call, [])
    assert read("qwen", f"{call}\n{SKETCHES[0]}", parallel_tool_calls=False) == ("", call, OSLO)


@pytest.mark.parametrize(
    "value",
    [
        'Write <parameter name="x">3</parameter> there',
        'a\n<parameter name="x">3</parameter>\nb',
        "Write <parameter=flag>3</parameter></function></tool_call> there",
        "a\n</function>\n</tool_call>\nb",
        f"For example:\n{tagged('clock')}\nand so on",
    ],
)
def test_a_tagged_string_may_hold_tags(value):
    _, text, calls = read("qwen", tagged("typed", text=value, flag="true") + tagged("clock"))
    assert (text, json.loads(calls[0][1]), calls[1:]) == ("", {"text": value, "flag": True}, CLOCK)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"city": "Oslo"', {"city": "Oslo"}),
        ('{"city": "Oslo"}', {"city": "Oslo"}),
        ('{"city": "Oslo",}}}', {"city": "Oslo"}),
        ("{'city': 'Oslo', 'days': '3'}}", {"city": "Oslo", "days": 3}),
        ('{"city": 12, "days": null}}', {"city": "12"}),
        ('{"city": "a "b"\nc"}}', {"city": 'a "b"\nc'}),
        ('{"days": 3, "city": Oslo}}', {"days": 3, "invalid_json": '"city": Oslo}}'}),
        ('{"city": "Osl', {"city": "Osl\n", "invalid_json": ""}),
    ],
)
def test_a_malformed_call_spoils_nothing_round_it(written, arguments):
    broken = hermes('{"name": "weather", "arguments": ' + written)
    _, text, calls = read("qwen", f"First.\n{broken}\n{SKETCHES[0]}\nLast.")
    assert (text, json.loads(calls[0][1]), calls[1:]) == ("First.\nLast.", arguments, OSLO)


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("llama", '{"name": "weather", "parameters": {"city": "Oslo"; {"name": "clock", "parameters": {}}'),
        ("mistral_list", '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, {"name": "clock"}]'),
        ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"[TOOL_CALLS]clock[ARGS]{}'),
        ("qwen", "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</tool_call>\n" + tagged("clock")),
    ],
)
def test_a_call_that_lacks_its_end_leaves_the_next_one_whole(family, written):
    assert read(family, written) == ("", "", OSLO + CLOCK)


@pytest.mark.parametrize("answer", [json.dumps({"how": hermes("{'name': 'clock'}")}), '{"name": "clock"}'])
def test_no_marker_counts_in_an_answer_of_the_callers_own_form(answer):
    assert read("qwen", answer, constrained=True) == ("", answer, [])
    assert read("qwen", SKETCHES[0], constrained=True) == ("", "", OSLO)


def test_a_named_parser_overrides_the_template():
    assert read("llama", SKETCHES[0], parser="hermes") == ("", "", OSLO)
    assert read("qwen", "[weather(city='Oslo'), clock()]", parser="pythonic") == ("", "", OSLO + CLOCK)
    assert read("qwen", '[weather(city="""Oslo""")]', parser="pythonic") == ("", "", OSLO)
    assert read("qwen", "clock() tells the time", parser="pythonic") == ("", "clock() tells the time", [])
    assert find_tool_format(TEMPLATES["mistral"], {}, "mistral").calls == MISTRAL
    assert find_tool_format(TEMPLATES["mistral"], {}, "hermes").calls == QWEN._replace(history=MISTRAL.history)
    assert find_tool_format("{{ tools }}", {}, "llama3_json", "mistral")[:3] == (LLAMA, True, ("[THINK]", "[/THINK]"))


def test_the_options_name_every_parser():
    for name, parsers in ("tool_call_parser", TOOL_CALL_PARSERS), ("reasoning_parser", REASONING_PARSERS):
        assert get_args(get_type_hints(Options)[name]) == ("auto", *parsers)


OPEN_JSON = '<tool_call>{"name": "typed", "arguments": {"text": '
OPEN_TAG = "<tool_call><function=typed><parameter=text>\n"


@pytest.mark.parametrize(
    ("family", "start", "repeated"),
    [
        ("qwen", "", "<tool_call>"),
        ("qwen", "<tool_call>", " "),
        ("qwen", "", '<tool_call>{"arguments": ['),
        ("qwen", "", OPEN_JSON + "'a"),
        ("qwen", OPEN_JSON + '"', "</tool_call>"),
        ("qwen", OPEN_JSON + '"', '" ; '),
        ("qwen", OPEN_JSON, "["),
        ("qwen", OPEN_TAG, "\n</function>"),
        ("qwen", OPEN_TAG, "</parameter>\n<parameter="),
        ("qwen", "", OPEN_TAG + "a\n</tool_call>"),
        ("qwen3_5", "", SKETCHES[1] + "No."),
        ("llama", "", '{"name": "a"};'),
        ("mistral", "", "[TOOL_CALLS]clock[ARGS]{'a': '"),
    ],
)
@pytest.mark.parametrize("whole", [False, True])
def test_the_work_grows_no_faster_than_the_reply(family, start, repeated, whole, monkeypatch):
    """The work is counted in characters that the reader looks at."""
    look, sizes = Scanner._slice, []
    monkeypatch.setattr(Scanner, "_slice", lambda *given: sizes.append(len(text := look(*given)) + 1) or text)

    def work(length):
        sizes.clear()
        text = start + repeated * (length // len(repeated))
        chunks_of(family, [text] if whole else [text[place : place + 5] for place in range(0, len(text), 5)])
        return sum(sizes)

    assert work(8000) < 5 * work(2000)


def test_only_what_the_chat_allows_is_read():
    assert [name for name, _ in read("qwen", WRITTEN["qwen"], parallel_tool_calls=False)[2]] == ["weather"]
    assert read("qwen", WRITTEN["qwen"], tool_choice="none") == ("", WRITTEN["qwen"], [])
    assert read("qwen", "<think>a</think>", prompt_end="</think>\n\n") == ("", "<think>a</think>", [])
    assert reply_form(Chat(HELLO), find_tool_format(TEMPLATES["llama"], {}), ":") is None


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
        assert all(isinstance(json.loads(call.arguments), dict) for call in whole.tool_calls)
