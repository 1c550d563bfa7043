"""How the GPU suite turns times into rates, and figures into verdicts; and its parts, rehearsed on a CPU."""

import json
import math
import sys
from types import SimpleNamespace

import pytest

from jaxserve.config.sources import load_options
from jaxserve.processing.served_model import open_model
from jaxserve.runtime.startup.ops import kernels_of
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_gpus
from scripts.bench import adapters, gpu_first_light, gpu_latent, gpu_profile, gpu_steps, gpu_work, saturated
from scripts.bench import gpu_cases as cases
from scripts.bench.configs import write_config
from scripts.bench.gpu_cases import CARD, OURS, PEER, Figure
from scripts.bench.gpu_report import judge
from scripts.bench.load import decoding_rate, overall_rate
from tests.gpu import gpu_devices
from tests.marks import in_ci

H100, H200 = "NVIDIA H100 80GB HBM3, GPU-1", "NVIDIA H200, GPU-2"
WORK = cases.sizes(toy=False)


def verdict(name, *figures):
    (line,) = [line for line in judge(figures) if line.name == name]
    return line.ratio, line.verdict


def test_less_time_and_a_higher_rate_are_both_faster():
    peer = Figure(cases.LONG, PEER, 45, "us", H100)
    assert verdict(cases.LONG, peer, Figure(cases.LONG, OURS, 50, "us", H100)) == (0.9, "met")
    assert verdict(cases.LONG, peer, Figure(cases.LONG, OURS, 60, "us", H100)) == (0.75, "MISSED")
    bare = Figure(cases.BARE, OURS, 1000, "tokens/s", H100)
    assert verdict(cases.STREAMS, bare, Figure(cases.STREAMS, OURS, 900, "tokens/s", H100)) == (0.9, "MISSED")


@pytest.mark.parametrize(("milliseconds", "expected"), [(2.5, "met"), (2.8, "MISSED")])
def test_a_decode_in_int4_must_be_over_twice_as_fast_as_in_bfloat16(milliseconds, expected):
    name = f"{cases.STEPS[0]}, int4"
    bfloat16 = Figure(cases.STEPS[0], OURS, 6, "ms", H100)
    assert verdict(name, bfloat16, Figure(name, OURS, milliseconds, "ms", H100))[1] == expected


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


def test_bandwidth_target_is_a_share_of_the_same_card_s_limit():
    limits = Figure(cases.READING, CARD, 3000, "GB/s", H100), Figure(cases.READING, CARD, 4500, "GB/s", H200)
    assert verdict(cases.HYBRID_STEP, *limits, Figure(cases.HYBRID_STEP, OURS, 2250, "GB/s", H100)) == (0.75, "met")
    assert verdict(cases.HYBRID_STEP, *limits, Figure(cases.HYBRID_STEP, OURS, 2250, "GB/s", H200)) == (0.5, "MISSED")


@pytest.mark.parametrize(("sampled", "expected"), [(15.9, "met"), (16.5, "met"), (16.6, "MISSED")])
def test_sampling_may_take_half_a_millisecond_more_than_greedy(sampled, expected):
    greedy = Figure(cases.SAMPLING, cases.GREEDY, 16, "ms", H100)
    assert verdict(cases.SAMPLING, greedy, Figure(cases.SAMPLING, OURS, sampled, "ms", H100))[1] == expected


@pytest.mark.parametrize(("tokens", "drafts", "chance"), [(1.5, 1, 0.5), (1.875, 3, 0.5), (8, 7, 1), (0.9, 5, 0)])
def test_the_needed_acceptance_gives_the_tokens_of_a_step(tokens, drafts, chance):
    assert gpu_steps.needed_acceptance(tokens, drafts) == pytest.approx(chance)


def test_profile_adds_up_a_gpu_s_streams_by_kernel():
    def line(name, *events):
        return SimpleNamespace(name=name, events=[SimpleNamespace(name=n, duration_ns=ns) for n, ns in events])

    stream = line("Stream #7(Compute)", ("loop_fusion_3", 1e6), ("grouped_matmul", 8e6), ("loop_fusion_12", 3e6))
    gpu = SimpleNamespace(name="/device:GPU:0", lines=[stream, line("XLA Modules", ("jit_run_layers", 12e6))])
    host = SimpleNamespace(name="/host:CPU", lines=[line("python", ("cuLaunchKernel", 5e6))])
    assert gpu_profile.add_up([host, gpu], steps=2) == [("grouped_matmul", 0.004, 0.5), ("loop_fusion", 0.002, 1)]
    with pytest.raises(RuntimeError, match="the trace has no kernel"):
        gpu_profile.add_up([host], steps=2)


def test_first_light_fails_on_an_op_that_fell_back_or_is_not_named():
    assert gpu_first_light.fallbacks({"attention": "gpu", "add_norm": "gpu"}, "gpu") == []
    assert gpu_first_light.fallbacks({"attention": "gpu", "gated_delta": "xla"}, "gpu") == ["gated_delta runs on xla"]
    assert gpu_first_light.fallbacks({}, "gpu") == ["attention runs on nothing"]


def test_first_light_shows_the_cause_of_a_fallback_however_long_the_log():
    warning = "10:00:00 WARNING Using the slower xla form of attention"
    log = ["attention runs on xla", warning, *["10:00:01 INFO Status"] * 99, *["Compiling: 3/10 |###"] * 99, "last"]
    shown = gpu_first_light.shorten("\n".join(log)).splitlines()
    assert shown == [*log[:2], *[log[2]] * 24, "last"]


