import json
import socket
import time

import grpc
import httpx2
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests import scripted
from tests.forked import ForkedServer


def scripted_server(model, *arguments, env=None):
    return ForkedServer(model, "--load-format", "dummy", *arguments, engine=scripted.__file__, env=env)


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
    with http(server) as web:
        status = web.get("/health").status_code
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status), status


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def http(server, **settings):
    """Plain HTTP, for which loading the authorities would only take time."""
    return httpx2.Client(
        base_url=f"http://{server.http_address}", timeout=60, trust_env=False, verify=False, **settings
    )


def sdk(server, api_key="none"):
    """OpenAI's own client."""
    import openai

    return openai.OpenAI(
        base_url=f"http://{server.http_address}/v1", api_key=api_key, max_retries=0, http_client=http(server)
    )


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    with http(server) as web:
        families = text_string_to_metric_families(web.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples, f"there is no series {name}"
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def raw_post(server, body, length=None, path="/v1/completions"):
    """A socket that has sent a request, or the start of one, and has read nothing."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection = socket.create_connection(server.http_address.split(":"), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection
