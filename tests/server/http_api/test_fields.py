"""Every field of OpenAI's requests is served or refused by name, and replies have the form of vLLM's."""

from functools import partial

import openai
import pytest
from openai.types import completion_create_params as text_types
from openai.types.chat import completion_create_params as chat_types

from jaxserve import Chat, InvalidArgument, SamplingParams
from jaxserve.server.http_api.openai import protocol
from tests import tiny
from tests.chats import CLOCK, HELLO, TOOLS, WEATHER
from tests.scripted import script

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions

MODEL = "org/tiny"
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {TEXT: {"prompt": "a", "max_tokens": 3}, CHAT: {"messages": HELLO, "max_tokens": 3}}

# A value that asks for something, for each field of the SDK's request types.
NO_EFFECT = {
    "include_obfuscation": True,
    "metadata": {"team": "a"},
    "prediction": {"type": "content", "content": "FG"},
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "service_tier": "flex",
    "store": True,
    "user": "a",
}
REFUSED = {
    "audio": {"format": "wav", "voice": "ash"},
    "best_of": 3,
    "modalities": ["text", "audio"],
    "moderation": {"model": "a", "policy": {"output": {"mode": "block"}}},
    "suffix": "end",
    "verbosity": "low",
    "web_search_options": {},
}


def ids(text):
    return tiny.byte_tokenizer().encode(text).ids


def prompt_of(web, **fields):
    reply = web.post("/tokenize", json={"messages": HELLO} | fields)
    assert reply.status_code == 200, reply.text
    return tiny.byte_tokenizer().decode(reply.json()["tokens"])


def test_each_field_of_the_sdk_is_read_ignored_or_known_to_be_refused():
    read = {*protocol.SAMPLING, "response_format", *protocol.Generate.__struct_fields__}
    for types, body in (text_types, protocol.Completion), (chat_types, protocol.ChatCompletion):
        names = types.CompletionCreateParamsStreaming.__annotations__.keys()
        assert len(names) > 15
        assert names - read - set(body.__struct_fields__) <= NO_EFFECT.keys() | REFUSED.keys()


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_cannot_change_the_answer_are_served(web, path):
    fields = NO_EFFECT | {"stream_options": {"include_obfuscation": True}, "stop": [""]}
    assert (
        web.post(path, json=BODIES[path] | fields).json()["choices"]
        == (web.post(path, json=BODIES[path]).json()["choices"])
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_that_asks_for_what_we_cannot_do_is_refused_by_name(web, name):
    reply = web.post(CHAT, json=BODIES[CHAT] | {name: REFUSED[name]})
    assert reply.status_code == 400 and f"{name} is not supported" in reply.text


def test_messages_may_carry_what_other_clients_add(web):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    messages = [
        {"role": "user", "content": [part], "id": "m1", "cache_control": {"type": "ephemeral"}},
        {"role": "assistant", "content": "A", "refusal": "", "annotations": [{"type": "url_citation"}], "own": 1},
        {"role": "user", "content": "B"},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "user", "content": "C"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
    ]
    expected = "user: Hi\nassistant: A\nuser: B\nassistant: No.\nuser: C\nassistant: Never.\nassistant:"
    assert prompt_of(web, messages=messages) == expected


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "contnet": "Hi"}, r"messages\[0\].content must be a string"),
        ({"role": "assistant", "audio": {"id": "a"}}, r"messages\[0\].audio is not supported"),
        ({"role": "assistant", "content": "a", "prefix": True}, r"messages\[0\].prefix is not supported"),
        ({"role": "user", "content": [{"type": "file", "file": {}}]}, "may only have parts"),
        ({"role": "user", "content": [{"type": ["text"]}]}, "may only have parts"),
        ({"role": "user", "content": [{"type": "text"}]}, r"each text in messages\[0\].content"),
    ],
)
def test_a_message_that_would_lose_something_is_refused(message, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Chat([message])


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "high", "enable_thinking": True}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "low", "enable_thinking": False},
        ),
    ],
)
def test_reasoning_effort_goes_to_the_template(web, fields, variables):
    assert (
        protocol.parse({"messages": HELLO} | fields, protocol.ChatCompletion).chat().chat_template_kwargs == variables
    )
    assert web.post(CHAT, json=BODIES[CHAT] | fields).status_code == 200


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({"top_p": 0, "temperature": 0.7}, {"top_p": 1, "temperature": 0}),
        ({"guided_json": {"type": "string"}, "guided_decoding_backend": "a"}, {"json_schema": {"type": "string"}}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
        ({"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            {"json_schema": {"type": "object"}},
        ),
    ],
)
def test_other_spellings_of_sampling_mean_the_same(older, newer):
    given = dict(older)
    assert protocol.take_sampling(given) == protocol.take_sampling(dict(newer)) != SamplingParams()
    protocol.refuse_rest(given)


