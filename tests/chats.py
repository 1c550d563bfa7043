"""A small template in each call format, and what a model of that family would write."""

from tokenizers import AddedToken

from tests import tiny

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 12},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city", "days"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
HELLO = [{"role": "user", "content": "Hi"}]

_TURNS = (
    "{% for t in tools or [] %}{{ t.function | tojson }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: {{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% set f = call.function %}CALL{% endfor %}\n{% endfor %}assistant:"
)
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }} }'
_TAGS = "<function={{ f.name }}>{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
_NO_THOUGHT = "{% if enable_thinking is false %}<think></think>\n\n"
TEMPLATES = {
    "qwen": _TURNS.replace("CALL", f"<tool_call>{_JSON}</tool_call>") + _NO_THOUGHT + "{% endif %}",
    "qwen3_5": _TURNS.replace("CALL", f"<tool_call>{_TAGS}</tool_call>")
    + _NO_THOUGHT
    + "{% else %}<think>\n{% endif %}",
    "llama": "Environment: ipython " + _TURNS.replace("CALL", _JSON.replace('"arguments"', '"parameters"')),
    "mistral_list": _TURNS.replace("CALL", f"[TOOL_CALLS][{_JSON}]"),
    "mistral": _TURNS.replace("CALL", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "plain": tiny.TEMPLATE,
}

_ARGUMENTS = '{"city": "Zürich \\"}", "days": 3}'
CALLS = [("weather", {"city": 'Zürich "}', "days": 3}), ("clock", {})]
_QWEN = f'<tool_call>\n{{"name": "weather", "arguments": {_ARGUMENTS}}}\n</tool_call>\n'
_QWEN += '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
WRITTEN = {
    "qwen": _QWEN,
    "qwen3_5": 'Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nZürich "}\n</parameter>\n'
    "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "llama": f'<|python_tag|>{{"name": "weather", "parameters": {_ARGUMENTS}}}; '
    '{"name": "clock", "parameters": {}}',
    "mistral_list": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {_ARGUMENTS}, "id": "a"}}, {{"name": "clock"}}]',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{{}}",
    "plain": _QWEN,
}


def marked_tokenizer():
    """As in the real ones, Qwen's markers are plain added tokens and the others' are special."""
    tokenizer = tiny.byte_tokenizer()
    plain = "<tool_call>", "</tool_call>", "<think>", "</think>"
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in plain])
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"])
    return tokenizer


def write_model(folder):
    config = tiny.LLAMA | {"vocab_size": tiny.VOCAB + 8, "max_position_embeddings": 2048}
    return tiny.write_model(folder, config, tokenizer=marked_tokenizer())
