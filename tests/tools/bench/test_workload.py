"""Lengths, arrivals and files."""

import json
import math

import numpy as np
import pytest

from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import make_workload
from jaxserve.utils.errors import InvalidArgument

AZURE = [
    "TIMESTAMP,ContextTokens,GeneratedTokens",
    "2023-11-16 18:15:46.6805900,374,44",
    "2023-11-16 18:15:47.1805900,39,109",
    "2023-11-16 18:15:50.6805900,879,55",
]
CLEAN = "\n".join(AZURE)


def timed(*times):
    """The same trace with other timestamps."""
    rows = [f'"{time}",{row.partition(",")[2]}' for time, row in zip(times, AZURE[1:], strict=True)]
    return "\n".join([AZURE[0], *rows])


def workload(context=10**6, **settings):
    return make_workload(LoadSettings(**settings), context, lambda text: [len(word) for word in str(text).split()])


def from_file(folder, name, text, **settings):
    (folder / name).write_bytes(text.encode())
    return workload(dataset=str(folder / name), **settings)


def lengths(made):
    return [(item.input_len, item.output_len) for item in made.items]


@pytest.mark.parametrize(
    ("spelling", "mean", "deviation"),
    [
        ("100", 100, 0),
        ("Uniform: 1 : 199", 100, 57.4),
        ("exponential:100", 100, 100),
        ("lognormal:100:0,5", 100, 53.3),
        ("cycle:50,150", 100, 50),
    ],
)
def test_lengths_have_the_mean_and_spread_of_their_form(spelling, mean, deviation):
    drawn = [item.output_len for item in workload(num_prompts=8000, output_len=spelling).items]
    assert (np.mean(drawn), np.std(drawn)) == pytest.approx((mean, deviation), rel=0.04)


@pytest.mark.parametrize(("burstiness", "variation"), [(None, 1), (0.25, 2), (4, 0.5), (math.inf, 0)])
def test_gaps_vary_as_a_gamma_does_and_have_the_exact_rate(burstiness, variation):
    gaps = np.diff(workload(num_prompts=8000, burstiness=burstiness, request_rate=[20]).arrivals(20))
    assert gaps.mean() == pytest.approx(0.05) and gaps.std() / 0.05 == pytest.approx(variation, rel=0.06, abs=1e-6)


def test_a_seed_repeats_and_one_flag_changes_only_its_own_draws():
    first, other = (workload(input_len="exponential:9", output_len=output) for output in ("exponential:9", "7"))
    assert [first.prompt(index, 99) for index in range(9)] == [other.prompt(index, 99) for index in range(9)]
    assert first.arrivals(1) == other.arrivals(1) != workload(seed=1).arrivals(1)


def test_draws_that_do_not_fit_are_replaced_and_counted(caplog, monkeypatch):
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: caplog.handler.emit(record))
    assert lengths(workload(context=20, num_prompts=3, input_len="cycle:10,11", output_len="10")) == [(10, 10)] * 3
    assert "do not fit the context of 20 tokens (--max-model-len): 2" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,\r\n",
        "Azure trace\n\n" + CLEAN.lower().replace(",", ";").replace(".", ","),
        CLEAN.replace("900,", "+00:00,").replace("Tokens", " tokens").replace(",", "\t"),
        CLEAN.replace("2023-11-16", "16/11/2023"),
        CLEAN.replace("2023-11-16", "2023/11/05"),
        "\n".join(AZURE[index] for index in (0, 3, 1, 2)),
        "input_len,output_len,timestamp\n374,44,10\n39,109,10.5\n879.0,55,14",
        timed("1700158546000", "1700158546500", "1700158550000"),
        timed("1700158546000000000", "1700158546500000000", "1700158550000000000"),
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,ChatGPT,374,44,418,API log\n5.5,GPT-4,39,109,148,API log\n7,GPT-4,9,0,9,API log\n9,GPT-4,879,55,934,API log",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, text):
    made = from_file(tmp_path, "trace.CSV", text)
    assert lengths(made) == [(374, 44), (39, 109), (879, 55)]
    assert made.arrivals(made.own_rate) == pytest.approx([0, 0.5, 4])
    assert made.arrivals(2) == pytest.approx([0, 0.125, 1])


