"""Any thought, text and calls, written in each format and cut into any tokens, come back the same."""

import json
import random
import re
from itertools import pairwise

import pytest

from jaxserve import Chat, Chunk
from jaxserve.core.outputs import FinishReason, join
from jaxserve.text.reply_parser import ReplyParser, reply_form
from jaxserve.text.tool_formats import find_tool_format
from tests.chats import HELLO
from tests.native_formats import ANALYSIS, FINAL, GEMMA_QUOTE, NEXT_MESSAGE, TOKENS, WRITERS

MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<function=write>", "</function>", "</parameter>"]
MARKERS += ["<parameter=x>", '<parameter name="x">', "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
MARKERS += ['{"name": "write"', "[THINK]", "[/THINK]"]
MARKERS += [*(word for word in TOKENS if word not in MARKERS), "```", "call:write{", " to=functions.write"]
PLAIN = [
    "a",
    "Zürich",
    "😀",
    "12",
    "true",
    " ",
    "\n",
    "\t",
    "\\",
    "\\u",
    "\\n",
    "\x00",
    *"\"'{}[](),;:<>=",
    "</",
    "[TOOL",
]
KINDS = {"path": "string", "text": "string", "count": "integer", "flag": "boolean", "rows": "array", "map": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}}
ENDS_A_VALUE = r"(\n</parameter>|</parameter>\n)\s*(<parameter=|</function>|</?tool_call>|</think>)"
NAMES = "write", "files.remove"
CHAT = Chat(HELLO, tools=[{"function": {"name": name, "parameters": SCHEMA}} for name in NAMES])


def string(generator, words=PLAIN + MARKERS):
    return "".join(generator.choices(words, k=generator.randrange(8)))


def value(generator, kind, depth=2):
    def inner():
        kinds = ["string", "integer", "boolean", "null", *["array", "object"] * bool(depth)]
        return value(generator, generator.choice(kinds), depth - 1)

    match kind:
        case "array":
            return [inner() for _ in range(generator.randrange(3))]
        case "object":
            return {generator.choice(["name", string(generator)]): inner() for _ in range(generator.randrange(3))}
    return {"string": string(generator), "integer": generator.randint(-99, 99), "boolean": True, "null": None}[kind]


def calls(generator):
    def arguments():
        return {key: value(generator, KINDS[key]) for key in generator.sample(list(KINDS), generator.randrange(4))}

    return [(generator.choice(NAMES), arguments()) for _ in range(generator.randrange(4))]


def dumps(generator, value):
    return json.dumps(value, ensure_ascii=generator.random() < 0.3, indent=generator.choice([None, None, 1]))


def envelope(generator, name, arguments, key="arguments"):
    return dumps(generator, dict(generator.sample([("name", name), (key, arguments)], 2)))


def hermes(generator, calls):
    return "\n".join(f"<tool_call>\n{envelope(generator, *call)}\n</tool_call>" for call in calls)


def qwen3_coder(generator, calls):
    def parameter(key, value):
        return f"<parameter={key}>\n{value if isinstance(value, str) else dumps(generator, value)}\n</parameter>\n"

    bodies = [f"<function={name}>\n{''.join(parameter(*one) for one in given.items())}" for name, given in calls]
    return "\n".join(f"<tool_call>\n{body}</function>\n</tool_call>" for body in bodies)


def llama(generator, calls):
    return "<|python_tag|>" + "; ".join(envelope(generator, *call, "parameters") for call in calls)


def mistral_list(generator, calls):
    return f"[TOOL_CALLS][{', '.join(envelope(generator, *call) for call in calls)}]"


def mistral(generator, calls):
    return "".join(f"[TOOL_CALLS]{name}[ARGS]{dumps(generator, arguments)}" for name, arguments in calls)


def pythonic(generator, calls):
    keywords = [", ".join(f"{key}={value!r}" for key, value in arguments.items()) for _, arguments in calls]
    return f"[{', '.join(f'{name}({given})' for (name, _), given in zip(calls, keywords, strict=True))}]"


