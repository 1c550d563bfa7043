"""Small chat templates that refuse, or leave out, what each family's published one does."""

_SPLIT = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set turns = messages if system is none else messages[1:] %}"
)
_SYSTEM = "{% if system is not none %}<system>{{ system }}{% endif %}"
_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
_END = "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
_TURN = "<{{ m.role }}>{{ m.content }}"


def refuse(condition, reason):
    return f"{{% if {condition} %}}{{{{ raise_exception('{reason}') }}}}{{% endif %}}"


def _calls(opener):
    return f"{{% for call in m.tool_calls or [] %}}{opener}{{{{ call.function | tojson }}}}{{% endfor %}}"


def _alternating(which="true"):
    wrong = "m.role != ('user' if loop.index is odd else 'assistant')"
    return f"{{% for m in turns if {which} %}}" + refuse(wrong, "turns must alternate") + "{% endfor %}"


_ACROSS_CALLS = _alternating("m.role != 'tool' and not m.tool_calls")
_NINE = "{% for id in (m.tool_calls or []) | map(attribute='id') %}" + refuse("id | length != 9", "id") + "{% endfor %}"
_QWEN_TURN = (
    "{% set cut = m.role == 'assistant' and m.reasoning_content is undefined %}"
    "<{{ m.role }}>{{ m.content.split('</think>')[-1] if cut else m.content }}" + _calls("<tool_call>")
)

STRICT = {
    # It skips a role that it does not know, and what looks like a thought.
    "qwen3": _TOOLS
    + "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    + _QWEN_TURN
    + _END,
    "qwen3_5": _SPLIT
    + "{% for m in turns if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% else %}"
    + "{{ raise_exception('the user must speak') }}{% endfor %}"
    + _SYSTEM
    + _TOOLS
    + "{% for m in turns %}"
    + refuse("m.role not in ['user', 'assistant', 'tool']", "a role is out of place")
    + _QWEN_TURN
    + _END,
    "qwq": _TOOLS + "{% for m in messages %}" + _QWEN_TURN.replace(" and m.reasoning_content is undefined", "") + _END,
    "qwen3_coder": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    + "{{ t.function.parameters.properties | tojson }}{% endfor %}{% for m in messages %}"
    + _QWEN_TURN
    + _END,
    # With tools it takes the first turn for the user's. It has one call a turn, and no text beside it.
    "llama3": _SPLIT
    + _SYSTEM
    + "{% if tools %}ipython"
    + refuse("not turns", "the tools need a turn")
    + _TOOLS
    + "<user>{{ turns[0].content }}{% endif %}{% for m in turns[1 if tools else 0:] %}"
    + refuse("m.tool_calls and m.tool_calls | length > 1", "one call a turn")
    + f"{{% if m.tool_calls %}}{_calls('<assistant>')}{{% else %}}{_TURN}{{% endif %}}"
    + _END,
    # The system prompt is a part of the first turn.
    "gemma3": _SPLIT
    + _alternating()
    + "{% for m in turns %}<{{ m.role }}>{{ system if loop.first and system }}{{ m.content }}"
    + _END,
    # It has no system role.
    "mixtral": "{% set turns = messages %}" + _alternating() + "{% for m in turns %}" + _TURN + _END,
    # The tools go with the user's last message, and the system prompt too if nothing follows that.
    "mistral_nemo": _SPLIT
    + _ACROSS_CALLS
    + "{% set asked = turns | selectattr('role', 'eq', 'user') | list %}{% for m in turns %}"
    + _NINE
    + f"{{% if m.role == 'user' and m == asked[-1] %}}{_TOOLS}{{% if loop.last %}}{_SYSTEM}{{% endif %}}{{% endif %}}"
    + f"{{% if m.tool_calls %}}{_calls('[TOOL_CALLS]')}{{% else %}}{_TURN}{{% endif %}}"
    + _END,
    "ministral3": _SPLIT
    + _ACROSS_CALLS
    + _SYSTEM
    + _TOOLS
    + "{% for m in turns %}"
    + refuse("m.role == 'assistant' and not m.content and not m.tool_calls", "an answer is empty")
    + _TURN
    + _calls("[TOOL_CALLS][ARGS]")
    + _END,
}