def test_first_light_counts_wrong_logprobs_greedy_tokens_that_are_not_the_best_and_nan():
    def error(logprobs, greedy):
        right, score = gpu_first_light.Answer([], [], [-2, -3], False), {"own": [-2, -3], "best": [-2, -1]}
        return gpu_first_light.worst_error([right, right._replace(logprobs=logprobs, greedy=greedy)], [score] * 2)

    assert [error([-2, -3], False), error([-2.5, -3], False), error([-2, -3], True)] == [0, 0.25, 1]
    assert error([math.nan, -3], False) == math.inf


def on_an_h100(folder, config, options):
    options = load_options({"model": str(write_config(folder, config)), "load_format": "dummy"} | options)
    return fit([open_model(options).start.spec], options, find_gpus("h100")).programs(gpu_devices())[0]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", gpu_first_light.list_checks(toy=False, attention="auto"))
def test_each_check_of_first_light_fits_an_h100_and_has_a_kernel_for_every_op(tmp_path, name):
    check = gpu_first_light.list_checks(toy=False, attention="auto")[name]
    model_context = on_an_h100(tmp_path, check.config, check.options).model_context
    assert gpu_first_light.fallbacks(kernels_of(model_context), "gpu") == []


@pytest.mark.slow
@pytest.mark.rotating
def test_gpt_oss_is_rehearsed_and_an_h100_holds_all_the_requests_that_it_has_slots_for(tmp_path, monkeypatch):
    file = tmp_path / "figures.jsonl"
    monkeypatch.setattr(sys, "argv", ["saturated", "--toy", "--gpt-oss", "--figures", str(file)])
    assert saturated.main() == 0
    figures = [Figure(**json.loads(line)) for line in file.read_text().splitlines()]
    assert [line.name for line in judge(figures) if line.ours] == [cases.SATURATED_GPT_OSS]

    load = WORK.saturated_gpt_oss
    shapes = on_an_h100(tmp_path, WORK.gpt_oss, {"max_num_seqs": load.requests // 2}).shapes
    a_request = shapes.pages_for(load.prompt + load.output) + shapes.pages_for(128) + 1
    assert shapes.pages >= shapes.slots * a_request and shapes.slots == load.requests // 2


@pytest.mark.slow
@pytest.mark.thorough
def test_adapters_are_rehearsed_and_set_against_the_base(tmp_path, monkeypatch):
    file = tmp_path / "figures.jsonl"
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.95")  # so that it is put back
    monkeypatch.setattr(sys, "argv", ["adapters", "--gpu", "--toy", "--attention=gpu-interpret", f"--figures={file}"])
    assert adapters.main() == 0
    figures = [Figure(**json.loads(line)) for line in file.read_text().splitlines()]
    assert [line.name for line in judge(figures) if line.ratio] == [cases.ADAPTERS]


@pytest.mark.slow
@pytest.mark.thorough
def test_latent_attention_is_rehearsed_and_set_against_the_card_s_limit(tmp_path, monkeypatch):
    file = tmp_path / "figures.jsonl"
    monkeypatch.setattr(sys, "argv", ["gpu_latent", "--toy", "--figures", str(file)])
    assert gpu_latent.main() == 0
    figures = [Figure(**json.loads(line)) for line in file.read_text().splitlines()]
    assert [line.name for line in judge(figures) if line.ratio] == list(cases.LATENT)

    heads, spans = cases.LATENT["latent 128, 128 decodes of 4,096"]
    positions = 128 * 4096
    work = gpu_latent.least_work(spans, gpu_latent.context_for(heads, toy=False))
    assert work == (positions * 576 * 2, positions * 128 * 2 * (576 + 512))


@pytest.mark.slow
def test_steps_fit_an_h100_and_move_the_bytes_that_the_published_sizes_give(tmp_path):
    one, many, prompt = WORK.steps.values()
    experts = on_an_h100(tmp_path, WORK.experts, cases.EXPERTS_OPTIONS)
    # Qwen3-30B-A3B has 30.53 billion weights, with 3.35 active and 0.31 in the embedding, and 96 KiB of KV a token.
    assert gpu_work.decode_bytes(experts.model_context, one) == pytest.approx(2 * 3.04e9 + 96 * 2**20, rel=2e-3)
    assert gpu_work.decode_bytes(experts.model_context, many) == pytest.approx(2 * 30.22e9 + 96 * 2**27, rel=2e-3)
    assert gpu_work.expert_operations(experts.model_context, prompt) == 2048 * 48 * 8 * 2 * 3 * 2048 * 768
    # Qwen3.5-9B has 7.94 billion besides its embedding, 32 KiB of KV a token, and 49.1 MiB of state a row.
    hybrid = on_an_h100(tmp_path, WORK.hybrid, {})
    assert hybrid.shapes.slots >= 128
    expected = 2 * 7.94e9 + 32 * 2**27 + 2 * 128 * 49.1 * 2**20
    assert gpu_work.decode_bytes(hybrid.model_context, many) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "names"),
    in_ci(
        [
            ("experts", cases.EXPERT_STEPS),
            ("hybrid", [cases.HYBRID_STEP]),
            ("dense", [cases.SAMPLING]),
            ("drafts", [*cases.DRAFT_STEPS.values(), cases.NEEDED_ACCEPTANCE]),
        ],
        0,
        rotating=[3],
    ),
)
def test_rehearsed_steps_give_the_report_its_figures_and_list_their_kernels(
    tmp_path, monkeypatch, capsys, shape, names
):
    file = tmp_path / "figures.jsonl"
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.95")  # so that it is put back
    monkeypatch.setattr(sys, "argv", ["gpu_steps", "--toy", "--shape", shape, "--figures", str(file)])
    assert gpu_steps.main() == 0
    figures = [Figure(**json.loads(line)) for line in file.read_text().splitlines()]
    assert set(names) <= {line.name for line in judge(figures) if line.ours}
    assert "device time by kernel" in capsys.readouterr().out
