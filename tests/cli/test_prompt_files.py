import pytest

from jaxserve import InvalidArgument, SamplingParams
from jaxserve.cli.prompt_files import read_prompts

DEFAULTS = SamplingParams(max_tokens=7)
PROMPTS = ['Hello, "you"; hi', "Zwölf"]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(tmp_path / name), DEFAULTS)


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
    assert [(entry.prompt, entry.params) for entry in read(tmp_path, name, text)] == [(p, DEFAULTS) for p in PROMPTS]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"id": "x", "prompt": "a\\nb", "temperature": 0.5, "ignore_eos": true, "logit_bias": {"3": 1}}'),
        ("a.csv", 'id,prompt,temperature,ignore_eos,logit_bias\nx,"a\nb",0.5,true,"{""3"": 1}"'),
        ("a.csv", 'id;Prompt;Temperature;Ignore EOS;Logit-Bias\r\nx;"a\r\nb";0,5;TRUE;"{""3"": 1}"'),
    ],
)
def test_line_may_bring_its_own_sampling_values_and_other_keys_are_kept(tmp_path, name, text):
    (entry,) = read(tmp_path, name, text)
    params = SamplingParams(max_tokens=7, temperature=0.5, ignore_eos=True, logit_bias={3: 1})
    assert (entry.prompt, entry.params, entry.extra) == ("a\nb", params, {"id": "x"})


def test_csv_keeps_what_is_in_quotes_and_takes_a_list_of_stops(tmp_path):
    entries = read(tmp_path, "a.csv", 'prompt,stop\n"def f():\n    ","\n"\nb ,"[""x"", ""y""]"')
    assert [(entry.prompt, entry.params.stop) for entry in entries] == [("def f():\n    ", ("\n",)), ("b", ("x", "y"))]
    assert [entry.prompt for entry in read(tmp_path, "a.csv", "prompt\nprompt")] == ["prompt"]


def test_json_lines_take_ids_and_chats(tmp_path):
    entries = read(tmp_path, "a.jsonl", '{"tokens": [1, 2]}\n[3]\n{"messages": [{"role": "user", "content": "a"}]}')
    assert [entry.prompt for entry in entries] == [[1, 2], [3], [{"role": "user", "content": "a"}]]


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
    ],
)
def test_unreadable_file_names_the_line_and_the_cause(tmp_path, name, content, reason):
    with pytest.raises(InvalidArgument, match=reason):
        read(tmp_path, name, content)
