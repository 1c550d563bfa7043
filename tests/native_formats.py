"""The formats of gpt-oss, Gemma 4, DeepSeek, Kimi and GLM, under vLLM's names for their parsers.

Each has a writer of calls as its models write them, and a small template that refuses, drops or moves what the
published one does.
"""

import json

from tokenizers import AddedToken

from tests import tiny
from tests.strict_templates import refuse

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT_MESSAGE = "<|end|><|start|>assistant"
GEMMA_QUOTE = '<|"|>'
CALLS, END_CALLS, CALL, END_CALL, SEPARATOR, OUTPUT = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep", "output begin")
)
SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"

_SPECIAL = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
_SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE, "<|tool_response>", "<turn|>"]
_SPECIAL += ["<|im_end|>", "<|user|>", "<|observation|>"]
_PLAIN = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
]
_PLAIN += [CALLS, END_CALLS, CALL, END_CALL, SEPARATOR, OUTPUT, SECTION, END_SECTION]
_PLAIN += ["<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"]
TOKENS = _SPECIAL + _PLAIN


def tokenizer():
    """As in the real ones, Harmony's and Gemma's markers are special tokens, which decoding would skip."""
    made = tiny.byte_tokenizer()
    made.add_special_tokens(_SPECIAL)
    made.add_tokens([AddedToken(word, normalized=False) for word in _PLAIN])
    return made


