"""A parrot's server, with the other engines' published stubs as its clients."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from jetstream.core.proto.jetstream_pb2_grpc import OrchestratorStub
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from jaxserve.v1.inference_pb2 import GetStatsRequest
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from tests import tiny
from tests.forked import ForkedServer

HERE = Path(__file__).parent
BOS, CONTEXT, SLOTS = 1, 60000, 4
CONFIG = tiny.LLAMA | {"max_position_embeddings": CONTEXT, "bos_token_id": BOS, "architectures": ["LlamaForCausalLM"]}
MODEL_DEFAULTS = {"temperature": 0.5, "top_p": 0.25, "top_k": 7, "min_p": 0.125, "repetition_penalty": 1.5}


class Parrot:
    def __init__(self, server, folder, channel):
        self.server, self.folder, self.channel = server, folder, channel
        self.vllm, self.jetstream = VllmEngineStub(channel), OrchestratorStub(channel)

    def last_request(self):
        """As the engine saw it."""
        return json.loads((self.folder / "notes").read_text().splitlines()[-1])

    def stats(self, **options):
        return InferenceServiceStub(self.channel).GetStats(GetStatsRequest(), **options)

    def idle(self):
        stats = self.stats()
        return stats.running == stats.waiting == stats.pages_used == 0


def write_model(folder, tokenizer=None):
    tiny.write_model(folder, CONFIG, tokenizer=tokenizer)
    (folder / "generation_config.json").write_text(json.dumps(MODEL_DEFAULTS))
    return folder


@contextmanager
def serve(folder, *arguments):
    env = os.environ | {"PARROT_NOTES": str(folder / "notes")}
    with (
        ForkedServer(folder, "--load-format", "dummy", *arguments, engine=str(HERE / "parrot.py"), env=env) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        yield Parrot(server, folder, channel)
        assert "Traceback" not in server.log


def ids_of(text):
    return tiny.byte_tokenizer().encode(text).ids


def failure(method, request, **options):
    """The status's name and text."""
    with pytest.raises(grpc.RpcError) as caught:
        list(method(request, **options))
    return caught.value.code().name, caught.value.details()


def with_fields(message, wire):
    """Add fields that these stubs are too old to have."""
    message.MergeFromString(wire)
    return message
