"""The Messages API, checked against the types of Anthropic's SDK, on a real front and a scripted engine."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import (
    Message,
    MessageTokensCount,
    RawMessageStreamEvent,
    ThreadUnsupportedRequestErrorDetails,
    message_create_params,
)
from anthropic.types.shared import ErrorResponse
from pydantic import BaseModel

from jaxserve.core.chat import Chat
from jaxserve.server.http_api.anthropic import protocol
from tests.scripted import script
from tests.server.helpers import http, metric
from tests.server.http_api.agent_helpers import (
    ANSWER,
    ANSWERS,
    MODEL,
    PARAMETERS,
    QUESTION,
    RESULT,
    THOUGHT,
    agent_server,
    conform,
    encode,
    read_events,
)

URL = "/v1/messages"
TOOLS = [{"name": "weather", "input_schema": PARAMETERS}]
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


def sdk(server, **key):
    return anthropic.Anthropic(base_url=f"http://{server.http_address}", max_retries=0, http_client=http(server), **key)


def user(content):
    return {"role": "user", "content": content}


def ask(web, stream, text, **body):
    """Returns the message, which for a stream is what its events add up to."""
    reply = web.post(URL, json={"messages": [user(text)], "max_tokens": 200, "stream": stream} | body)
    if not stream:
        assert reply.status_code == 200, reply.text
        return conform(Message, reply.text)
    start, *steps, ending, stop = read_events(RawMessageStreamEvent, reply)
    assert [event["type"] for event in (start, ending, stop)] == ["message_start", "message_delta", "message_stop"]
    assert start["message"]["usage"]["input_tokens"] == ending["usage"]["input_tokens"]
    message = start["message"] | ending["delta"] | {"usage": ending["usage"]}
    for index, run in groupby(steps, lambda event: event["index"]):
        opening, *deltas, closing = run
        assert (index, closing["type"]) == (len(message["content"]), "content_block_stop")
        block = opening["content_block"]
        for event in deltas:
            (key,) = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        if (arguments := block.pop("partial_json", "")).endswith("}"):
            block["input"] = json.loads(arguments)
        message["content"].append(block)
    return message


def content_of(message):
    return [(block["type"], block.get(block["type"], block.get("input"))) for block in message["content"]]


def refusal(reply, status=400, type="invalid_request_error"):
    error = conform(ErrorResponse, reply.text)["error"]
    assert (reply.status_code, error["type"]) == (status, type), reply.text
    return error["message"]


@both_ways
def test_a_thought_a_text_and_a_call_are_three_blocks(web, stream):
    message = ask(web, stream, QUESTION, tools=TOOLS, thinking={"type": "enabled", "budget_tokens": 1024})
    assert content_of(message) == [("thinking", THOUGHT), ("text", "Let me look."), ("tool_use", {"city": "Oslo"})]
    assert (message["stop_reason"], message["model"]) == ("tool_use", MODEL) and message["content"][0]["signature"]
    assert message["usage"]["output_tokens"] == len(encode(ANSWERS[QUESTION])) + 1
    assert message["usage"]["output_tokens_details"] == {"thinking_tokens": len(encode(THOUGHT))}


@both_ways
def test_each_stop_reason(web, stream):
    def ending(text, **body):
        message = ask(web, stream, text, **body)
        return message["stop_reason"], message["stop_sequence"], content_of(message)[-1][1]

    assert ending("Hi") == ("end_turn", None, "Hello there.")
    assert ending("Hi", stop_sequences=[" th"]) == ("stop_sequence", " th", "Hello")
    assert ending("Hi", max_tokens=4) == ("max_tokens", None, "Hell")
    assert ending(QUESTION, tools=TOOLS, max_tokens=len(encode(ANSWERS[QUESTION])) - 6) == ("max_tokens", None, {})
    assert ending("a" * 2000, max_tokens=64_000)[0] == "model_context_window_exceeded"


@both_ways
def test_no_tokens_only_fill_the_cache_whose_tokens_are_counted_apart(web, stream):
    text = f"Hi {stream} " * 9
    count = conform(MessageTokensCount, web.post(f"{URL}/count_tokens", json={"messages": [user(text)]}).text)
    assert count == {"input_tokens": web.post("/tokenize", json={"messages": [user(text)]}).json()["count"]}
    first = ask(web, stream, text, max_tokens=0, cache_salt=str(stream))
    assert (first["content"], first["stop_reason"], first["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    assert first["usage"]["input_tokens"] == count["input_tokens"]
    usage = ask(web, stream, text, cache_salt=str(stream))["usage"]
    assert 0 < usage["input_tokens"] == count["input_tokens"] - usage["cache_read_input_tokens"] <= 16


@both_ways
def test_a_hidden_thought_comes_back_in_its_signature(web, stream):
    message = ask(web, stream, QUESTION, tools=TOOLS, thinking={"type": "adaptive", "display": "omitted"})
    assert content_of(message)[0] == ("thinking", "")
    _, request = protocol.read({"messages": [{"role": "assistant", "content": message["content"]}, user("a")]})
    assert request.chat.messages[0]["reasoning_content"] == THOUGHT


def test_blocks_become_the_messages_of_a_chat():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}, "citations": None}

    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "U", "content": [text("F")]}
    said = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "hm", "signature": "another provider's"},
        *({"type": "tool_use", "id": id, "name": "weather", "input": {"city": id}} for id in "12"),
        text("wait"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [found]},
        {"type": "tool_result", "tool_use_id": "2", "content": "down", "is_error": True},
    ]
    messages = [user([document, text("q")]), {"role": "assistant", "content": said}, user([*results, text("so?")])]
    _, request = protocol.read(
        {
            "system": [text("a"), text("b")],
            "messages": [*messages, {"role": "assistant", "content": "It"}],
            "tools": [TOOLS[0] | {"input_examples": [{"city": "Rome"}], "strict": True}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            "thinking": {"type": "disabled"},
            "top_k": 5,
        }
    )
    calls = [{"id": id, "function": {"name": "weather", "arguments": {"city": id}}} for id in "12"]
    described = {"description": 'Examples of input: [{"city": "Rome"}]', "parameters": PARAMETERS, "strict": True}
    assert request.chat == Chat(
        [
            {"role": "system", "content": "a\nb"},
            user("T\nD\nq"),
            {"role": "assistant", "reasoning": "hm", "content": "wait", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "1", "content": "S\nU\nF"},
            {"role": "tool", "tool_call_id": "2", "content": "Error: down"},
            user("so?"),
            {"role": "assistant", "content": "It"},
        ],
        tools=[{"function": {"name": "weather"} | described}],
        tool_choice="required",
        parallel_tool_calls=False,
        chat_template_kwargs={"reasoning_effort": "none", "enable_thinking": False},
    )
    assert request.encoding.continue_final_message and request.params.top_k == 5


def test_the_sdk_streams_a_round_trip_and_parses(server, client):
    class Place(BaseModel):
        city: str

    with sdk(server, api_key="none") as api:
        settings = {"model": MODEL, "max_tokens": 4096, "tools": TOOLS}
        with api.messages.stream(messages=[user(QUESTION)], **settings) as events:
            first = events.get_final_message()
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": RESULT}
        messages = [user(QUESTION), {"role": "assistant", "content": first.content}, user([result])]
        last = api.messages.create(messages=messages, **settings)
        assert last.content[-1].text == ANSWER and last._request_id
        counted = api.messages.count_tokens(model=MODEL, messages=messages, tools=TOOLS)
        assert counted.input_tokens == last.usage.input_tokens + last.usage.cache_read_input_tokens
        parsed = api.messages.parse(model=MODEL, max_tokens=99, messages=[user("As JSON")], output_format=Place)
        assert parsed.parsed_output == Place(city="Oslo")
        with pytest.raises(anthropic.APIStatusError, match="non-finite"):
            failing = {"cache_salt": script(nan=3)}
            list(api.messages.create(messages=[user("a")], stream=True, extra_body=failing, **settings))
    format = {"type": "json_schema", "schema": PARAMETERS}
    for fields in {"output_config": {"format": dict(format)}}, {"output_format": format}:
        assert json.loads(protocol.read({"messages": [user("a")]} | fields)[1].params.json_schema) == PARAMETERS


def test_a_long_history_is_counted_even_past_the_context(web):
    body = {"messages": [{"role": role, "content": "a"} for role in ["assistant", "user"] * 200]}
    count = web.post(f"{URL}/count_tokens", json=body).json()["input_tokens"]
    assert count == web.post("/tokenize", json=body).json()["count"] > 2048


HARMLESS = {
    "cache_control": {"type": "ephemeral"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "diagnostics": {"previous_message_id": "a"},
    "inference_geo": "us",
    "metadata": {"user_id": "a"},
    "service_tier": "auto",
    "speed": "fast",
    "thread": {"type": "create"},
    "user_profile_id": "a",
    "workspace_id": "a",
}
CITED = {"type": "document", "source": {"type": "text", "data": "a"}, "citations": {"enabled": True}}
REFUSED = [
    ({"container": "a"}, "container"),
    ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "context_management"),
    ({"logprobs": 1}, "logprobs"),
    ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: the value 'web_search_2"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "clock"}}, "names none of the tools"),
    ({"messages": [user([{"type": "image", "source": {}}])]}, "messages[0].content[0].type: the value 'image'"),
    ({"messages": [user([CITED])]}, "citations"),
    ({"messages": [user([{"type": "tool_use", "id": "a", "name": "a", "input": {}}])]}, "cannot have a tool_use"),
    ({"messages": None}, "missing required field messages"),
    ({"messages": [user("a" * 3000)]}, "prompt is too long"),
]


def test_a_field_is_refused_only_if_it_would_change_the_answer(web):
    assert content_of(ask(web, False, "Hi", **HARMLESS)) == [("text", "Hello there.")]
    for fields, cause in REFUSED:
        assert cause in refusal(web.post(URL, json={"messages": [user("Hi")]} | fields))
    known = {*HARMLESS, *protocol.Create.__struct_fields__, *(name for fields, _ in REFUSED for name in fields)}
    assert message_create_params.MessageCreateParamsStreaming.__annotations__.keys() - known == {"model", "stream"}


def test_a_thread_cannot_be_continued(web):
    body = {"messages": [user("Hi")], "thread": {"type": "continue", "previous_message_id": "msg_1"}}
    reply = web.post(URL, json=body)
    assert reply.status_code == 400
    conform(ThreadUnsupportedRequestErrorDetails, json.dumps(reply.json()["error"]["details"]))


def test_every_error_has_anthropics_form(server, web):
    body = {"messages": [user("a")], "stream": True}
    assert MODEL in refusal(web.post(URL, json=body | {"model": "claude"}), 404, "not_found_error")
    assert "takes POST" in refusal(web.get(URL), 405)
    assert "JSON" in refusal(web.post(URL, content="{"))
    refusal(web.get("/v1/files", headers={"anthropic-version": "2023-06-01"}), 404, "not_found_error")
    refusal(web.post(URL, json=body, headers={"origin": "http://page.test"}), 403, "permission_error")
    refusal(web.post(URL, json=body | {"cache_salt": script(nan=0)}), 500, "api_error")
    late = web.post(URL, json=body | {"cache_salt": script(nan=3)}).text
    assert "message_stop" not in late
    assert conform(ErrorResponse, late.partition("event: error\ndata: ")[2])["error"]["type"] == "api_error"
    assert metric(server, "jaxserve_requests_total", protocol="anthropic", code="PERMISSION_DENIED") == 1


@pytest.mark.slow
def test_a_key_is_one_tenant_in_either_header(tmp_path):
    def cached(**key):
        with sdk(server, **key) as api:
            assert api.models.list().data[0].id == MODEL
            return api.messages.create(
                model=MODEL, max_tokens=1, messages=[user("a" * 40)]
            ).usage.cache_read_input_tokens

    with agent_server(tmp_path, "--api-key", "a,b") as server, http(server) as web:
        assert [cached(api_key="a"), cached(api_key="b"), cached(auth_token="a")] == [0, 0, 48]
        assert "x-api-key" in refusal(web.post(URL, headers={"x-api-key": "c"}), 401, "authentication_error")