def test_allowed_tools_leave_only_those_to_call():
    def choice(mode, *tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}

    for mode in "auto", "required":
        assert Chat(HELLO, tools=TOOLS, tool_choice=choice(mode, CLOCK)) == Chat(HELLO, tools=[CLOCK], tool_choice=mode)
    with pytest.raises(InvalidArgument, match="not among the tools"):
        Chat(HELLO, tools=[WEATHER], tool_choice=choice("auto", CLOCK))


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions_are_answered_in_their_own_form(api, web, tmp_path, stream):
    (tmp_path / "ids").write_text(
        str(ids('<tool_call>{"name": "clock", "arguments": {"a": 1}}</tool_call>' * 2 + "</s>"))
    )
    ask = {"model": MODEL, "messages": HELLO, "functions": [CLOCK["function"]]}
    ask["extra_body"] = {"cache_salt": script(force=str(tmp_path / "ids"))}
    if stream:
        with api.chat.completions.stream(**ask) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = api.chat.completions.create(**ask).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "clock", "arguments": '{"a": 1}'}
    result = {"role": "function", "name": "clock", "content": "noon"}
    prompt = prompt_of(web, messages=[*HELLO, choice.message.to_dict(), result], functions=ask["functions"])
    assert '{"name": "clock", "arguments": {"a": 1}}' in prompt and "<tool_response>\nnoon" in prompt


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("first", ["F", "</s>"])
def test_max_tokens_of_zero_scores_the_prompt_and_adds_nothing(api, stream, first):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    options["extra_body"] = {"cache_salt": script(force=ids(first))}
    reply = api.completions.create(model=MODEL, prompt="ab", max_tokens=0, echo=True, logprobs=1, n=2, **options)
    events = list(reply) if stream else [reply]
    choices = [choice for event in events for choice in event.choices]
    assert [(one.text, one.logprobs.token_logprobs, one.finish_reason) for one in choices] == [
        ("ab", [None, -2.0, -2.0], "length")
    ] * 2
    assert (events[-1].usage.completion_tokens, events[-1].usage.total_tokens) == (0, 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 4000},
        {"prompt": [5] * 4001},
        {"prompt": "a" * 10**6},
        {"prompt": "a", "max_tokens": 4000, "stream": True},
        {"messages": [{"role": "user", "content": "a" * 4000}]},
        {"messages": HELLO * 4001},
    ],
    ids=range(6),
)
def test_a_prompt_past_the_context_has_the_code_and_words_that_clients_match(api, fields):
    create = api.completions.create if "prompt" in fields else api.chat.completions.create
    with pytest.raises(openai.BadRequestError) as caught:
        create(model=MODEL, **fields)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.body["message"].startswith("This model's maximum context length is 4000 tokens")


def test_echo_of_ids_keeps_special_tokens(api):
    (choice,) = api.completions.create(model=MODEL, prompt=ids("<s></s>a"), echo=True, logprobs=0, max_tokens=1).choices
    assert (choice.text, choice.logprobs.text_offset) == ("<s></s>aF", [0, 3, 7, 8])


@pytest.mark.parametrize("stream", [False, True])
def test_echo_of_a_chat_repeats_the_message_that_is_continued(api, stream):
    def text(messages, **extra):
        reply = api.chat.completions.create(
            model=MODEL, messages=messages, max_tokens=2, stream=stream, extra_body=extra
        )
        return (
            "".join(event.choices[0].delta.content for event in reply) if stream else reply.choices[0].message.content
        )

    begun = [*HELLO, {"role": "assistant", "content": "DE"}]
    assert text(begun, echo=True, continue_final_message=True) == "DEFG"
    assert text(begun, continue_final_message=True) == text(HELLO, echo=True) == "FG"


def test_what_was_not_asked_for_is_null_and_not_absent(api):
    (choice,) = api.completions.create(model=MODEL, prompt="a", max_tokens=1).choices
    assert choice.prompt_logprobs is choice.prompt_token_ids is choice.token_ids is None
    reply = api.chat.completions.create(model=MODEL, messages=HELLO, max_tokens=1)
    assert reply.prompt_logprobs is reply.prompt_token_ids is reply.choices[0].token_ids is None
    assert reply.choices[0].message.reasoning is reply.choices[0].message.to_dict()["refusal"] is None


def test_usage_in_each_event_of_a_chat_counts_what_has_been_sent(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    ask = partial(api.chat.completions.create, model=MODEL, messages=HELLO, max_tokens=4)
    *events, last = ask(stream=True, stream_options=options)
    sent = ""
    for event in events:
        sent += event.choices[0].delta.content
        assert event.usage.completion_tokens == len(sent)
    assert last.usage.completion_tokens == 4


@pytest.mark.parametrize("prompt", ["abc", "abcdefg" * 30_000, ids("<s>abc")], ids=["text", "long", "ids"])
def test_truncation_from_the_right_keeps_the_start(web, prompt):
    body = {"prompt": prompt, "max_tokens": 1, "return_token_ids": True, "truncate_prompt_tokens": 3}
    (choice,) = web.post(TEXT, json=body | {"truncation_side": "right"}).json()["choices"]
    assert choice["prompt_token_ids"] == ids("<s>ab")
