"""Whatever a client sends gets an answer, or an error that blames the request."""

import grpc
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxserve.server.http_api.openai import protocol
from jaxserve.v1 import inference_pb2 as pb

pytestmark = [pytest.mark.slow, pytest.mark.rotating(one_in=2)]

# The scripted engine would take a salt for a script.
KINDS = protocol.Generate, protocol.Completion, protocol.ChatCompletion, protocol.Tokenize, protocol.Detokenize
NAMES = sorted({name for kind in KINDS for name in kind.__struct_fields__} - {"cache_salt"} | protocol.SAMPLING)
KEYS = st.sampled_from(["role", "content", "name", "type", "text", "5", "-1", "include_usage", "mood", "self", ""])
NUMBERS = st.integers(-2, 3) | st.sampled_from([20, 21, 258, 259, 2**31, 2**64, -(2**63), 10**400, 0.5, 1e308, 1e-320])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=4) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
CHAT = {"messages": [{"role": "user", "content": "a"}]}
SOUND = {
    "/v1/completions": {"prompt": "a", "max_tokens": 3, "echo": True, "logprobs": 1},
    "/v1/chat/completions": CHAT | {"max_tokens": 3},
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [5]},
}


def fuzz(examples):
    quiet = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=quiet)


@fuzz(600)
@given(
    st.sampled_from([*SOUND, *list(SOUND)[:2]]),
    st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=2),
)
def test_http_fields(web, path, fields):
    reply = web.post(path, json=SOUND[path] | fields)
    assert reply.status_code in (200, 400, 404), reply.text
    assert ('{"error":' in reply.text) == (reply.status_code != 200)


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
