"""Tool round trips through OpenAI's SDK and over gRPC, with each family's answer forced token by token."""

import json
import re

import pytest

from jaxserve import LLM, Chat, InvalidArgument, SamplingParams
from tests import chats, tiny
from tests.chats import CALLS, HELLO, TEMPLATES, TOOLS, WRITTEN
from tests.scripted import script
from tests.server.helpers import scripted_server

FAMILY = "qwen3_5"
ASK = {"model": "tiny", "tools": TOOLS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    flags = "--served-model-name tiny --enable-auto-tool-choice --tool-call-parser qwen3_coder --reasoning-parser qwen3"
    with scripted_server(folder, *flags.split(), "--dtype", "float16", "--chat-template", TEMPLATES[FAMILY]) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def answer(tmp_path):
    """A salt that makes the model write a text. The ids are too many for a salt, and so go through a file."""

    def salt(text):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_text(json.dumps([*chats.marked_tokenizer().encode(text).ids, tiny.END]))
        return script(force=str(path))

    return salt


@pytest.mark.parametrize("stream", [False, True])
def test_round_trip_through_the_sdk(api, web, answer, stream):
    def ask(messages, text):
        settings = ASK | {"messages": messages, "extra_body": {"cache_salt": answer(text)}}
        if not stream:
            return api.chat.completions.create(**settings).choices[0]
        with api.chat.completions.stream(**settings) as events:
            return events.get_final_completion().choices[0]

    first = ask(HELLO, WRITTEN[FAMILY])
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning, first.message.content or None) == ("tool_calls", "Hm.", None)
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS

    results = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in calls]
    last = ask([*HELLO, first.message, *results], "</think>Sunny.")
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "Sunny.", None)

    tokens = web.post("/tokenize", json=ASK | {"messages": [*HELLO, first.message.to_dict(), *results]}).json()[
        "tokens"
    ]
    prompt = chats.marked_tokenizer().decode(tokens)
    for part in "The forecast", "Hm.<tool_call><function=weather>", "<parameter=days>3<", f"tool{calls[1].id}: fine":
        assert part in prompt


def test_round_trip_over_grpc(client, answer):
    chunks = list(client.stream(Chat(HELLO, tools=TOOLS), cache_salt=answer(WRITTEN[FAMILY])))
    assert "".join(call.arguments for chunk in chunks for call in chunk.tool_calls if call.index == 1) == "{}"
    (output,) = client.generate(Chat(HELLO, tools=TOOLS), cache_salt=answer(WRITTEN[FAMILY]))
    assert (output.reasoning, output.text, [call.name for call in output.tool_calls]) == (
        "Hm.",
        "",
        ["weather", "clock"],
    )

    call = output.tool_calls[0]
    called = {
        "role": "assistant",
        "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}],
    }
    messages = [*HELLO, called, {"role": "tool", "tool_call_id": call.id, "content": "fine"}]
    chat = Chat(messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": False})
    prompt = chats.marked_tokenizer().decode(client.tokenize(chat))
    assert "<parameter=days>3<" in prompt and prompt.endswith(f"tool{call.id}: fineassistant:<think></think>\n\n")
    (output,) = client.generate(chat, cache_salt=answer("Sunny."))
    assert (output.reasoning, output.text) == ("", "Sunny.")


def test_a_call_that_runs_out_of_tokens_ends_with_length(api, answer):
    extra = {"cache_salt": answer(WRITTEN[FAMILY]), "include_reasoning": False}
    (choice,) = api.chat.completions.create(**ASK, messages=HELLO, max_tokens=48, extra_body=extra).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"city": "Zü')
    assert choice.message.reasoning is None


@pytest.mark.parametrize("family", WRITTEN)
def test_each_template_gets_its_own_reader(folder, scripted_engine, answer, family):
    llm = LLM(folder, load_format="dummy", chat_template=TEMPLATES[family])
    (output,) = llm.generate(Chat(HELLO, tools=TOOLS), SamplingParams(), cache_salt=answer(WRITTEN[family]))
    assert (output.text, [(call.name, json.loads(call.arguments)) for call in output.tool_calls]) == ("", CALLS)


def test_named_parsers_override_the_template(folder, scripted_engine, answer):
    llm = LLM(folder, load_format="dummy", tool_call_parser="mistral", reasoning_parser="qwen3", dtype="half")
    chat = Chat(HELLO, tools=TOOLS)
    assert '[TOOL_CALLS][{"name": "NAME"' in chats.marked_tokenizer().decode(llm._input_processor.encode(chat), False)
    (output,) = llm.generate(chat, cache_salt=answer("<think>Hm.</think>" + WRITTEN["mistral_list"]))
    calls = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
    assert (output.reasoning, output.text, calls) == ("Hm.", "", CALLS)


def test_a_template_that_knows_no_tools_is_told_of_them_in_text(folder, scripted_engine):
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock", "arguments": ""}}]}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        called,
        *[{"role": "tool", "content": "noon"}] * 2,
        *HELLO,
    ]
    prompt = chats.marked_tokenizer().decode(
        LLM(folder, load_format="dummy")._input_processor.encode(Chat(messages, tools=TOOLS))
    )
    assert prompt.startswith("system: Be brief.\n\nYou have these tools:") and "The forecast" in prompt
    assert 'assistant: <tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>\nuser: <tool_response>' in prompt
    assert (prompt.count("noon"), prompt.count("user: ")) == (2, 2)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "custom", "function": {"name": "a"}}]}, r"tools\[0\] must have the form"),
        ({"tools": [{"function": {"name": "a b"}}]}, r"the name in tools\[0\]"),
        ({"tools": [{"function": {"name": "a", "parameters": "[]"}}]}, "parameters in .* must be a JSON object"),
        ({"tools": TOOLS * 2}, "one name"),
        ({"tools": TOOLS * 300}, "the limit is 512"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "auto, none or required"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "names none of the tools"),
        ({"chat_template_kwargs": {"a": object()}}, "must be JSON"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": {1j}}}]}]},
            "arguments",
        ),
    ],
)
def test_a_bad_chat_is_refused_by_name(fields, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Chat(**{"messages": HELLO} | fields)


def rendered(folder, family, messages):
    return chats.marked_tokenizer().decode(
        LLM(folder, load_format="dummy", chat_template=TEMPLATES[family])._input_processor.encode(messages)
    )


def test_a_history_is_fitted_to_what_the_template_insists_on(folder, scripted_engine):
    calls = [{"id": id, "function": {"name": id, "arguments": '{"a":'}} for id in ("call_one", "call_two")]
    results = [{"role": "tool", "tool_call_id": id, "content": f"of {id}"} for id in ("call_two", "call_one")]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    turns = re.findall(r'assistant|"call_\w+|of call_...', rendered(folder, "llama", messages))
    assert turns == ["assistant", '"call_one', "of call_one", "assistant", '"call_two', "of call_two", "assistant"]
    prompt = rendered(folder, "mistral", messages)
    assert len(set(re.findall(r"tool([0-9a-f]{9}):", prompt))) == 2 and '{"invalid_json": "{\\"a\\":"}' in prompt


def test_a_grammar_counts_in_the_budget_for_each_prompt(web):
    reply = web.post("/v1/completions", json={"prompt": ["a"] * 400, "json_schema": {"title": "a" * 10**6}})
    assert reply.status_code == 400 and "--request-memory" in reply.text
