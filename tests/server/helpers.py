import time
import urllib.error
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from scripts.bench.server import Server
from tests import scripted


def scripted_server(model, *arguments):
    return Server(model, "--load-format", "dummy", *arguments, command=scripted.COMMAND)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def health(server, service=""):
    """The gRPC status and the HTTP one."""
    with grpc.insecure_channel(server.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service), timeout=30)
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        status = opener.open(f"http://{server.http_address}/health", timeout=30).status
    except urllib.error.HTTPError as error:
        status = error.code
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status), status
