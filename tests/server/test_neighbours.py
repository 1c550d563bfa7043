"""Requests that are hard on the server, and what they cost the others. scripts/bench/neighbours.py times them."""

import json
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial

import grpc
import psutil
import pytest

from jaxserve import Client
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from scripts.bench.neighbours import CHAT, LONGEST_TOKEN, SLOW_REGEX, TEXT, request, write_model
from tests.scripted import script
from tests.server.helpers import eventually, gone, http, metric, raw_post, scripted_server

pytestmark = pytest.mark.slow

BUDGET = 2**27
ENDLESS = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "cache_salt": script(delay=0.01)}
GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def shared_server(folder):
    with scripted_server(folder, "--request-memory", BUDGET / 2**30) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(shared_server):
    """Sees that the test leaves nothing running, and nothing counted."""
    yield shared_server
    with Client(shared_server.address) as client:
        eventually(lambda: (stats := client.stats()).running == stats.waiting == stats.pages_used == 0)
    eventually(lambda: held(shared_server) == 0)


@pytest.fixture
def web(server):
    with http(server) as web:
        yield web


def held(server):
    return metric(server, "jaxserve_request_memory_bytes")


def send(server, data):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    host, port = server.http_address.split(":")
    connection.connect((host, int(port)))
    connection.sendall(data)
    return connection


def helpers_of(server):
    """Returns the processes that work for a request: the trials of grammars, and the tokenizer's workers."""
    found = []
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if "grammar_worker" in " ".join(child.cmdline()) else child.children()
    return found


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[LONGEST_TOKEN] * 28_000] * 2, "n": 128, "max_tokens": 1, "echo": True},
        {"prompt": [[5] * 28_000] * 2, "n": 128, "max_tokens": 1, "return_token_ids": True},
        {"prompt": [5] * 3000, "n": 128, "max_tokens": 1, "prompt_logprobs": 1},
        {"prompt": [5] * 28_000, "max_tokens": 1, "prompt_logprobs": 20, "stream": True},
        {"prompt": "a", "n": 128, "max_tokens": 30_000, "ignore_eos": True},
    ],
    ids=range(5),
)
def test_a_request_that_would_hold_too_much_is_refused_alone_before_any_work(server, web, body):
    steps = partial(metric, server, "jaxserve_step_seconds_count")
    content = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
    with raw_post(server, content[:-1], len(content)) as neighbour:
        before = steps()
        reply = web.post(TEXT, json=body)
        assert reply.status_code == 400 and "--request-memory" in reply.text and steps() == before
        neighbour.sendall(content[-1:])
        assert neighbour.recv(12) == b"HTTP/1.1 200"


def test_an_answer_that_grows_too_large_fails_unless_it_is_streamed(web):
    body = {"prompt": "a", "n": 8, "max_tokens": 1400, "logprobs": 20}
    reply = web.post(TEXT, json=body)
    assert reply.status_code == 400 and "stream the answer" in reply.text
    assert web.post(TEXT, json=body | {"stream": True}).text.count('"finish_reason":"length"') == 8


def test_streams_that_never_read_their_prompts_logprobs_are_held_to_the_budget(server, web):
    body = {"prompt": [5] * 4000, "max_tokens": 30_000 - 4000, "prompt_logprobs": 20, "stream": True}
    with ExitStack() as stack:
        streams = [stack.enter_context(send(server, request(TEXT, body | {"n": 8}))) for _ in range(12)]
        statuses = [stream.recv(12)[-3:] for stream in streams]
        assert set(statuses) == {b"200", b"429"} and statuses.count(b"200") <= 5
        assert held(server) <= BUDGET and web.post(TEXT, json={"prompt": "a"}).status_code == 200