def test_numbers_that_may_be_date_serials_are_read_in_the_unit_that_the_user_names(tmp_path):
    text = timed(45246.5, 45246.75, 45248.5)
    with pytest.raises(InvalidArgument, match=r"45246\.5 to 45248\.5 may be .* date serials.*--timestamp-unit days"):
        from_file(tmp_path, "a.csv", text)
    for unit, seconds in ("days", 86400), ("s", 1):
        made = from_file(tmp_path, "a.csv", text, timestamp_unit=unit)
        assert made.arrivals(made.own_rate) == pytest.approx([0, seconds / 4, 2 * seconds])
    assert from_file(tmp_path, "a.csv", text, request_rate=[1]).arrivals(1) == pytest.approx([0, 0.25, 2])


def test_mooncakes_trace_counts_milliseconds(tmp_path):
    lines = [{"timestamp": time, "input_length": 9, "output_length": 2, "hash_ids": [0]} for time in (0, 3000)]
    made = from_file(tmp_path, "a.jsonl", "\n".join(map(json.dumps, lines)))
    assert made.arrivals(made.own_rate) == pytest.approx([0, 3])


def test_sharegpt_gives_each_first_question_and_the_length_of_its_answer(tmp_path):
    def conversation(*turns):
        return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}

    entries = [
        conversation(("human", "a bb"), ("gpt", "c d e"), ("human", "more"), ("gpt", "more")),
        conversation(("human", "unanswered")),
        conversation(("gpt", "hello"), ("human", "four"), ("gpt", "f")),
        conversation(),
    ]
    made = from_file(tmp_path, "share.json", json.dumps(entries, indent=1), prefix_len=3)
    assert lengths(made) == [(5, 3), (4, 1)] and made.prompt(0, 9)[3:] == [1, 2]
    assert made.prompt(0, 99)[:3] == made.prompt(1, 99)[:3]


def test_json_lines_take_text_ids_or_lengths_and_the_flag_replaces_their_outputs(tmp_path):
    lines = [{"prompt": "a b", "max_tokens": 4}, {"tokens": [7, 8, 9], "priority": -1}, {"Input-Len": "6"}, "text"]
    text = "\n\n".join(map(json.dumps, lines))
    made = from_file(tmp_path, "a.jsonl", text)
    assert lengths(made) == [(2, 4), (3, 128), (6, 128), (1, 128)]
    assert (made.prompt(1, 99), made.items[1].priority) == ([7, 8, 9], -1)
    assert lengths(from_file(tmp_path, "a.jsonl", text, output_len="9", num_prompts=2)) == [(2, 9), (3, 9)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CLEAN.replace("2023-11-16", "11/12/2023"), "a.csv: line 2: TIMESTAMP cannot be '11/12/2023"),
        ("a.csv", CLEAN.replace("2023-11-16 18:", ""), "line 2: TIMESTAMP cannot be '15:46.6805900': expected seconds"),
        ("a.csv", CLEAN.replace("879", '"1,879"'), "line 4: ContextTokens cannot be '1,879': it is ambiguous"),
        ("a.csv", CLEAN.replace(",44", ",-44"), "line 2: GeneratedTokens cannot be '-44'"),
        ("a.csv", CLEAN.replace(",44", ","), "line 2: GeneratedTokens is empty"),
        ("a.csv", CLEAN + "\n,5,5", "line 5: either every request has a timestamp or none"),
        ("a.csv", CLEAN + "\n45246.7,5,5", "line 5: some timestamps are dates and others numbers"),
        ("a.csv", timed(*["1.70016E+12"] * 3), "line 2: TIMESTAMP cannot be .*: a spreadsheet has rounded it"),
        ("a.csv", timed(5, 999, "1,005"), "line 4: TIMESTAMP cannot be '1,005': it is ambiguous"),
        ("a.csv", timed(*["20231116181546"] * 3), "line 2: TIMESTAMP cannot be .*: it is too large for seconds"),
        ("a.csv", "\n".join(AZURE[1:]), "no row has a column named ContextTokens"),
        ("a.csv", AZURE[0], "has no request"),
        ("a.json", '{"input_len": 1}\n{"input_len": 2}', "JSON Lines must end in .jsonl"),
        ("a.json", '[{"input_len": 1}, {"text": "a"}]', "entry 2: expected one of conversations"),
        ("a.jsonl", '{"input_len": 1, "max_tokens": 2, "output_len": 3}', "output_len contradicts"),
        ("a.xlsx", "", "must end in .json, .jsonl or .csv"),
    ],
)
def test_an_unusable_file_is_refused_with_its_line(tmp_path, name, text, message):
    with pytest.raises(InvalidArgument, match=message):
        from_file(tmp_path, name, text)