FORMATS = {
    hermes: find_tool_format("", {}, "hermes", "qwen3"),
    qwen3_coder: find_tool_format("", {}, "qwen3_coder", "qwen3"),
    llama: find_tool_format("", {}, "llama3_json", "deepseek_r1"),
    mistral_list: find_tool_format("", {}, "mistral", "mistral"),
    mistral: find_tool_format("[ARGS]", {}, "mistral", "mistral"),
    pythonic: find_tool_format("", {}, "pythonic", "qwen3"),
}


def native(parser):
    def write(generator, calls):
        return WRITERS[parser](calls, lambda value: dumps(generator, value))

    write.__name__ = parser
    return write


FORMATS |= {
    native(parser): find_tool_format("", {}, parser, "gemma4" if parser == "gemma4" else "deepseek_r1")
    for parser in WRITERS
    if parser != "openai"
}


def is_ambiguous(format, calls):
    """With no escapes, a value that holds the very text which would end it cannot be told from its end."""
    values = [value for _, arguments in calls for value in arguments.values()]
    if format == "gemma4":
        return json.dumps(GEMMA_QUOTE)[1:-1] in json.dumps(values)
    if format.startswith("glm"):
        texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return any(re.search(r"</arg_value>\s*(<arg_key>|</?tool_call>|</think>)", text) for text in texts)
    lines = [f"\n{value}\n" for value in values if isinstance(value, str) and format == "qwen3_coder"]
    return any(re.search(ENDS_A_VALUE, text) or "write>\n<p" in text for text in lines)


def read_in_pieces(generator, form, reply):
    cuts = sorted(generator.choices(range(len(reply) + 1), k=generator.choice([0, 3, len(reply)])))
    reader = ReplyParser(form)
    chunks = [reader.split(Chunk(text=reply[start:end])) for start, end in pairwise([0, *cuts, len(reply)])]
    whole = join([*chunks, reader.split(Chunk(finish_reason=FinishReason.STOP))])
    return whole.reasoning, whole.text, [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]


@pytest.mark.parametrize("write", FORMATS, ids=lambda write: write.__name__)
def test_any_reply_comes_back_the_same(write, cases=250):
    tool_format = FORMATS[write]
    opener, closer = tool_format.think
    words = [word for word in PLAIN + MARKERS if word != closer]
    for seed in range(cases):
        generator = random.Random(seed)
        called, sketched = calls(generator), calls(generator)
        if is_ambiguous(write.__name__, called + sketched):
            continue
        # Text may hold any marker, as long as a word follows the one that would open a call.
        prose = [f"{word} x." if word == tool_format.calls.markers.opener else word for word in words]
        text = f"So{string(generator, prose)}." * (generator.random() < 0.5 and not (called and write is pythonic))
        sketch = write(generator, sketched).replace(closer, "") if sketched else ""
        thought = f"Hm{string(generator, words)}{sketch}{string(generator, words)}." * (generator.random() < 0.5)
        reply = f"{opener}\n{thought}\n{closer}\n\n" * bool(thought) + text
        reply += "\n" + write(generator, called) if called else ""
        returned = read_in_pieces(generator, reply_form(CHAT, tool_format, ":"), reply)
        assert returned == (thought, text, called), (seed, reply)


def test_any_reply_in_channels_comes_back_the_same(cases=250):
    form = reply_form(CHAT, find_tool_format("", {}, "openai"), "<|start|>assistant")
    # A body may hold any marker, as long as a word follows one that would end it.
    words = [f"{word}x" if word in ("<|end|>", "<|call|>", "<|return|>") else word for word in PLAIN + MARKERS]
    for seed in range(cases):
        generator = random.Random(seed)
        called = calls(generator)
        thought, text = (string(generator, words) * (generator.random() < 0.7) for _ in range(2))
        header = "<|channel|>commentary<|message|>" if called else FINAL
        messages = [ANALYSIS + thought] * bool(thought) + [header + text] * bool(text)
        for name, arguments in called:
            parts = generator.sample([f" to=functions.{name}", "<|channel|>commentary"], 2)
            content_type = generator.choice(["", " json", " <|constrain|>json", "<|constrain|> json"])
            messages.append(f"{''.join(parts)}{content_type}<|message|>{dumps(generator, arguments)}")
        reply = NEXT_MESSAGE.join(messages)
        assert read_in_pieces(generator, form, reply) == (thought, text, called), (seed, reply)