def _dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _gemma_value(value):
    if isinstance(value, dict):
        keys = [key if key.isalnum() else _gemma_value(key) for key in value]
        return "{" + ",".join(f"{key}:{_gemma_value(one)}" for key, one in zip(keys, value.values(), strict=True)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma_value, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


def _gemma(calls, dumps=_dumps):
    return "".join(f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>" for name, arguments in calls)


def _glm(line_end):
    def write(calls, dumps=_dumps):
        def body(arguments):
            texts = {key: value if isinstance(value, str) else dumps(value) for key, value in arguments.items()}
            tags = [(f"<arg_key>{key}</arg_key>", f"<arg_value>{text}</arg_value>") for key, text in texts.items()]
            return "".join(tag + line_end for pair in tags for tag in pair)

        return line_end.join(f"<tool_call>{name}{line_end}{body(arguments)}</tool_call>" for name, arguments in calls)

    return write


def _deepseek_v3(calls, dumps=_dumps):
    texts = [f"{CALL}function{SEPARATOR}{name}\n```json\n{dumps(given)}\n```{END_CALL}" for name, given in calls]
    return CALLS + "\n".join(texts) + END_CALLS


def _deepseek_v31(calls, dumps=_dumps):
    return CALLS + "".join(f"{CALL}{name}{SEPARATOR}{dumps(given)}{END_CALL}" for name, given in calls) + END_CALLS


def _kimi(calls, dumps=_dumps):
    texts = [f"functions.{name}:{n}<|tool_call_argument_begin|>{dumps(given)}" for n, (name, given) in enumerate(calls)]
    return SECTION + "".join(f"<|tool_call_begin|>{text}<|tool_call_end|>" for text in texts) + END_SECTION


def _harmony(calls, dumps=_dumps):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return NEXT_MESSAGE.join(header.format(name) + dumps(arguments) for name, arguments in calls)


WRITERS = {
    "openai": _harmony,
    "gemma4": _gemma,
    "deepseek_v3": _deepseek_v3,
    "deepseek_v31": _deepseek_v31,
    "kimi_k2": _kimi,
    "glm45": _glm("\n"),
    "glm47": _glm(""),
}

_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
_EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"


def _prompt(text):
    return "{% endfor %}{% if add_generation_prompt %}" + text + "{% endif %}"


def _glm_template(line_end, generation_prompt):
    return (
        _TOOLS
        + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
        + "{{ '<|user|>' if m.role == 'user' else '<' + m.role + '>' }}{{ m.reasoning_content }}"
        + "{{ m.content.split('</think>')[-1] if m.role == 'assistant' and m.reasoning_content is undefined"
        + " else m.content }}"
        + _EACH_CALL
        + "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}"
        + f"<arg_key>{{{{ k }}}}</arg_key>{line_end}<arg_value>{{{{ v }}}}</arg_value>"
        + "{% endfor %}</tool_call>{% endfor %}"
        + _prompt(generation_prompt)
    )


def _deepseek_template(call, generation_prompt):
    """It has no place for tools, moves system prompts to the front, and fails on arguments that are not text."""
    return (
        "{% for m in messages if m.role == 'system' %}{{ m.content }} {% endfor %}"
        + "{% for m in messages if m.role != 'system' %}"
        + f"{{{{ '{OUTPUT}' if m.role == 'tool' else '<' + m.role + '>' }}}}"
        + "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
        + f"{_EACH_CALL}{CALLS}{call}{{{{ '' + f.arguments }}}}{{% endfor %}}"
        + _prompt(generation_prompt)
    )


TEMPLATES = {
    # It shows one call a turn, and the text beside it only until an answer follows.
    "openai": "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    + "{{ messages[0].content if messages[0].role == 'system' }}"
    + "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    + "{% for p in t.function.parameters.properties.values() if p.enum and p.default is defined %}"
    + "{{ 'default: ' + p.default }}{% endfor %}{% endfor %}"
    + "{% for m in messages %}"
    + refuse(f"m.role == 'assistant' and '{FINAL}' in m.content", "a channel is in the content")
    + refuse("m.tool_calls and m.content and m.thinking", "content or thinking")
    + refuse("m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool')", "no call")
    + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    + "{% if (m.content or m.thinking) and not messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
    + " | rejectattr('tool_calls') | list %}"
    + f"<|start|>assistant{ANALYSIS}{{{{ m.content or m.thinking }}}}<|end|>{{% endif %}}"
    + "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
    + f"<|call|>{{% elif m.role == 'assistant' %}}<|start|>assistant{FINAL}{{{{ m.content }}}}<|end|>"
    + "{% elif m.role in ['user', 'tool'] %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    + _prompt("<|start|>assistant"),
    # It shows results only with their calls, and the text of a turn after both.
    "gemma4": _TOOLS
    + "{% for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>"
    + "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    + _EACH_CALL
    + "<|tool_call>call:{{ f.name }}{{ f.arguments | tojson }}<tool_call|>{% endfor %}"
    + "{% set scan = namespace(open=m.tool_calls) %}{% for r in messages[loop.index:] %}"
    + "{% set scan.open = scan.open and r.role == 'tool' %}{{ '<|tool_response>' + r.content if scan.open }}"
    + "{% endfor %}{{ m.content.split('<|channel>')[0] if m.role == 'assistant' else m.content }}<turn|>{% endif %}"
    + _prompt("<assistant>"),
    "deepseek_v3": _deepseek_template("{{ f.name }}```json", "<assistant><think>\n"),
    "deepseek_v31": "{% if thinking is not defined %}{% set thinking = false %}{% endif %}"
    + _deepseek_template("{{ f.name }}", "<assistant>{{ '<think>' if thinking else '</think>' }}"),
    "kimi_k2": _TOOLS
    + "{% for m in messages %}<{{ m.role }}>"
    + "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    + "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}"
    + f"{_EACH_CALL}{SECTION}{{{{ call.id }}}}{{{{ f.arguments | tojson }}}}{{% endfor %}}<|im_end|>"
    + _prompt("<assistant>"),
    "glm45": _glm_template("\n", "<assistant>"),
    "glm47": _glm_template("", "<assistant><think>"),
}
# How a model begins its reply to those prompts with the thought `Hm.`, if thinking is enabled.
THOUGHTS = dict.fromkeys(["deepseek_v3", "deepseek_v31", "glm47"], "Hm.</think>")
THOUGHTS |= {"openai": f"{ANALYSIS}Hm.{NEXT_MESSAGE}", "gemma4": "<|channel>thought\nHm.\n<channel|>"}
THOUGHTS |= {"kimi_k2": "<think>Hm.</think>", "glm45": "\n<think>Hm.</think>\n"}
