"""What the lines of an input are taken to ask for."""

import json
from functools import partial

import pytest

from jaxserve import InvalidArgument
from jaxserve.tools.batch.rows import Flags, read_rows
from jaxserve.tools.batch.survey import survey
from tests.chats import CLOCK, HELLO

DEFAULTS = {"max_tokens": 7}
BATCH = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
PROMPTS = ['Hello, "you"; hi', "Zwölf"]


def read(tmp_path, name, content, chat=False, **sampling):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    flags = Flags(DEFAULTS | sampling, chat)
    survey(name, rows := partial(read_rows, str(tmp_path / name), flags), flags)
    return list(rows())


def asked(row):
    return {name: value for name, value in row.body.items() if not name.startswith("return_token")}


def lines(*values):
    return "\n".join(map(json.dumps, values))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'Hello, "you"; hi\nZwölf'),
        ("A.TXT", '\ufeff\r\nHello, "you"; hi  \r\n \r\nZwölf\r\n\r\n'),
        ("a.txt", 'Hello, "you"; hi\rZwölf\r'),
        ("a.jsonl", '{"prompt": "Hello, \\"you\\"; hi"}\n"Zw\\u00f6lf"\n'),
        ("a.jsonl", '\ufeff{"Prompt": "Hello, \\"you\\"; hi", "seed": null}\r\n\r\n{"PROMPT": "Zwölf"}'),
        ("a.csv", 'prompt\n"Hello, ""you""; hi"\nZwölf\n'),
        ("a.csv", 'prompt\nHello, "you"; hi\nZwölf\n'),
        ("a.csv", '\ufeffsep=;\r\nMy prompts;\r\n;\r\nID; Prompt \r\n1;"Hello, ""you""; hi"\r\n;\r\n2;Zwölf;\r\n'),
        ("a.csv", ',"prompt",seed\n, "Hello, ""you""; hi",\n,prompt,seed\n,Zwölf\n'),
        ("a.tsv", 'id\tprompt\n1\tHello, "you"; hi\n2\tZwölf'),
    ],
)
def test_file_reads_the_same_however_it_was_saved(tmp_path, name, text):
    assert list(map(asked, read(tmp_path, name, text))) == [{"prompt": prompt} | DEFAULTS for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"id": "x", "prompt": "a\\nb", "temperature": 0.5, "ignore_eos": true, "logit_bias": {"3": 1}}'),
        ("a.csv", 'id,prompt,temperature,ignore_eos,logit_bias\nx,"a\nb",0.5,true,"{""3"": 1}"'),
        ("a.csv", 'id;Prompt;Temperature;Ignore EOS;Logit-Bias\r\nx;"a\r\nb";0,5;TRUE;"{""3"": 1}"'),
    ],
)
def test_line_may_bring_its_own_sampling_values_and_other_keys_are_kept(tmp_path, name, text):
    (row,) = read(tmp_path, name, text, temperature=0)
    assert asked(row) == DEFAULTS | {"prompt": "a\nb", "temperature": 0.5, "ignore_eos": True, "logit_bias": {3: 1}}
    assert row.labels == {"prompt": "a\nb", "extra": {"id": "x"}}


def test_csv_keeps_what_is_in_quotes_and_takes_a_list_of_stops(tmp_path):
    rows = read(tmp_path, "a.csv", 'prompt,stop\n"def f():\n    ","\n"\nb ,"[""x"", ""y""]"\nc,1')
    expected = [("def f():\n    ", "\n"), ("b", ["x", "y"]), ("c", "1")]
    assert [(row.body["prompt"], row.body["stop"]) for row in rows] == expected
    assert [row.body["prompt"] for row in read(tmp_path, "a.csv", "prompt\nprompt")] == ["prompt"]


def test_json_lines_take_ids_and_chats(tmp_path):
    rows = read(tmp_path, "a.jsonl", lines({"tokens": [1, 2]}, [3], {"messages": HELLO}, "Hi", ""), chat=True)
    prompts = [{"prompt": [1, 2]}, {"prompt": [3]}, {"messages": HELLO}, {"messages": HELLO}, {"prompt": ""}]
    assert list(map(asked, rows)) == [prompt | DEFAULTS for prompt in prompts]


