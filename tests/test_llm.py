"""The Python API's own behaviour."""

import numpy as np
import pytest

from jaxserve import LLM, Error, InvalidArgument, SamplingParams
from tests.scripted import script

TWO = SamplingParams(max_tokens=2)


@pytest.fixture
def llm(scripted_engine, tiny_llama):
    return LLM(tiny_llama)


def live_requests(llm):
    llm.generate("a", TWO)  # what was abandoned is freed at the next use
    return len(llm._stepper.engine.scheduler.requests)


@pytest.mark.parametrize(
    ("prompts", "lengths"),
    [
        ("abc", [3]),
        ([5, 6], [2]),
        (np.array([5, 6]), [2]),
        (np.array([[5, 6], [7, 8]]), [2, 2]),
        ([{"role": "u", "content": "a"}], [16]),
        (("a", [5, 6], [{"role": "u", "content": "a"}]), [1, 2, 16]),
        ([], []),
    ],
)
def test_generate_takes_one_prompt_or_many_of_any_kind(llm, prompts, lengths):
    assert [output.usage.prompt_tokens for output in llm.generate(prompts, TWO)] == lengths


def test_outputs_keep_the_order_of_the_prompts_and_progress_shows(llm, capsys):
    outputs = llm.generate(["a"] * 3, [SamplingParams(max_tokens=count) for count in (3, 1, 2)])
    assert [output.text for output in outputs] == ["FGH", "F", "FG"]
    assert "3/3" in capsys.readouterr().err


def test_wrong_params_are_refused(llm):
    with pytest.raises(InvalidArgument, match="2 prompts and 1 SamplingParams"):
        llm.generate(["a", "b"], [TWO])
    with pytest.raises(InvalidArgument, match="not dict"):
        llm.generate("a", {"max_tokens": 2})


def test_bad_prompt_is_named_before_any_work_and_leaves_nothing_behind(llm):
    with pytest.raises(InvalidArgument, match=r"prompts\[2\]"):
        llm.generate(["a", "b", ""])
    assert llm._stepper.engine.scheduler.stats().steps == 0
    assert live_requests(llm) == 0


def test_leaving_a_stream_cancels_it(llm):
    for _ in llm.stream("a"):
        break
    assert live_requests(llm) == 0


def test_failed_engine_and_closed_llm_say_so(llm):
    for salt in script(crash=1), "":
        with pytest.raises(Error, match=r"make a new LLM.*scripted crash"):
            llm.generate("a", cache_salt=salt)
    llm.close()
    with pytest.raises(Error, match="closed"):
        llm.generate("a")
