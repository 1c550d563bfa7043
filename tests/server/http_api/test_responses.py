"""The Responses API, checked against the types of OpenAI's SDK, on a real front and a scripted engine."""

import asyncio
import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent, response_create_params
from openai.types.shared import ErrorObject
from pydantic import BaseModel

from jaxserve import InvalidArgument
from jaxserve.core.chat import Chat
from jaxserve.processing.memory_budget import MemoryBudget
from jaxserve.server.http_api.conversation import pack_thought
from jaxserve.server.http_api.responses import items, protocol
from jaxserve.server.http_api.responses.inputs import read_input
from jaxserve.server.response_store import ResponseStore
from tests.scripted import script
from tests.server.helpers import eventually, http, metric, sdk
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

URL = "/v1/responses"
TOOLS = [{"type": "function", "name": "weather", "parameters": PARAMETERS}]
ASK = {"input": QUESTION, "tools": TOOLS}
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


def respond(web, stream=False, **body):
    """Returns the response. That of a stream must be what its events add up to."""
    reply = web.post(URL, json=body | {"stream": stream})
    if not stream:
        assert reply.status_code == 200, reply.text
        return conform(Response, reply.text)
    events = read_events(ResponseStreamEvent, reply)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *steps, last = events
    response = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (last["type"], created["response"]["id"]) == (f"response.{response['status']}", response["id"])
    runs = [list(run) for _, run in groupby(steps, lambda event: event["output_index"])]
    for index, (item, (added, *inner, done)) in enumerate(zip(response["output"], runs, strict=True)):
        assert (added["type"], done["type"]) == ("response.output_item.added", "response.output_item.done")
        assert (added["output_index"], added["item"]["id"], done["item"]) == (index, item["id"], item)
        assert {event["item_id"] for event in inner} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == text_of(item)
        assert inner[-1].get("arguments", inner[-1].get("part", {}).get("text")) == text_of(item)
    return response


def text_of(item):
    return item["arguments"] if "arguments" in item else (item.get("content") or item["summary"])[0]["text"]


