"""`generate --input` beside the HTTP API, and under signals, on the scripted engine."""

import json
import signal
import subprocess
import sys
from dataclasses import asdict

import pytest

from jaxserve import Client, SamplingParams
from jaxserve.cli import main
from tests import chats, scripted, tiny
from tests.chats import CALLS, HELLO, TEMPLATES, TOOLS, WRITTEN
from tests.scripted import script
from tests.server.helpers import eventually, http, scripted_server

pytestmark = pytest.mark.slow

OPTIONS = "--served-model-name", "tiny", "--chat-template", TEMPLATES["qwen"]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr("jaxserve.cli.show_logs", lambda: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with scripted_server(folder, *OPTIONS, "--no-prefix-caching") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def calling(tmp_path):
    """A chat whose answer is two calls."""
    ids = [*chats.marked_tokenizer().encode(WRITTEN["qwen"]).ids, tiny.END]
    (tmp_path / "ids").write_text(json.dumps(ids))
    return {"messages": HELLO, "tools": TOOLS, "cache_salt": script(force=str(tmp_path / "ids"))}


def command(tmp_path, lines, *flags):
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return ["generate", "--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl"), *flags]


def results(tmp_path):
    return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(part) for key, part in value.items() if key not in ("id", "created")}
    return list(map(without_ids, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("in_process", [False, True])
def test_a_batch_line_gets_what_its_body_gets_over_http(server, folder, calling, scripted_engine, tmp_path, in_process):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Zwölf"}]}]
    requests = [
        (CHAT, calling),
        (CHAT, {"model": "tiny", "messages": parts, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"messages": HELLO, "max_tokens": 2, "stream": True, "stream_options": {"include_usage": True}}),
        (TEXT, {"prompt": ["a", "bc"], "n": 2, "echo": True, "logprobs": 1}),
        (TEXT, {"prompt": "abcd", "truncate_prompt_tokens": 2, "stop": "H", "include_stop_str_in_output": True}),
        (TEXT, {"prompt": "a" * 3000}),
        (TEXT, {"prompt": "a", "model": "another"}),
        (CHAT, {"messages": HELLO, "modalities": ["audio"]}),
    ]
    lines = [
        {"custom_id": f"r{index}", "method": "POST", "url": url, "body": body}
        for index, (url, body) in enumerate(requests)
    ]
    source = ["--model", str(folder), *OPTIONS, "--no-prefix-caching"] if in_process else ["--server", server.address]
    assert main(command(tmp_path, lines, *source)) == 2
    with http(server) as web:
        replies = [web.post(url, json=body | {"stream": False, "stream_options": None}) for url, body in requests]
    assert [reply.status_code for reply in replies] == [200] * 5 + [400, 404, 400]
    for line, result, reply in zip(lines, results(tmp_path), replies, strict=True):
        assert (result["custom_id"], result["error"]) == (line["custom_id"], None)
        assert result["response"]["status_code"] == reply.status_code
        assert without_ids(result["response"]["body"]) == without_ids(reply.json())


def test_a_plain_line_may_have_any_field_of_the_http_api(server, calling, tmp_path):
    lines = [
        calling,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "max_completion_tokens": 3},
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "unicorn"}}}},
    ]
    assert main(command(tmp_path, lines, "--server", server.address)) == 2
    called, short, constrained = results(tmp_path)
    functions = [call["function"] for call in called["tool_calls"]]
    assert [(function["name"], json.loads(function["arguments"])) for function in functions] == CALLS
    assert (called["text"], called["finish_reason"], short["text"]) == ("", "tool_calls", "FGH")
    assert "unicorn" in constrained["error"]["message"]
    assert not any("extra" in result for result in results(tmp_path))


@pytest.mark.parametrize("prompt", ["abc", HELLO])
def test_a_plain_result_has_the_values_of_the_python_api(server, tmp_path, prompt):
    settings = {"max_tokens": 5, "logprobs": 2, "prompt_logprobs": 0, "stop": "I", "n": 2}
    assert main(command(tmp_path, [{"prompt": prompt} | settings], "--server", server.address)) == 0
    with Client(server.address) as client:
        (output,) = client.generate([prompt], SamplingParams(**settings), progress=False)
    (result,) = results(tmp_path)
    expected = [
        {name: value for name, value in asdict(one).items() if value and name not in ("index", "prompt_token_ids")}
        | {"weights_version": 0}
        for one in output.samples
    ]
    assert result["prompt_token_ids"] == output.prompt_token_ids
    assert result["samples"] == expected and expected[0].items() <= result.items()


def test_printed_results_can_be_resumed_and_the_input_is_no_output(server, tmp_path, capsys):
    words = command(tmp_path, ["a"], "--max-tokens", "1", "--server", server.address)
    assert main(words[:3] + words[5:]) == 0
    (tmp_path / "out.jsonl").write_text(capsys.readouterr().out)
    assert main(words) == 0 and "0/1" not in capsys.readouterr().err
    assert main([*words, "--output", words[2]]) == 2 and "is the input" in capsys.readouterr().err


def test_other_flags_or_another_template_make_results_stale(server, folder, scripted_engine, tmp_path, capsys):
    words = command(tmp_path, ["a"], "--max-tokens", "1")
    assert main([*words, "--server", server.address]) == 0
    before = results(tmp_path)
    assert main([*words, "--server", server.address, "--temperature", "0"]) == 2
    assert "or other flags" in capsys.readouterr().err
    assert main([*words, "--model", str(folder), *OPTIONS, "--max-num-seqs", "2"]) == 0
    assert main([*words, "--model", str(folder)]) == 2
    assert "is from other weights, or another tokenizer, template" in capsys.readouterr().err
    assert results(tmp_path) == before


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_loses_no_finished_row_and_the_same_command_resumes(server, tmp_path, capsys, number, status):
    """The first row takes a step for each of 2,000 tokens, and its steps are slow until `pace` is emptied."""
    (pace := tmp_path / "pace").write_text("0.01")
    slow = {"prompt": "a", "max_tokens": 2000, "cache_salt": script(delay=str(pace))}
    words = command(tmp_path, [slow, *["b"] * 600], "--max-tokens", "1", "--server", server.address)
    output = tmp_path / "out.jsonl"
    with subprocess.Popen([sys.executable, scripted.__file__, *words], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: output.exists() and output.read_text().count("\n") == 600, seconds=120)
        finally:
            process.send_signal(number)
        log = process.communicate(timeout=60)[1]
    assert process.returncode == status and "Traceback" not in log
    assert number == signal.SIGKILL or ("600/601" in log and "run the same command to go on" in log)

    kept = sorted(results(tmp_path), key=lambda result: result["index"])
    pace.write_text("")
    assert main(words) == 0
    first, *rest = results(tmp_path)
    assert (len(first["token_ids"]), rest) == (2000, kept)
    assert "600/601" in capsys.readouterr().err
