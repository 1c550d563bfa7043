"""Each protocol passes `bad_words`, `allowed_token_ids` and its limit on thinking to the engine."""

import pytest

from jaxserve import Client, SamplingParams
from jaxserve.cli import main
from tests.scripted import script
from tests.server.helpers import http
from tests.server.http_api.agent_helpers import THOUGHT, agent_server, encode

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hi"}]
THINKS = script(force=encode(f"<think>{THOUGHT}"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agent_server(tmp_path_factory.mktemp("agent")) as server:
        yield server


def test_every_protocol_limits_the_thought(server):
    common = {"cache_salt": THINKS, "max_tokens": 6}
    with http(server) as web, Client(server.address) as client:
        chat = web.post("/v1/chat/completions", json=common | {"messages": CHAT, "thinking_token_budget": 2}).json()
        response = web.post("/v1/responses", json=common | {"input": "Hi", "thinking_token_budget": 2}).json()
        thinking = {"type": "enabled", "budget_tokens": 2}
        message = web.post("/v1/messages", json=common | {"messages": CHAT, "thinking": thinking}).json()
        (output,) = client.generate([CHAT], SamplingParams(max_tokens=6, thinking_token_budget=2), cache_salt=THINKS)
    thoughts = chat["choices"][0]["message"]["reasoning"], response["output"][0]["content"][0]["text"]
    assert {*thoughts, message["content"][0]["thinking"], output.reasoning} == {THOUGHT[:2]}


def test_every_protocol_takes_the_bans(server, capsys, monkeypatch):
    monkeypatch.setattr("jaxserve.cli.show_logs", lambda: None)
    rules = {"allowed_token_ids": encode("ab"), "bad_words": ["aa"], "max_tokens": 4, "n": 2}
    with http(server) as web, Client(server.address) as client:
        choices = web.post("/v1/completions", json=rules | {"prompt": "x"}).json()["choices"]
        samples = client.generate("x", SamplingParams(**rules))[0].samples
    assert [one["text"] for one in choices] == [one.text for one in samples] == ["abab"] * 2
    flags = "--allowed-token-ids", ",".join(map(str, encode("ab"))), "--bad-words", "aa", "--max-tokens", "4"
    assert not main(["generate", "x", "--server", server.address, *flags])
    assert "abab" in capsys.readouterr().out