def output_of(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def result_for(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": RESULT}


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return conform(ErrorObject, json.dumps(reply.json()["error"]))["message"]


@both_ways
def test_a_thought_a_text_and_a_call_are_three_items(web, stream):
    response = respond(web, stream, **ASK, instructions="Be brief.", metadata={"a": "b"})
    call = ("function_call", '{"city": "Oslo"}')
    assert output_of(response) == [("reasoning", THOUGHT), ("message", "Let me look."), call]
    assert (response["status"], response["model"], response["metadata"]) == ("completed", MODEL, {"a": "b"})
    usage = response["usage"]
    assert usage["output_tokens"] == len(encode(ANSWERS[QUESTION])) + 1
    assert usage["output_tokens_details"]["reasoning_tokens"] == len(encode(THOUGHT))
    counted = web.post(f"{URL}/input_tokens", json=ASK | {"instructions": "Be brief."}).json()
    assert counted == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}
    assert conform(Response, web.get(f"{URL}/{response['id']}").text) == response


@both_ways
def test_text_between_two_calls_leaves_both_whole(web, stream):
    output = output_of(respond(web, stream, input="Two calls", tools=TOOLS))
    assert sorted(output) == [("function_call", '{"city": "Oslo"}')] * 2 + [("message", output_text(output))]
    assert output_text(output).strip() == "And again."
    only = respond(web, stream, input="Two calls", tools=TOOLS, parallel_tool_calls=False)
    assert [kind for kind, _ in output_of(only)].count("function_call") == 1


def output_text(output):
    return "".join(text for kind, text in output if kind == "message")


def test_every_way_to_go_on_gives_the_prompt_of_the_same_chat(web):
    first = respond(web, **ASK, instructions="Not inherited.")
    question = {"role": "user", "content": QUESTION}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    ways = [
        {"previous_response_id": first["id"], "input": [result_for(first)]},
        {"input": [question, *first["output"], result_for(first)]},
        {"input": [question, *references[:2], {"id": references[2]["id"]}, result_for(first)]},
    ]
    id = result_for(first)["call_id"]
    call = {"id": id, "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    said = {"role": "assistant", "reasoning": THOUGHT, "content": "Let me look.", "tool_calls": [call]}
    chat = {"messages": [question, said, {"role": "tool", "tool_call_id": id, "content": RESULT}]}
    chat["tools"] = [{"function": {"name": "weather", "parameters": PARAMETERS}}]
    length = web.post("/v1/chat/completions", json=chat).json()["usage"]["prompt_tokens"]
    for way in ways:
        response = respond(web, tools=TOOLS, **way)
        assert output_of(response)[-1] == ("message", ANSWER)
        assert response["usage"]["input_tokens"] == length
        assert response["usage"]["input_tokens_details"]["cached_tokens"] == (length - 1) // 16 * 16


def test_items_become_the_messages_of_a_chat():
    given = [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [{"text": "short"}], "encrypted_content": pack_thought("packed")},
        {"type": "reasoning", "summary": [{"text": "summary"}], "encrypted_content": "another provider's"},
        {"type": "custom_tool_call", "call_id": "1", "name": "run", "input": "ls", "status": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}], "phase": "commentary"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "c"}]},
    ]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    tools = [*TOOLS, {"type": "function", "name": "clock", "strict": None}]
    body, _ = protocol.read({"input": given, "tools": tools, "tool_choice": choice, "reasoning": {"effort": "none"}})
    call = {"id": "1", "function": {"name": "run", "arguments": '{"input": "ls"}'}}
    assert body.chat_fields(items.to_messages("first", body.input)).chat() == Chat(
        [
            {"role": "system", "content": "first"},
            {"role": "system", "content": "a\nb"},
            {"role": "assistant", "reasoning": "packed\nsummary", "content": "no", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        tools=[{"function": {"name": "weather", "parameters": PARAMETERS}}],
        tool_choice="required",
        chat_template_kwargs={"reasoning_effort": "none", "enable_thinking": False},
    )


@both_ways
def test_a_thought_comes_as_a_summary_and_in_packed_form_if_asked(web, stream):
    response = respond(web, stream, **ASK, reasoning={"summary": "auto"}, store=False)
    item = response["output"][0]
    assert (item["summary"][0]["text"], item.get("content")) == (THOUGHT, None)
    assert items.ReasoningItem(encrypted_content=item["encrypted_content"]).thought() == THOUGHT
    assert "no stored response" in refusal(web.get(f"{URL}/{response['id']}"), 404)


@both_ways
def test_an_answer_that_runs_out_of_tokens_is_incomplete(web, stream):
    response = respond(web, stream, **ASK, max_output_tokens=len(encode(ANSWERS[QUESTION])) - 6)
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
    filled = respond(web, stream, input="a" * 2000, max_output_tokens=10**6)
    assert (filled["usage"]["total_tokens"], filled["output"][0]["status"]) == (2048, "incomplete")


@both_ways
def test_an_answer_with_no_text_still_has_a_message(web, stream):
    assert output_of(respond(web, stream, input="Only think")) == [("reasoning", "Hm."), ("message", "")]


@both_ways
def test_logprobs_spell_the_text(web, stream):
    (content,) = respond(web, stream, input="Hi", top_logprobs=2)["output"][0]["content"]
    assert "".join(entry["token"] for entry in content["logprobs"][:-1]) == content["text"] == "Hello there."
    assert {(entry["logprob"], len(entry["top_logprobs"])) for entry in content["logprobs"]} == {(-0.5, 2)}


def test_each_logprob_is_in_one_delta_of_a_stream(web):
    body = {"input": "Hi", "top_logprobs": 1, "stream": True, "cache_salt": script(delay=0.01)}
    events = read_events(ResponseStreamEvent, web.post(URL, json=body))
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert "".join(entry["token"] for event in deltas for entry in event["logprobs"]).startswith("Hello there.")
    assert {event["content_index"] for event in deltas} == {0}


def test_the_sdk_parses_streams_lists_and_deletes(api, web):
    class Place(BaseModel):
        city: str

    first = api.responses.parse(model=MODEL, input="As JSON", text_format=Place)
    assert first.output_parsed == Place(city="Oslo")
    assert json.loads(protocol.read({"text": first.text.to_dict()})[1].json_schema)["required"] == ["city"]
    with api.responses.stream(model=MODEL, input=QUESTION, tools=TOOLS, previous_response_id=first.id) as events:
        second = events.get_final_response()
    result = result_for(second.to_dict()) | {"output": [{"type": "input_text", "text": RESULT}]}
    third = api.responses.create(model=MODEL, input=[result], previous_response_id=second.id)
    for earlier in first, second:
        api.responses.delete(earlier.id)
        with pytest.raises(openai.NotFoundError):
            api.responses.retrieve(earlier.id)
    assert api.responses.retrieve(third.id).output_text == ANSWER
    listed = conform(ResponseItemList, web.get(f"{URL}/{third.id}/input_items?order=asc").text)["data"]
    assert [item["type"] for item in listed] == [
        *["message"] * 3,
        "reasoning",
        "message",
        "function_call",
        result["type"],
    ]
    paged = api.responses.input_items.list(third.id, limit=2)
    assert [item.id for item in paged] == [item["id"] for item in reversed(listed)]
    assert "limit" in refusal(web.get(f"{URL}/{third.id}/input_items?limit=0"))
    assert "takes GET or DELETE" in refusal(web.post(f"{URL}/{third.id}"), 405)


def test_truncation_drops_the_fewest_old_turns(web):
    turns = [
        {"role": role, "content": letter * 400}
        for letter, role in zip("abcdefg", ["user", "assistant"] * 4, strict=False)
    ]
    body = {"instructions": "Hi", "input": turns}
    assert web.post(URL, json=body).json()["error"]["code"] == "context_length_exceeded"
    for most, kept in (None, 3), (20, 4):
        expected = web.post(f"{URL}/input_tokens", json=body | {"input": turns[-kept:]}).json()["input_tokens"]
        assert respond(web, **body, truncation="auto", max_output_tokens=most)["usage"]["input_tokens"] == expected


def test_truncation_keeps_the_question_and_the_instructions_of_a_long_tool_loop(web):
    needed = [{"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}]
    rounds = [
        [
            {"type": "function_call", "call_id": name, "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": name, "output": name * 900},
        ]
        for name in "abc"
    ]
    expected = web.post(f"{URL}/input_tokens", json={"input": needed + rounds[-1]}).json()["input_tokens"]
    whole = needed + [item for items in rounds for item in items]
    assert respond(web, input=whole, truncation="auto")["usage"]["input_tokens"] == expected


def test_a_long_history_is_read_as_a_short_one_is(web):
    turns = [{"role": role, "content": "a"} for role in ["user", "assistant"] * 200]
    length = web.post("/tokenize", json={"messages": turns}).json()["count"]
    assert web.post(f"{URL}/input_tokens", json={"input": turns}).json()["input_tokens"] == length
    assert 2000 < respond(web, input=turns, truncation="auto", max_output_tokens=1)["usage"]["input_tokens"] < 2048
    assert "input[400].role" in refusal(web.post(URL, json={"input": [*turns, {"role": "a", "content": "a"}]}))


HARMLESS = {
    "access_programs": {"cyber": "standard"},
    "background": False,
    "background_options": {"completion_window": "2h"},
    "context_management": [],
    "image": {"context_compression": "auto"},
    "max_tool_calls": 3,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"ttl": "30m"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "service_tier": "flex",
    "storage_routing": {"routing_key": "a"},
    "stream_options": {"include_obfuscation": False},
    "user": "a",
    "text": {"verbosity": "medium", "never_heard_of": None},
    "include": ["web_search_call.results"],
}
IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
REFUSED = [
    ({"background": True}, "background"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"moderation": {"model": "a"}}, "moderation"),
    ({"prompt": {"id": "a"}}, "prompt"),
    ({"n": 2}, "field n "),
    ({"text": {"verbosity": "low"}}, "text.verbosity: the value 'low' is not supported"),
    ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "needs a name and a schema"),
    ({"reasoning": {"efort": "low"}}, "reasoning.efort"),
    ({"tools": [{"type": "web_search"}]}, "tools[0].type: the value 'web_search' is not supported"),
    ({"input": [IMAGE]}, "input[0].content[0].type: the value 'input_image' is not supported"),
    ({"input": [{"type": "a" * 10**5}]}, "input[0].type"),
    ({"input": []}, "input is empty"),
]


def test_a_field_is_refused_only_if_it_would_change_the_answer(web):
    assert output_of(respond(web, input="Hi", **HARMLESS)) == [("message", "Hello there.")]
    for fields, cause in REFUSED:
        message = refusal(web.post(URL, json={"input": "Hi"} | fields))
        assert cause in message and len(message) < 300
    known = {*HARMLESS, *protocol.Create.__struct_fields__, *(name for fields, _ in REFUSED for name in fields)}
    published = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    assert published - known == {"model", "stream", "temperature", "top_p"}


def test_a_short_body_cannot_name_a_huge_input(web):
    large = {"role": "user", "content": "a" * 10**5, "id": "large"}
    respond(web, input=[large, {"role": "user", "content": "Hi"}], truncation="auto")
    assert "stored items" in refusal(web.post(URL, json={"input": [{"id": "large"}] * 10_000}))


def test_the_stored_items_that_a_body_names_count_in_its_memory():
    async def read(references):
        store = ResponseStore(2**20, seconds=60)
        store.save("", "first", b"", [items.to_stored(items.MessageItem("user", "a" * 10**5, "large"))], [])
        async with MemoryBudget(2**20).account():
            return await read_input(None, store, "", {"input": [{"id": "large"}] * references})

    assert len(asyncio.run(read(1)).stored) == 1
    with pytest.raises(InvalidArgument, match="--request-memory"):
        asyncio.run(read(2))


def test_a_failure_has_a_status_before_the_first_token_and_is_an_event_after_it(server, api, web):
    body = {"input": "a", "stream": True}
    assert "non-finite" in refusal(web.post(URL, json=body | {"cache_salt": script(nan=0)}), 500)
    *_, error, failed = read_events(ResponseStreamEvent, web.post(URL, json=body | {"cache_salt": script(nan=3)}))
    assert (error["type"], failed["response"]["status"]) == ("error", "failed") and "non-finite" in error["message"]
    refusal(web.get(f"{URL}/{failed['response']['id']}"), 404)
    with pytest.raises(openai.APIError, match="non-finite"):
        list(api.responses.create(model=MODEL, **body, extra_body={"cache_salt": script(nan=3)}))
    assert metric(server, "jaxserve_requests_total", protocol="responses", code="INTERNAL") == 3


@pytest.mark.slow
def test_stored_responses_belong_to_their_tenant(tmp_path):
    with agent_server(tmp_path, "--api-key", "a,b") as server, sdk(server, "a") as owner:
        response = owner.responses.create(model=MODEL, input="Hi")
        path = f"{URL}/{response.id}"
        with http(server, headers={"authorization": "Bearer b"}) as other:
            respond(other, input="Hi")
            replies = [other.get(path), other.get(f"{path}/input_items"), other.delete(path)]
            for fields in {"previous_response_id": response.id}, {"input": [{"id": response.output[0].id}]}:
                replies += [other.post(url, json=fields) for url in (URL, f"{URL}/input_tokens")]
        assert all("there is no stored" in refusal(reply, 404) for reply in replies)
        assert owner.responses.retrieve(response.id) == response
        assert metric(server, "jaxserve_response_store_bytes") > 0


@pytest.mark.slow
def test_the_options_bound_the_store_and_the_memory_of_a_request(tmp_path):
    flags = "--response-store-memory", "0.00001", "--response-store-seconds", "0.05", "--request-memory", "0.001"
    with agent_server(tmp_path, *flags) as server, http(server) as web:
        assert not respond(web, input="Hi", metadata={"a": "b" * 11_000})["store"]
        response = respond(web, input="Hi")
        assert response["store"]
        eventually(lambda: metric(server, "jaxserve_response_store_bytes") == 0)
        refusal(web.get(f"{URL}/{response['id']}"), 404)
        # A stream's last event repeats all of it, so its logprobs count too.
        events = read_events(ResponseStreamEvent, web.post(URL, json={"input": "Hi", "stream": True}))
        assert events[-1]["type"] == "response.completed"
        reply = web.post(URL, json={"input": "a", "stream": True, "top_logprobs": 20, "max_output_tokens": 50})
        assert "--request-memory" in reply.text and "response.incomplete" not in reply.text
        eventually(lambda: metric(server, "jaxserve_request_memory_bytes") == 0)
