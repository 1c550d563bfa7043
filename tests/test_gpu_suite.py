"""How the GPU suite turns times into rates, and figures into verdicts."""

import pytest

from scripts.bench import gpu_cases as cases
from scripts.bench.gpu_cases import OURS, PEER, Figure
from scripts.bench.gpu_report import judge
from scripts.bench.load import decoding_rate, overall_rate

H100, H200 = "NVIDIA H100 80GB HBM3, GPU-1", "NVIDIA H200, GPU-2"


def verdict(name, *figures):
    (line,) = [line for line in judge(figures) if line.name == name]
    return line.ratio, line.verdict


def test_less_time_and_a_higher_rate_are_both_faster():
    peer = Figure(cases.LONG, PEER, 45, "us", H100)
    assert verdict(cases.LONG, peer, Figure(cases.LONG, OURS, 50, "us", H100)) == (0.9, "met")
    assert verdict(cases.LONG, peer, Figure(cases.LONG, OURS, 60, "us", H100)) == (0.75, "MISSED")
    bare = Figure(cases.BARE, OURS, 1000, "tokens/s", H100)
    assert verdict(cases.STREAMS, bare, Figure(cases.STREAMS, OURS, 900, "tokens/s", H100)) == (0.9, "MISSED")


def test_served_target_is_the_card_s_own():
    assert verdict(cases.SATURATED, Figure(cases.SATURATED, OURS, 9000, "tokens/s", H100)) == (1.125, "met")
    assert verdict(cases.SATURATED, Figure(cases.SATURATED, OURS, 9000, "tokens/s", H200)) == (0.9, "MISSED")


def test_no_ratio_is_taken_between_two_cards_or_without_both_figures():
    ours, peer = Figure(cases.LONG, OURS, 40, "us", H200), Figure(cases.LONG, PEER, 50, "us", H100)
    assert verdict(cases.LONG, ours, peer) == (None, "the other figure is of another card")
    assert verdict(cases.LONG, ours) == (None, "the other figure is unmeasured")
    assert verdict(cases.LONG, peer) == (None, "unmeasured")


def test_decoding_rate_counts_only_the_time_in_which_every_stream_decodes():
    streams = [[0, 1, 2, 3, 4, 5], [0, 3, 4, 5, 6, 20]]
    assert (decoding_rate(streams), overall_rate(streams)) == (2, 0.5)
    with pytest.raises(RuntimeError, match="never all decoded at once"):
        decoding_rate([[0, 1, 2], [0, 3, 4]])
