"""`generate` and `chat`, in process and against a server, on the scripted engine."""

import io
import json
import socket
import subprocess
import sys

import pytest

from jaxserve import LLM
from jaxserve.cli import main
from tests.server.helpers import scripted_server


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr("jaxserve.cli.show_logs", lambda: None)


@pytest.fixture(scope="module")
def server(tiny_llama):
    with scripted_server(tiny_llama) as server:
        yield server


@pytest.fixture(params=["in process", "server"])
def source(request, tiny_llama, scripted_engine):
    if request.param == "server":
        return ["--server", request.getfixturevalue("server").address]
    return ["--model", str(tiny_llama)]


def test_generate_streams_each_prompt(source, capsys):
    assert main(["generate", "a", "b", "--max-tokens", "9", "--stop", "I", *source]) == 0
    assert capsys.readouterr().out == "FGH\nFGH\n"
    assert main(["generate", "a", "--max-tokens", "2", "--n", "2", *source]) == 0
    assert capsys.readouterr().out == "FG\n---\nFG\n"


def test_input_gives_json_lines_in_order_and_a_bad_line_loses_no_other(source, tmp_path, capsys):
    lines = [{"prompt": "a", "max_tokens": 30, "id": 7}, {"prompt": "b" * 200}, {"tokens": [5], "logprobs": 0, "n": 2}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert main(["generate", "--input", str(tmp_path / "in.jsonl"), "--max-tokens", "1", *source]) == 2
    output = capsys.readouterr()
    long, failed, short = map(json.loads, output.out.splitlines())
    assert (long["index"], long["extra"], len(long["text"]), long["finish_reason"]) == (0, {"id": 7}, 30, "length")
    assert (failed["index"], failed["error"]["code"]) == (1, "INVALID_ARGUMENT")
    assert (short["logprobs"], len(short["samples"])) == ([{"token_id": 40, "logprob": -0.5, "top": []}], 2)
    assert "1 of 3 prompts failed; the first is line 2" in output.err


def test_chat_answers_each_line(source, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n\nagain\n"))
    assert main(["chat", "--max-tokens", "2", *source]) == 0
    assert capsys.readouterr().out == "FG\nFG\n"


def test_chat_remembers_until_cleared(tiny_llama, scripted_engine, monkeypatch):
    seen, stream = [], LLM.stream

    def spy(self, messages, params, **keywords):
        seen.append([message["content"] for message in messages])
        return stream(self, messages, params, **keywords)

    monkeypatch.setattr(LLM, "stream", spy)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n/clear\nc\n/exit\nd\n"))
    main(["chat", "--model", str(tiny_llama), "--max-tokens", "1", "--system", "s"])
    assert seen == [["s", "a"], ["s", "a", "F", "b"], ["s", "c"]]


def test_escape_sequences_do_not_reach_a_terminal(monkeypatch, capsys):
    from jaxserve.cli.terminal import show

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show("a\x1b[2J\n")
    assert capsys.readouterr().out == "a\\x1b[2J\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("", "COMMAND"),
        ("serve --max-num-seqs 0", "--max-num-seqs cannot be '0'"),
        ("serve --max-num-seq 1", "unrecognized"),
        ("serve --config absent.toml", "cannot read absent.toml"),
        ("serve a --model b", "two models"),
        ("serve --seed 99999999999999999999999", "--seed cannot be"),
        ("serve --port 8000", "both are 8000"),
        ("generate --input ~nobody-here/a.txt", "cannot read"),
        ("generate", "PROMPT or --input"),
        ("generate a --temperature nan", "temperature"),
        ("generate a --logit-bias 5", "198=-100"),
        ("generate --input absent.txt", "cannot read absent.txt"),
        ("generate a --model ./absent", "no folder ./absent"),
        ("generate a --server localhost", "HOST:PORT"),
        ("chat --server localhost:1 --dtype float32", "--dtype has no effect with --server"),
        ("generate a --server 127.0.0.1:{closed}", "jaxserve serve"),
        ("--help", None),
        ("serve --help", None),
    ],
)
def test_mistakes_and_help_get_a_short_answer_without_the_heavy_imports(words, reason):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = words.format(closed=closed.getsockname()[1]).split()
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "jaxserve", *words], capture_output=True, text=True
        )
    lines = result.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time:")}
    message = [line for line in lines if not line.startswith("import time:")]
    assert "jaxserve" in imported and not imported & {"jax", "transformers"}
    assert result.returncode == (2 if reason else 0)
    assert len(message) <= 2 and (reason or "usage:") in "".join(message) + result.stdout