def test_cells_hold_a_chats_fields_as_json(tmp_path):
    cells = [json.dumps(HELLO), json.dumps([CLOCK]), "required", "5.0", "FALSE", "2", "high"]
    text = "Messages\tTools\tTool choice\tMax completion tokens\tparallel_tool_calls\tlogprobs\tpriority\n"
    (row,) = read(tmp_path, "a.tsv", text + "\t".join(cells))
    assert (row.url, row.labels["extra"]) == ("/v1/chat/completions", {"priority": "high"})
    tools = {"tools": [CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    logprobs = {"logprobs": True, "top_logprobs": 2}
    assert asked(row) == DEFAULTS | {"messages": HELLO, "max_completion_tokens": 5} | tools | logprobs


def test_flags_fill_in_only_what_a_row_leaves_out(tmp_path):
    own = {"messages": HELLO, "max_tokens": 2, "response_format": {"type": "json_object"}, "logprobs": False}
    bodies = own, {"messages": HELLO}
    batch = [{"custom_id": str(id), "url": "/v1/chat/completions", "body": body} for id, body in enumerate(bodies)]
    filled = DEFAULTS | {"messages": HELLO, "regex": "a", "logprobs": True, "top_logprobs": 1}
    rows = read(tmp_path, "a.jsonl", lines(*bodies, *batch), regex="a", logprobs=1)
    assert list(map(asked, rows)) == [own, filled] * 2


def test_the_log_says_which_columns_act_as_settings(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.emit(record))
    caplog.set_level("INFO", "jaxserve")
    read(tmp_path, "a.csv", "prompt,temperature,n,ward\na,1.5,,x\nb,,2,y", temperature=0)
    assert "act as settings of their rows: n, temperature (in place of --temperature)" in caplog.text
    assert "copied to the output as they are: ['ward']" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.docx", "a", "must end in .txt, .jsonl or .csv"),
        ("a.txt", "\n \n", "no prompts"),
        ("a.txt", "Zwölf".encode("cp1252"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16"), "not UTF-8"),
        ("a.txt", "abc".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '"a"\n\n{"prompt": ', "line 3 is not one whole JSON value"),
        ("a.jsonl", '{"text": "a"}', "line 1: expected exactly one of prompt, messages, tokens"),
        ("a.jsonl", '{"prompt": 5}', "line 1: a prompt must be"),
        ("a.jsonl", '{"prompt": "a", "top_p": 2}', "line 1: top_p must be"),
        ("a.csv", "a\nb", "no row has a column named prompt"),
        ("a.csv", "id,prompt\n1,a, b", "line 2 has more cells"),
        ("a.csv", "id,prompt,\n1,a, b", "line 2 has more cells"),
        ("a.csv", 'prompt\na\n"b\nc', "line 3 has a stray or unclosed quote"),
        ("a.csv", "prompt;max_tokens\na;1.000", "line 2: max_tokens cannot be '1.000': it is ambiguous"),
        ("a.csv", "prompt,seed\na,x", "line 2: seed cannot be 'x'"),
        ("a.csv", "prompt,Prompt\na,b", "prompt is given twice"),
        ("a.csv", "prompt,temperature\na,1\nb,37.5", "line 3: temperature cannot be '37.5': .* give it another name"),
        ("a.csv", "messages\nHello", "line 2: messages must be a JSON list"),
        ("a.jsonl", lines({"prompt": "a", "temperature": 37.5}), "line 1: temperature cannot be '37.5'"),
        ("a.jsonl", lines({"prompt": "a", "tools": [CLOCK]}), "line 1: the field tools is not supported"),
        ("a.jsonl", lines({"messages": HELLO, "response_format": {"type": "xml"}}), "line 1: response_format.type"),
        ("a.jsonl", lines(BATCH, "b", BATCH), "line 3 has the custom_id 'a', as line 1 does"),
        ("a.jsonl", lines(BATCH | {"url": "/v1/moderations"}), "line 1: url must be /v1/completions or"),
        ("a.jsonl", lines(BATCH | {"method": "GET"}), "line 1: method must be POST"),
        ("a.jsonl", lines(BATCH | {"custom_id": None}), "line 1: custom_id must be"),
        ("a.jsonl", lines(BATCH | {"body": "a"}), "line 1: body must be a JSON object"),
        ("a.jsonl", lines(BATCH | {"temperature": 0}), "line 1: .* this one has .'temperature'."),
    ],
)
def test_unreadable_file_names_the_line_and_the_cause(tmp_path, name, content, reason):
    with pytest.raises(InvalidArgument, match=reason):
        read(tmp_path, name, content)
