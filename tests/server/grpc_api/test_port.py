"""What the two services share with ours: the port, reflection, keys, health, restarts and the event loop."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from jetstream.core.proto import jetstream_pb2 as jetstream
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from tests import tiny
from tests.server.grpc_api.servers import CONTEXT, MODEL_DEFAULTS, failure, serve, with_fields, write_model
from tests.server.helpers import eventually, health

pytestmark = pytest.mark.slow

SERVICES = vllm.DESCRIPTOR.services_by_name["VllmEngine"], jetstream.DESCRIPTOR.services_by_name["Orchestrator"]
KEY = [("authorization", "Bearer sesame")]


def healthy(parrot):
    return (
        parrot.vllm.HealthCheck(vllm.HealthCheckRequest()).healthy,
        parrot.jetstream.HealthCheck(jetstream.HealthCheckRequest()).is_live,
    )


def assert_covers(ours, theirs, *, whole):
    """Each of our fields that they have too is the same on the wire. With `whole`, we have all of theirs."""
    if ours.name == "Unread":
        return
    assert not whole or set(theirs.fields_by_name) <= set(ours.fields_by_name)
    for field in theirs.fields:
        if mine := ours.fields_by_name.get(field.name):
            traits = "number", "type", "is_repeated", "has_presence"
            assert [getattr(mine, name) for name in traits] == [getattr(field, name) for name in traits], field.name
            if field.message_type:
                assert_covers(mine.message_type, field.message_type, whole=whole)


@pytest.mark.parametrize("published", SERVICES, ids=lambda service: service.name)
def test_reflection_agrees_with_the_published_proto(parrot, published):
    database = ProtoReflectionDescriptorDatabase(parrot.channel)
    assert published.full_name in database.get_services()
    assert health(parrot.server, published.full_name) == ("SERVING", 200)
    ours = DescriptorPool(database).FindServiceByName(published.full_name)
    assert set(ours.methods_by_name) == set(published.methods_by_name)
    for method in published.methods:
        mine = ours.methods_by_name[method.name]
        assert mine.server_streaming == method.server_streaming
        assert_covers(mine.input_type, method.input_type, whole=True)
        assert_covers(mine.output_type, method.output_type, whole=False)


def test_big_prompts_and_answers_do_not_hold_up_health(parrot):
    def work():
        text, ids = "a" * 15_000_000, [10] * 3_000_000
        for method, message in (
            (parrot.vllm.Generate, vllm.GenerateRequest(text=text)),
            (parrot.vllm.Generate, vllm.GenerateRequest(tokenized={"input_ids": ids})),
            (parrot.jetstream.Decode, jetstream.DecodeRequest(text_content={"text": text})),
            (parrot.jetstream.Decode, jetstream.DecodeRequest(token_content={"token_ids": ids})),
            (parrot.vllm.Generate, with_fields(vllm.GenerateRequest(text="a"), b"\x78\x01" * 7_000_000)),
        ):
            assert failure(method, message)[0] == "INVALID_ARGUMENT"
        sampling = {"max_tokens": 1, "prompt_logprobs": 20}
        (reply,) = parrot.vllm.Generate(vllm.GenerateRequest(text=text[:3999], sampling_params=sampling))
        return len(reply.complete.input_logprobs.top_logprobs)

    with ThreadPoolExecutor(1) as pool:
        working, longest = pool.submit(work), 0
        while not working.done():
            began = time.monotonic()
            assert healthy(parrot) == (True, True)
            longest = max(longest, time.monotonic() - began)
            time.sleep(0.02)
    assert working.result() == 4000 and longest < 2


def test_keys_a_restart_and_a_drain(tmp_path):
    """This tokenizer adds no BOS, and the operator has named the sampling defaults."""
    folder = write_model(tmp_path)
    with serve(folder, "--api-key", "sesame", "--generation-config", folder) as parrot:
        generate = vllm.GenerateRequest(tokenized={"input_ids": [10, 11]}, stream=True)
        decode = jetstream.DecodeRequest(token_content={"token_ids": [10, 11]})
        assert healthy(parrot) == (True, True)
        assert failure(parrot.vllm.Generate, generate)[0] == "UNAUTHENTICATED"
        assert failure(parrot.vllm.GetTokenizer, common_pb2.GetTokenizerRequest())[0] == "UNAUTHENTICATED"
        assert failure(parrot.jetstream.Decode, decode)[0] == "UNAUTHENTICATED"

        decoding = parrot.jetstream.Decode(decode, metadata=KEY)
        decoded = list(next(decoding).stream_content.samples[0].token_ids)
        assert MODEL_DEFAULTS.items() <= parrot.last_request()["sampling"].items()
        generating = parrot.vllm.Generate(generate, metadata=KEY)
        generated = list(next(generating).chunk.token_ids)

        parrot.server.engine.kill()
        eventually(lambda: healthy(parrot) == (False, False))
        tokens = 2 * parrot.stats(metadata=KEY).steps + 100  # more than the lost engine made
        eventually(lambda: healthy(parrot) == (True, True))
        parrot.server.process.send_signal(signal.SIGTERM)
        eventually(lambda: healthy(parrot) == (False, False))
        assert parrot.vllm.HealthCheck(vllm.HealthCheckRequest()).message == "the server is stopping"
        assert failure(parrot.vllm.Generate, generate, metadata=KEY)[0] == "UNAVAILABLE"
        assert failure(parrot.jetstream.Decode, decode, metadata=KEY)[0] == "UNAVAILABLE"

        while len(decoded) < tokens:
            decoded += next(decoding).stream_content.samples[0].token_ids
        while len(generated) < tokens:
            generated += next(generating).chunk.token_ids
        assert decoded[:tokens] == generated[:tokens] == [10, 11] * (tokens // 2)
        decoding.cancel()
        generating.cancel()
        assert parrot.server.process.wait(20) == 0


def test_a_model_with_no_tokenizer_takes_ids_alone(tmp_path):
    for path in write_model(tmp_path).glob("tokenizer*"):
        path.unlink()
    with serve(tmp_path) as parrot:
        replies = parrot.jetstream.Decode(jetstream.DecodeRequest(token_content={"token_ids": [10, tiny.END]}))
        assert [id for reply in replies for id in reply.stream_content.samples[0].token_ids] == [10, tiny.END]
        assert "no tokenizer" in failure(parrot.vllm.Generate, vllm.GenerateRequest(text="a"))[1]
        assert failure(parrot.vllm.GetTokenizer, common_pb2.GetTokenizerRequest())[0] == "FAILED_PRECONDITION"
        assert parrot.vllm.GetModelInfo(vllm.GetModelInfoRequest()).max_context_length == CONTEXT
