"""Builds the gRPC server, with every service on the one port."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from jaxserve.compat import jetstream_pb2, jetstream_pb2_grpc, vllm_pb2, vllm_pb2_grpc
from jaxserve.server.grpc_api.inference import HandoffService, InferenceService
from jaxserve.server.grpc_api.jetstream import Orchestrator
from jaxserve.server.grpc_api.service import Context, api_key
from jaxserve.server.grpc_api.vllm import VllmEngine
from jaxserve.server.security import BEARER_HEADER, Tls
from jaxserve.server.state import ServerState
from jaxserve.utils import limits
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.v1 import handoff_pb2_grpc, inference_pb2, inference_pb2_grpc

# name: (the adapter, and the generated function that adds it)
SERVICES: dict[str, tuple[Callable[[ServerState], Any], Callable[[Any, Any], None]]] = {
    "jaxserve.v1.InferenceService": (InferenceService, inference_pb2_grpc.add_InferenceServiceServicer_to_server),
    "vllm.grpc.engine.VllmEngine": (VllmEngine, vllm_pb2_grpc.add_VllmEngineServicer_to_server),
    "jetstream_proto.Orchestrator": (Orchestrator, jetstream_pb2_grpc.add_OrchestratorServicer_to_server),
}
HANDOFF = "jaxserve.v1.HandoffService"  # between servers, with keys of its own
# What reflection describes, each after the files that it imports.
PROTOS = inference_pb2, vllm_pb2, jetstream_pb2, health_pb2, reflection_pb2
REFLECTION = "/grpc.reflection."
# The methods that need no key, by the start of their path. Reflection gives only the published protos.
OPEN = f"/{health.SERVICE_NAME}/", REFLECTION, *(f"/{name}/HealthCheck" for name in SERVICES)

# gRPC ignores a misspelt name, so the tests check each of these.
OPTIONS = {
    "grpc.so_reuseport": 0,  # or a second server binds the same port without an error
    "grpc.max_receive_message_length": limits.MESSAGE_BYTES,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5000,  # half the promised 10 s, for jitter
    "grpc.keepalive_time_ms": 1000 * limits.QUIET_SECONDS,  # by default a vanished client is noticed after two hours
    # Past these, gRPC cancels part of a burst. The waiting queue is our limit, and it refuses with a reason.
    "grpc.server.max_pending_requests": 100_000,
    "grpc.server.max_pending_requests_hard_limit": 100_000,
    "grpc.server_max_unrequested_time_in_server": 86_400,  # seconds that a call may wait to be picked up; else 30
}


class _Guard(grpc.aio.ServerInterceptor):
    """Checks the key before the request's message is read, and has a malformed message reach `rpc` as an error."""

    def __init__(self, server_state: ServerState) -> None:
        self._server_state = server_state

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        keys = self._server_state.handoff_keys if details.method.startswith(f"/{HANDOFF}/") else None
        try:
            if not details.method.startswith(OPEN):
                self._server_state.check_key(api_key(details.invocation_metadata), BEARER_HEADER, keys)
        except Error as error:
            reason = str(error)

            async def refuse(requests: Any, context: Context) -> None:
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

            return grpc.stream_stream_rpc_method_handler(refuse)
        handler = await continuation(details)
        if handler is None:
            if not details.method.startswith(REFLECTION):  # grpcurl tries v1 before v1alpha, in every run
                unknown = Error(f"there is no method {brief(details.method, 80)}", "UNIMPLEMENTED")
                self._server_state.tracker.record_refusal("grpc", unknown)
        elif details.method.split("/")[1] in (*SERVICES, HANDOFF):
            return handler._replace(request_deserializer=partial(_parse, handler.request_deserializer))
        return handler


def _parse(parser: Callable[[bytes], Any], data: bytes) -> Any:
    try:
        return parser(data)
    except DecodeError:
        return InvalidArgument("the message is not valid for this method; check the client's protos")


def make_server(server_state: ServerState) -> grpc.aio.Server:
    server = grpc.aio.server(options=list(OPTIONS.items()), interceptors=[_Guard(server_state)])
    for adapter, add in SERVICES.values():
        add(adapter(server_state), server)
    if server_state.handoff_keys:
        handoff_pb2_grpc.add_HandoffServiceServicer_to_server(HandoffService(server_state), server)
    server_state.services += SERVICES
    health_pb2_grpc.add_HealthServicer_to_server(server_state.health, server)
    pool = DescriptorPool()  # the other engines' protos are not in the default one
    for proto in PROTOS:
        pool.AddSerializedFile(proto.DESCRIPTOR.serialized_pb)
    reflection.enable_server_reflection([*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME], server, pool)
    return server


def add_port(server: grpc.aio.Server, address: str, tls: Tls | None) -> int:
    if tls is None:
        return server.add_insecure_port(address)
    credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)], tls.client_ca, tls.client_ca is not None)
    return server.add_secure_port(address, credentials)
