"""Whatever a client sends gets an answer, or an error that blames the request."""

import copy

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxserve.server.http_api.routes import API
from jaxserve.v1 import inference_pb2 as pb
from tests.adapters import write_adapter
from tests.server.helpers import http, scripted_server

pytestmark = [pytest.mark.slow, pytest.mark.rotating(one_in=2)]

# The fields of each route that reads a body. The scripted engine would take a salt for a script.
NAMES = {
    route.path: sorted({name for kind in route.body for name in kind.__struct_fields__} - {"cache_salt"})
    for route in API
}
KEYS = st.sampled_from(["role", "content", "name", "type", "text", "5", "-1", "include_usage", "mood", "self", ""])
NUMBERS = st.integers(-2, 3) | st.sampled_from([20, 21, 258, 259, 2**31, 2**64, -(2**63), 10**400, 0.5, 1e308, 1e-320])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=4) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
CHAT = {"messages": [{"role": "user", "content": "a"}]}
TEXT = {"type": "text", "text": "a"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "id": "a", "summary": [TEXT], "encrypted_content": "jaxserve:YQ=="},
        {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    "tools": [{"type": "function", "name": "a", "parameters": SCHEMA}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "a"}]},
    "reasoning": {"effort": "low", "summary": "auto"},
    "text": {"format": {"type": "text"}},
    "truncation": "auto",
    "max_output_tokens": 3,
}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "jaxserve:YQ=="}
DOCUMENT = {"type": "document", "source": {"type": "content", "content": [TEXT]}, "citations": {"enabled": False}}
MESSAGE_BODY = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [DOCUMENT]},
        {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "a", "name": "a", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT], "is_error": True}]},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"name": "a", "input_schema": SCHEMA, "input_examples": [{}]}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "max_tokens": 3,
}
SOUND = {
    "/v1/responses": RESPONSE,
    "/v1/responses/input_tokens": RESPONSE,
    "/v1/messages": MESSAGE_BODY,
    "/v1/messages/count_tokens": MESSAGE_BODY,
    "/v1/completions": {"prompt": "a", "max_tokens": 3, "echo": True, "logprobs": 1},
    "/v1/chat/completions": CHAT | {"max_tokens": 3},
    "/v1/embeddings": {"input": ["a", "b"]},
    "/v1/rerank": {"query": "a", "documents": ["a", {"text": "b"}]},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5]},
}

# These change the server, and so are sent to one of their own.
CHANGING = {
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "."},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
}


def fuzz(examples):
    quiet = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=quiet)


def assert_answered_or_blamed(reply):
    assert reply.status_code in (200, 400, 404), reply.text
    assert ('"error":{' in reply.text) == (reply.status_code != 200)


def test_every_route_with_a_body_is_fuzzed():
    assert SOUND.keys() | CHANGING.keys() == {route.path for route in API if route.body}


@pytest.mark.parametrize("path", SOUND)
@fuzz(120)
@given(data=st.data())
def test_http_fields(web, path, data):
    fields = data.draw(st.dictionaries(st.sampled_from(NAMES[path]), VALUES, min_size=1, max_size=2))
    assert_answered_or_blamed(web.post(path, json=SOUND[path] | fields))


def test_the_fields_of_adapters(tiny_llama, tmp_path):
    with (
        scripted_server(tiny_llama, "--enable-lora", "--allow-weight-updates", write_adapter(tmp_path)) as server,
        http(server) as web,
    ):
        assert all(web.post(path, json=body).is_success for path, body in CHANGING.items())

        @fuzz(120)
        @given(st.sampled_from(list(CHANGING)), st.data())
        def send(path, data):
            fields = data.draw(st.dictionaries(st.sampled_from(NAMES[path]), VALUES, min_size=1, max_size=2))
            assert web.post(path, json=CHANGING[path] | fields).status_code in (200, 400, 403, 404)

        send()


def places(value):
    """Yields each container in a body, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
@fuzz(200)
@given(data=st.data(), stream=st.booleans())
def test_http_values_deep_in_a_body(web, path, data, stream):
    body = copy.deepcopy(SOUND[path])
    spots = list(places(body))
    container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    container[key] = data.draw(VALUES | st.sampled_from([other[key] for other, key in places(SOUND[path])]))
    assert_answered_or_blamed(web.post(path, json=body | {"stream": stream, "max_tokens": 3}))


def _sampling_value(field):
    whole = st.integers(-1, 3) | st.sampled_from([21, 259, 2**31 - 1])
    if field.name == "logit_bias":
        return st.dictionaries(whole, st.floats(width=32), max_size=2)
    kinds = {field.TYPE_FLOAT: st.floats(width=32), field.TYPE_STRING: st.text(max_size=3)}
    kinds |= {field.TYPE_BOOL: st.booleans(), field.TYPE_UINT64: st.integers(0, 2**64 - 1)}
    one = kinds.get(field.type, whole)
    return st.lists(one, max_size=3) if field.is_repeated else one


SAMPLING = st.one_of(
    st.fixed_dictionaries({field.name: _sampling_value(field)}) for field in pb.SamplingParams.DESCRIPTOR.fields
)
MESSAGE = st.fixed_dictionaries({}, optional=dict.fromkeys(["role", "content", "name"], st.text(max_size=3)))
INPUT = st.one_of(
    st.fixed_dictionaries({"prompt": st.text(max_size=5)}),
    st.lists(st.integers(-1, 259), max_size=3).map(lambda ids: {"tokens": {"ids": ids}}),
    st.lists(MESSAGE, max_size=2).map(lambda messages: {"chat": {"messages": messages}}),
)


@fuzz(400)
@given(INPUT, SAMPLING, SAMPLING, st.integers(-(2**31), 2**31 - 1))
def test_grpc_fields(server, client, prompt, one, other, priority):
    request = pb.GenerateRequest(**prompt, sampling={"max_tokens": 3} | one | other, priority=priority)
    try:
        assert list(client._stub.Generate(request, timeout=30))[-1].finish_reason
    except grpc.RpcError as error:
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
