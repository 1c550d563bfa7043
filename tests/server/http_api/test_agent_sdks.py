"""Agents' real SDKs, with only an address set, each call a tool and stream the answer to its result."""

import os
import re
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.programs import node_modules, program
from tests.server.helpers import eventually, metric
from tests.server.http_api.agent_helpers import ANSWER, agent_server

pytestmark = pytest.mark.slow

HOW_TO = (Path(__file__).parents[3] / "docs/how-to/agents.md").read_text()
ADDRESS = "localhost:8000"
# An example of the how-to, the protocol that it must then speak, and the edits that make it do so.
CASES = [
    ("OpenAI Agents SDK", "responses", {}),
    ("Anthropic's SDK", "anthropic", {}),
    ("Pydantic AI", "responses", {}),
    ("Pydantic AI", "openai", {"OpenAIResponsesModel": "OpenAIChatModel"}),
    (
        "Pydantic AI",
        "anthropic",
        {"OpenAIResponses": "Anthropic", "OpenAI": "Anthropic", ".openai": ".anthropic", "/v1": ""},
    ),
    ("LangChain", "openai", {}),
    ("LangChain", "responses", {'"unused"': '"unused", use_responses_api=True'}),
    ("LangChain", "anthropic", {"OpenAI": "Anthropic", "_openai": "_anthropic", "/v1": ""}),
    ("Vercel AI SDK", "responses", {}),
    ("Vercel AI SDK", "openai", {"provider(": "provider.chat("}),
    ("Vercel AI SDK", "anthropic", {"OpenAI": "Anthropic", "/openai": "/anthropic"}),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Turns tracing and proxies off, and fails the test if a Python client still looks for another host."""
    for name in list(os.environ):
        if re.match(r"(OPENAI|ANTHROPIC|LANGCHAIN|LANGSMITH|LOGFIRE|OTEL)_|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    look_up = socket.getaddrinfo
    strangers = []

    def look_up_loopback(host, *arguments, **settings):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strangers.append(host)
            raise socket.gaierror("only loopback may be reached")
        return look_up(host, *arguments, **settings)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    yield
    assert not strangers


@pytest.mark.parametrize(("sdk", "protocol", "edits"), CASES, ids=[f"{sdk}-{protocol}" for sdk, protocol, _ in CASES])
def test_a_tool_round_trip_and_a_streamed_answer(server, capfd, tmp_path, sdk, protocol, edits):
    language, code = re.search(rf"## {sdk}\n.*?```(\w+)\n(.*?)```", HOW_TO, re.DOTALL).groups()
    for old, new in (edits | {ADDRESS: server.http_address}).items():
        assert old in code
        code = code.replace(old, new)
    served = partial(metric, server, "jaxserve_requests_total", protocol=protocol, code="OK")
    before = served()
    if language == "python":
        exec(code, {"__name__": "example"})
    else:
        (tmp_path / "node_modules").symlink_to(node_modules())
        (tmp_path / "example.mjs").write_text(code)
        subprocess.run([program("node"), tmp_path / "example.mjs"], check=True, timeout=120)
    # The model gives this answer only to a prompt that has the tool's result.
    assert capfd.readouterr().out.endswith(ANSWER)
    eventually(lambda: served() == before + 2)
