"""The definitions of the figures, and the page that shows them."""

import io
import math
import re
from base64 import b64decode

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from jaxserve.core.step_stats import Step, Work
from jaxserve.tools.bench import charts
from jaxserve.tools.bench.driver import bottleneck_warnings
from jaxserve.tools.bench.report import render
from jaxserve.tools.bench.results import Results
from jaxserve.tools.bench.run import Run, Timing
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.summary import summarise
from jaxserve.tools.bench.workload import Item, Workload

TIMINGS = [
    Timing(due=0, sent=1, input_tokens=10, chunks=[1.1, 1.2, 1.7], output_tokens=4),  # one chunk has two tokens
    Timing(due=0, sent=0, input_tokens=20, chunks=[0.3], output_tokens=1),
    Timing(due=0, sent=0, input_tokens=40, chunks=[0.001, 1.9], output_tokens=2, error="UNAVAILABLE"),
]
FAILED = Run("lost", 1, TIMINGS[2:], 2, [], {"num_pages": "4"})


def step(end, seconds, slots, victims=()):
    work = Work(tokens=len(slots))
    return Step(end=end, seconds=seconds, work=work, padding=0, slots=slots, victims=victims, waiting=0, pages_used=1)


def make_run(label="it"):
    steps = [step(0.5, 0.5, "pp"), step(0.6, 0.1, "d-"), step(0.7, 0.1, "d", [1]), step(2, 1, "dx")]
    return Run(label, math.inf, TIMINGS, 2, steps, {"num_pages": "4"})


def test_figures_are_defined_as_in_vllm_and_leave_failures_out():
    expected = {
        "completed": 2,
        "failed": 1,
        "request_throughput": 1,
        "output_throughput": 2.5,
        "total_token_throughput": 17.5,
        "median_ttft_ms": 200,  # from the send, not from when it was due
        "mean_tpot_ms": 200,  # over tokens after the first, of requests that have any
        "median_itl_ms": 300,  # between chunks
        "p90_itl_ms": 460,
        "max_e2el_ms": 700,
        "stalls": 1,
    }
    figures = summarise(make_run(), {})
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    assert figures["failures"] == {"UNAVAILABLE": 1}


@pytest.mark.parametrize(
    ("limits", "good"), [({"ttft": 200}, 1), ({"tpot": 100}, 1), ({"ttft": 200, "tpot": 100}, 0), ({"e2el": 9999}, 2)]
)
def test_goodput_counts_requests_that_meet_every_limit(limits, good):
    figures = summarise(make_run(), limits)
    assert (figures["request_goodput"], figures["attainment"]) == (good / 2, good / 3)


@pytest.mark.parametrize(("late", "busy", "sign"), [(20, 0.5, None), (90, 0.5, "90 ms late"), (1, 0.9, "busy 90%")])
def test_a_late_or_busy_client_is_called_a_bottleneck(late, busy, sign):
    run = make_run()
    run.facts = {"p99_late_ms": late, "max_late_ms": late, "client_busy": busy}
    assert [sign in warning for warning in bottleneck_warnings(run)] == ([True] if sign else [])


def test_the_timeline_paints_each_slot_with_what_it_did():
    figure = charts.timelines([make_run()])
    figure.set_dpi(150)
    picture = imread(io.BytesIO(charts.png(figure)))
    for seconds, slot, letter in (0.25, 0, "p"), (0.55, 1, "-"), (0.85, 0, "."), (1.5, 0, "d"), (1.5, 1, "x"):
        x, y = figure.axes[0].transData.transform((seconds, slot))
        colour = picture[len(picture) - int(y), int(x), :3]
        np.testing.assert_allclose(colour, to_rgb(charts.ACTIVITIES[letter][1]), atol=0.01)


@pytest.mark.slow
def test_the_report_needs_nothing_else_and_keeps_users_text_as_text():
    hostile = r"_<script>alert(1)</script> $\nope$"
    workload = Workload(LoadSettings(), [Item(1, 1, None, 0, None)])
    page = render(Results(hostile, True, workload, [[make_run(hostile)], [FAILED]]))
    assert "<script" not in page and page.count("&lt;script&gt;") == 4
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") for link in links) and "url(" not in page
    pictures = [imread(io.BytesIO(b64decode(link.partition(",")[2]))) for link in links[1:]]
    assert len(pictures) == 5 and all(picture[..., :3].min() < 0.5 for picture in pictures)
