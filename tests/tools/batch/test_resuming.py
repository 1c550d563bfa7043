"""The runner and its outputs, on a backend that answers at once."""

import asyncio
import json
from contextlib import closing

import pytest

from jaxserve.server.http_api.in_memory import Reply
from jaxserve.tools.batch import runner
from jaxserve.tools.batch.backends import Backend
from jaxserve.tools.batch.outputs import OutputFile, StandardOutput
from jaxserve.tools.batch.rows import Row
from jaxserve.utils.errors import Error, InvalidArgument, QueueFull


class Job:
    """A prompt's answer is itself, after any `mishaps` of it. The prompt "slow" ends after all that are open."""

    def __init__(self, path):
        self.path, self.prompts, self.model = path, ["slow", "b", "c", "d"], "first"
        self.mishaps, self.asked, self.open, self.most_open = {}, [], 0, 0

    def rows(self):
        for number, prompt in enumerate(self.prompts, 1):
            yield Row(f"line {number}", "/v1/completions", {"prompt": prompt}, {"custom_id": prompt})

    async def post(self, url, body):
        self.asked.append(prompt := json.loads(body)["prompt"])
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        await asyncio.sleep(0.02 if prompt == "slow" else 0)
        self.open -= 1
        mishap = self.mishaps[prompt].pop() if self.mishaps.get(prompt) else None
        if isinstance(mishap, Error):
            raise mishap
        return Reply(json.dumps({"text": prompt}).encode(), mishap or self.model)

    def run(self, discard_stale=False, digests=None):
        """Returns the prompts that were sent."""
        self.asked, digests = [], digests or [row.digest() for row in self.rows()]
        output = OutputFile(str(self.path), digests, discard_stale) if self.path else StandardOutput(len(digests))
        with closing(output):
            asyncio.run(runner.BatchRunner(self.rows, digests, output, False).run(Backend(self.post, self.model, 1)))
        return self.asked

    def answers(self, text=None):
        return [
            json.loads(line)["response"]["body"].get("text") for line in (text or self.path.read_text()).splitlines()
        ]


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "RETRY_SECONDS", 0.001)
    return Job(tmp_path / "out.jsonl")


def test_a_finished_file_is_in_order_and_only_new_rows_are_run_again(job):
    job.run()
    finished = job.path.read_bytes()
    assert job.answers() == job.prompts
    assert job.run() == [] and job.path.read_bytes() == finished
    job.prompts.append("e")
    assert job.run() == ["e"] and job.path.read_bytes().startswith(finished)
    assert list(job.path.parent.iterdir()) == [job.path]


def test_a_file_that_is_cut_anywhere_resumes_to_the_same_answers(job):
    job.prompts = ["a", "b"]
    job.run()
    whole = job.path.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for size in {*range(0, len(whole), 23), 3, *ends, ends[0] + 1}:
        job.path.write_bytes(whole[:size])
        assert job.run() == job.prompts[sum(size >= end for end in ends) :]
        assert job.answers() == job.prompts


@pytest.mark.parametrize("damaged", [b'"text": "x"', b'"text": \0\0\0', b'"text": "\xff"'])
def test_a_damaged_line_is_made_again(job, damaged):
    job.run()
    job.path.write_bytes(job.path.read_bytes().replace(b'"text": "c"', damaged))
    assert job.run() == ["c"] and job.answers() == job.prompts


def test_a_file_that_an_editor_has_saved_again_still_resumes(job):
    job.run()
    job.path.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(reversed(job.path.read_bytes().splitlines())))
    assert job.run() == [] and job.answers() == job.prompts


@pytest.mark.parametrize(
    ("change", "cause", "redone"),
    [
        ({"prompts": ["slow", "b", "x", "d"]}, "line 3 is for another row", ["x"]),
        ({"prompts": ["slow", "b"]}, "line 3 is for another row", []),
        ({"model": "second"}, "line 1 is from other weights", ["slow", "b", "c", "d"]),
    ],
)
def test_stale_results_are_neither_mixed_in_nor_lost_unasked(job, change, cause, redone):
    job.run()
    before = job.path.read_bytes()
    vars(job).update(change)
    with pytest.raises(InvalidArgument, match=f"{cause}.*--discard-stale"):
        job.run()
    assert job.path.read_bytes() == before
    assert job.run(discard_stale=True) == redone and job.answers() == job.prompts


