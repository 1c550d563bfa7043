"""The real Traefik on the shipped config, and load through it. Each "machine" is an address on loopback."""

import json
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx2

from jaxserve import Client, SamplingParams
from jaxserve.core.outputs import collect
from jaxserve.utils.errors import Error
from scripts.deploy.bundle import ROOT
from tests.ports import free_ports
from tests.programs import program
from tests.scripted import script, usual_token
from tests.server.helpers import http

MACHINES = {"10.0.0.1": "127.0.0.2", "10.0.0.2": "127.0.0.3"}
TOKENS, PACE = 12, script(delay=0.002)


@contextmanager
def traefik(folder, port, http_port):
    """Only addresses and ports differ from the shipped files."""
    near, near_http = (f"127.0.0.1:{number}" for number in free_ports(2))
    changes = {
        "traefik.yml": {'":50051"': near, '":8000"': near_http},
        "servers.yml": {"50051\n": f"{port}\n", ":8000\n": f":{http_port}\n", **MACHINES},
    }
    for name, replacements in changes.items():
        text = (ROOT / "scripts/traefik" / name).read_text()
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, new)
        (folder / name).write_text(text)
    with subprocess.Popen([program("traefik"), "--configFile=traefik.yml"], cwd=folder, env={}) as process:
        try:
            yield SimpleNamespace(address=near, http_address=near_http)
        finally:
            process.kill()


def grpc_stream(client):
    chunks = client.stream("a", SamplingParams(max_tokens=TOKENS), cache_salt=PACE)
    return "whole" if collect(list(chunks)).token_ids == list(map(usual_token, range(TOKENS))) else "wrong tokens"


def http_stream(web):
    body = {"prompt": "a", "max_tokens": TOKENS, "cache_salt": PACE, "stream": True}
    reply = web.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}})
    if reply.status_code != 200:
        return str(reply.status_code)
    *_, last, end = (event.removeprefix("data: ") for event in reply.text.strip().split("\n\n"))
    return "whole" if end == "[DONE]" and json.loads(last)["usage"]["completion_tokens"] == TOKENS else "cut short"


def tokenize(web):
    """Work that is not a generation must not be refused early either."""
    status = web.post("/tokenize", json={"prompt": "a"}).status_code
    return "whole" if status == 200 else str(status)


def outcome(call, connection):
    try:
        return call(connection)
    except Error as error:
        return error.code
    except (httpx2.HTTPError, ValueError, KeyError) as error:
        return type(error).__name__


@contextmanager
def load(proxy):
    """Callers that keep their connections and never retry. When it ends, the counter has (call, outcome) pairs."""
    total, outcomes, stop = Counter(), [], threading.Event()

    def caller(call, connection):
        while not stop.wait(0.05):
            outcomes.append((call.__name__, outcome(call, connection)))

    with ExitStack() as stack:
        threads = []
        for call in grpc_stream, grpc_stream, http_stream, http_stream, tokenize:
            connection = stack.enter_context(Client(proxy.address) if call is grpc_stream else http(proxy))
            threads.append(threading.Thread(target=caller, args=(call, connection), daemon=True))
            threads[-1].start()
        try:
            yield total
        finally:
            stop.set()
            for thread in threads:
                thread.join(90)
    total.update(outcomes)
    total.update(("caller", "stuck") for thread in threads if thread.is_alive())
