"""Any message gets an answer or a status that names the caller's mistake. The messages come from the descriptors."""

from collections import Counter

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from smg_grpc_proto.generated import vllm_engine_pb2

from jaxserve.compat import jetstream_pb2  # which has the fields that came after the published stubs

pytestmark = pytest.mark.slow

VLLM = vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"].methods_by_name
JETSTREAM = jetstream_pb2.DESCRIPTOR.services_by_name["Orchestrator"].methods_by_name
SMALL = st.integers(0, 6)
SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_ENUM: SMALL,
    Field.CPPTYPE_INT32: SMALL | st.integers(-2, 300) | st.sampled_from([-(2**31), 2**31 - 1]),
    Field.CPPTYPE_UINT32: SMALL | st.integers(0, 300) | st.sampled_from([2**31, 2**32 - 1]),
    Field.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.CPPTYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.CPPTYPE_STRING: st.text(max_size=8) | st.sampled_from(["<s>", "</s>", "\0", "é" * 300]),
}


def values(field):
    kind = field.message_type
    if kind and kind.GetOptions().map_entry:
        return st.dictionaries(*map(values, kind.fields), max_size=3)
    one = messages(kind) if kind else st.binary() if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type]
    return st.lists(one, max_size=4) if field.is_repeated else one


def messages(kind):
    """A few fields at a time, since with many nearly every message is refused at its first mistake."""
    settable = [st.tuples(st.just(field.name), values(field)) for field in kind.fields]
    return st.lists(st.one_of(settable), max_size=3).map(lambda fields: GetMessageClass(kind)(**dict(fields)))


def is_set(message, name):
    return any(field.name == name for field, _ in message.ListFields())


def outcomes(parrot, method, requests, examples):
    path, seen = f"/{method.containing_service.full_name}/{method.name}", Counter()
    call = parrot.channel.unary_stream(path, lambda request: request.SerializeToString())

    @settings(max_examples=examples, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(requests)
    def check(request):
        sampling = getattr(request, "sampling_params", request)
        if "max_tokens" in sampling.DESCRIPTOR.fields_by_name and not is_set(sampling, "max_tokens"):
            sampling.max_tokens = 6  # or it fills the context
        try:
            assert list(call(request, timeout=30))
            seen["OK"] += 1
        except grpc.RpcError as error:
            no_adapter = ["NOT_FOUND"] * bool(getattr(request, "lora_adapter_id", ""))
            assert error.code().name in ("INVALID_ARGUMENT", "UNIMPLEMENTED", *no_adapter) and error.details()
            seen[error.code().name] += 1

    check()
    return seen


def merged(*parts):
    whole = type(parts[0])()
    for part in parts:
        whole.MergeFrom(part)
    return whole


def test_generate(parrot):
    request, kind = vllm_engine_pb2.GenerateRequest, VLLM["Generate"].input_type
    sound = st.sampled_from([request(text="ab"), request(tokenized={"input_ids": [10]}, stream=True)])
    sampling = st.builds(request, sampling_params=messages(vllm_engine_pb2.SamplingParams.DESCRIPTOR))
    requests = st.builds(merged, sound, sampling) | st.builds(merged, sound, sampling, messages(kind)) | messages(kind)
    seen = outcomes(parrot, VLLM["Generate"], requests, 250)
    assert seen["OK"] > 30 and seen["INVALID_ARGUMENT"] > 30


def test_decode(parrot):
    sound, any_request = (
        jetstream_pb2.DecodeRequest(text_content={"text": "a"}),
        messages(JETSTREAM["Decode"].input_type),
    )
    seen = outcomes(parrot, JETSTREAM["Decode"], st.builds(merged, st.just(sound), any_request) | any_request, 100)
    assert seen["OK"] > 15 and seen["INVALID_ARGUMENT"] > 15


@pytest.mark.parametrize("name", ["Abort", "GetLoads", "FlushCache"])
def test_the_other_methods_that_read_their_request(parrot, name):
    assert outcomes(parrot, VLLM[name], messages(VLLM[name].input_type), 20)["OK"]