def test_a_stalled_upload_or_an_unread_answer_gives_way_only_if_it_is_the_largest(server, web):
    def upload(size):
        return stack.enter_context(raw_post(server, b'{"prompt": "a"' + b" " * (size - 15), size))

    body = {"prompt": [[5]] * 8, "max_tokens": 1000, "logprobs": 20, "return_tokens_as_token_ids": True}
    with ExitStack() as stack:
        small = upload(100)
        unread = stack.enter_context(send(server, request(TEXT, body))).makefile("rb")
        assert unread.readline().startswith(b"HTTP/1.1 200")
        for _ in range(BUDGET // 2**23):
            upload(2**23)
        eventually(lambda: metric(server, "jaxserve_requests_total", code="RESOURCE_EXHAUSTED"))
        small.sendall(b"}")
        assert small.recv(12) == b"HTTP/1.1 200" and web.post(TEXT, json={"prompt": "a"}).status_code == 200
        assert held(server) <= BUDGET


def test_a_grpc_call_that_is_stuck_in_its_first_message_gives_way_with_a_status(server):
    window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    ended = partial(metric, server, "jaxserve_requests_total", protocol="grpc", code="RESOURCE_EXHAUSTED")
    with grpc.insecure_channel(server.address, window) as channel, ExitStack() as stack:
        sampling = {"max_tokens": 1, "prompt_logprobs": 20}
        call = InferenceServiceStub(channel).Generate(pb.GenerateRequest(tokens={"ids": [5] * 5000}, sampling=sampling))
        call.initial_metadata()
        for _ in range(BUDGET // 2**23 - 2):
            stack.enter_context(raw_post(server, b" " * 2**23, 2**23 + 1))
        eventually(lambda: ended() == 1)
        with pytest.raises(grpc.RpcError, match="held the most") as caught:
            list(call)
    assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("more", [b"\r\n", GET, GET * 20_000], ids=["line", "request", "flood"])
def test_a_client_that_sends_more_and_then_leaves_cancels_its_request(server, more, at_once):
    with send(server, request(TEXT, ENDLESS) + (more if at_once else b"")) as connection:
        eventually(lambda: metric(server, "jaxserve_requests_running") == 1)
        connection.sendall(b"" if at_once else more)
    eventually(lambda: metric(server, "jaxserve_requests_running") == 0, 10)


def test_pipelined_requests_are_answered_in_order(server):
    last = b"GET /live HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
    with send(server, request(TEXT, ENDLESS | {"max_tokens": 20}) + GET) as connection:
        connection.sendall(last)
        replies = connection.makefile("rb").read()
    assert replies.index(b'"length"') < replies.index(b"SERVING") < replies.index(b"LIVE")


def test_a_long_prompt_gets_the_same_tokens_or_error_from_a_worker(web):
    text = "#" * 200_000 + "é"
    assert web.post("/tokenize", json={"prompt": text}).json()["count"] == 200_000 // 64 + 2
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 600}
    tokens = web.post("/tokenize", json=chat).json()["tokens"]
    assert web.post("/detokenize", json={"tokens": tokens}).json()["prompt"].startswith("user: a\nassistant: b\n" * 600)
    reply = web.post(CHAT, json={"messages": [{"role": "user", "content": "a" * 200_000}]})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("path", "body"), [("/tokenize", {"prompt": "#" * 8_000_000}), (TEXT, {"prompt": "a", "regex": SLOW_REGEX})]
)
def test_work_before_the_engine_holds_up_nobody_and_stops_when_its_caller_leaves(server, web, path, body):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(send(server, request(path, body)))
        eventually(lambda: helpers_of(server), 60)
        assert web.post(TEXT, json={"prompt": "#" * 3000}).status_code == 200
        eventually(lambda: helpers_of(server))  # they are still at it
    eventually(lambda: not helpers_of(server), 2)


@pytest.mark.parametrize("blow", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.thorough)])
def test_no_child_outlives_the_server(folder, blow):
    with scripted_server(folder, "--drain-seconds", 0.1) as server, ExitStack() as stack:
        stack.enter_context(send(server, request("/tokenize", {"prompt": "#" * 8_000_000})))
        eventually(lambda: helpers_of(server), 60)
        for number in range(24):
            stack.enter_context(send(server, request(TEXT, {"prompt": "a", "regex": f"{SLOW_REGEX}{number}"})))
        eventually(lambda: len(helpers_of(server)) > 2)
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(blow)
        server.process.wait(15)
        eventually(lambda: all(map(gone, children)), 2)