@pytest.mark.parametrize("content", ["my notes\n", '{"index": 0, "prompt": "a"}\n', "{\n}"])
def test_someone_elses_file_is_never_overwritten(job, content):
    job.path.write_text(content)
    with pytest.raises(InvalidArgument, match="holds no results to resume"):
        job.run(discard_stale=True)
    assert job.path.read_text() == content


def test_only_one_run_writes_a_file(job):
    with closing(OutputFile(str(job.path), [0], False)) as first:
        first.resume("a model")  # which replaces the file
        with pytest.raises(InvalidArgument, match="another run is writing"):
            job.run()


def test_a_failed_row_is_recorded_and_tried_again_by_the_next_run(job):
    job.mishaps = {"slow": [InvalidArgument("too long")], "c": [Error("non-finite")]}
    with pytest.raises(Error, match="2 of 4 prompts failed; the first is line 1: too long"):
        job.run()
    statuses = [json.loads(line)["response"]["status_code"] for line in job.path.read_text().splitlines()]
    assert statuses == [400, 200, 500, 200]
    assert job.run() == ["slow", "c"] and job.answers() == job.prompts


def test_a_full_queue_and_a_short_absence_are_waited_out(job):
    job.mishaps = {"b": [QueueFull("full")] * 3, "c": [Error("restarting", "UNAVAILABLE")] * 2}
    assert len(job.run()) == 9 and job.answers() == job.prompts


def test_rows_that_crowd_one_another_out_are_run_fewer_at_a_time(job):
    async def cramped(url, body):
        """It has room to finish three, and ends the oldest when there are more."""
        inside.append(body)
        await asyncio.sleep(0)
        crowded = len(inside) > 3
        inside.remove(body)
        if crowded:
            refused.append(body)
            raise QueueFull("this one held the most")
        return Reply(json.dumps({"text": json.loads(body)["prompt"]}).encode(), job.model)

    inside, refused = [], []
    job.prompts, job.post = list(map(str, range(100))), cramped
    job.run()
    assert job.answers() == job.prompts and len(refused) < 200


@pytest.mark.parametrize(
    ("mishap", "message"),
    [(Error("gone", "UNAVAILABLE"), "gone"), (Error("key", "UNAUTHENTICATED"), "key"), ("second", "weights")],
)
def test_a_lost_or_changed_server_ends_the_run_and_its_finished_rows_are_kept(job, monkeypatch, mishap, message):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0)
    job.mishaps = {"slow": [mishap]}
    with pytest.raises(Error, match=message):
        job.run()
    assert job.answers() == ["b", "c", "d"]
    assert job.run() == ["slow"] and job.answers() == job.prompts


def test_an_input_that_changes_during_the_run_ends_it(job):
    digests = [row.digest() for row in job.rows()]
    job.prompts[2] = "x"
    with pytest.raises(InvalidArgument, match="changed during the run"):
        job.run(digests=digests)


def test_few_rows_are_open_and_a_slow_one_holds_up_no_other(job, monkeypatch):
    monkeypatch.setattr(runner, "OPEN_SAMPLES", 3)
    job.prompts += list(map(str, range(20)))
    assert job.run() == job.prompts and job.most_open == 3


def test_printed_rows_are_in_order_and_a_run_that_stops_prints_all_that_ended(job, capsys):
    job.path = None
    job.run()
    assert job.answers(capsys.readouterr().out) == job.prompts
    job.mishaps = {"slow": [Error("key", "UNAUTHENTICATED")]}
    with pytest.raises(Error):
        job.run()
    assert job.answers(capsys.readouterr().out) == ["b", "c", "d"]
