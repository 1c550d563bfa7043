"""The `simulate` command."""

import json
import subprocess
import sys

import msgspec
import pytest

from jaxserve.cli import main
from jaxserve.core.cost_model import StepModel
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step
from jaxserve.processing.model_config import any_config
from jaxserve.tools.sim.calibration import MeasuredRun, read_calibration
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.tools.sim.model_size import size_from_config
from jaxserve.utils.errors import InvalidArgument
from scripts.bench.configs import LLAMA_8B, write_config
from tests.tools.sim.helpers import PUBLISHED, command, simulate

SWEEP = "--request-rate 1 2 --goodput ttft:99"
QWEN3_30B_A3B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
QWEN3_30B_A3B |= {"num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "moe_intermediate_size": 768}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("config", "billions", "active", "kv_kib"),
    [
        (LLAMA_8B, 8.03, 7.5, 128),
        (LLAMA_8B | {"model_type": "never-heard-of-it"}, 8.03, 7.5, 128),
        ({"model_type": "llava", "text_config": LLAMA_8B}, 8.03, 7.5, 128),
        ({"model_type": "gpt2"}, 0.1236, 0.1236, 36),
        ({"model_type": "mixtral"}, 46.7, 12.8, 128),
        (QWEN3_30B_A3B, 30.5, 3.04, 96),
        ({"model_type": "deepseek_v3"}, 671, 36.6, 68.625),
    ],
)
def test_any_config_gives_its_models_known_size(config, billions, active, kv_kib):
    """`active` leaves out the embedding, which is looked up."""
    size = size_from_config(any_config(config, "it"), 2)
    assert size.weight_bytes / 2e9 == pytest.approx(billions, rel=0.005)
    assert (size.token_flops + size.row_flops) / 2e9 == pytest.approx(active, rel=0.005)
    assert size.bytes_read(1) / 2e9 == pytest.approx(active, rel=0.005)
    assert size.kv_bytes / 1024 == kv_kib


@pytest.mark.parametrize("change", [{"hidden_size": None}, {"num_attention_heads": "many"}, {"vocab_size": -1}])
def test_a_config_without_a_usable_size_is_refused_by_name(change):
    with pytest.raises(InvalidArgument, match=f"{next(iter(change))}; give --weights-gb"):
        size_from_config(LLAMA_8B | change, 2)


@pytest.mark.parametrize("chip", CHIPS)
def test_one_stream_runs_at_the_speed_of_the_chips_memory_and_two_all_reduces_a_layer(tmp_path, chip):
    flags = f"--chip {chip.upper()} --tensor-parallel-size 4 --num-prompts 1 --input-len 1 --output-len 3"
    (run,) = command(tmp_path, f"simulate {write_config(tmp_path, LLAMA_8B)} {flags}")["runs"]
    chips = 2 if chip == "tpu7x" else 4
    all_reduces_ms = 2 * 32 * (0.005 + 1.5 * 8192 / CHIPS[chip].chip_link_gb / 1e6)
    assert run["median_tpot_ms"] == pytest.approx(15.01 / CHIPS[chip].bandwidth_tb / chips + all_reduces_ms, rel=0.001)


@pytest.mark.slow
def test_a_family_that_cannot_be_served_is_estimated_without_jax_and_it_says_so(tmp_path):
    code = "import sys; from jaxserve.cli import main; main(); print({'jax', 'jaxlib', 'flax'} & set(sys.modules))"
    words = [
        "simulate",
        write_config(tmp_path, LLAMA_8B | {"model_type": "olmo"}) / "config.json",
        "--num-prompts",
        "2",
    ]
    done = subprocess.run([sys.executable, "-c", code, *words], text=True, capture_output=True, check=True)
    assert done.stdout.startswith("Modelled by roofline") and done.stdout.endswith("\nset()\n")
    assert "is only an estimate, since jaxserve cannot serve it" in done.stderr


def test_a_closed_loop_keeps_so_many_requests_open_and_times_each_from_its_start(tmp_path):
    (run,) = simulate(tmp_path, "--num-prompts 12 --max-concurrency 3 --input-len 4 --output-len 20")
    assert run["mean_batch"] == 3 and run["duration"] * 1000 == pytest.approx(4 * run["max_e2el_ms"], rel=0.001)


@pytest.mark.parametrize(("flags", "steps"), [("--async-scheduling", 3), ("--no-async-scheduling", 2)])
def test_a_closed_loops_next_request_misses_the_steps_that_are_planned_by_then(tmp_path, flags, steps):
    (run,) = simulate(tmp_path, f"--num-prompts 3 --max-concurrency 2 --input-len 4 --output-len cycle:40,5 {flags}")
    assert run["max_ttft_ms"] == pytest.approx(steps * run["median_itl_ms"], rel=0.01)


def test_shared_prefixes_are_found_in_the_cache(tmp_path):
    flags = "--num-prompts 30 --max-concurrency 1 --prefix-len 64 --num-prefixes 3 --input-len 5 --output-len 1"
    with_cache, without = simulate(tmp_path, f"{flags} --compare continuous prefix-caching=false")
    assert (with_cache["cached_tokens"], without["cached_tokens"], without["total_input_tokens"]) == (27 * 64, 0, 2070)


@pytest.mark.parametrize(("link", "winner"), [(64, "swap"), (0.5, "recompute")])
def test_swap_wins_only_over_a_link_that_is_faster_than_recomputing(tmp_path, link, winner):
    flags = f"--num-prompts 40 --input-len 16 --output-len 400 --num-pages 256 --host-link-gb {link}"
    runs = simulate(tmp_path, f"{flags} --no-prefix-caching --compare recompute swap")
    assert min(runs, key=lambda run: run["duration"])["label"] == winner
    assert [run["pages_swapped_in"] > 0 for run in runs] == [False, True]


def test_the_rate_search_brackets_the_highest_good_rate(tmp_path, capsys):
    load = "--num-prompts 200 --output-len 8 --max-num-seqs 8 --goodput ttft:40"
    results = command(tmp_path, f"simulate {PUBLISHED} {load} --find-rate")
    best, runs = results["highest_rates"]["continuous"], results["runs"][:-1]
    assert all((run["attainment"] >= 0.9) == (run["request_rate"] <= best) for run in runs)
    assert min(run["request_rate"] for run in runs if run["request_rate"] > best) <= 1.05 * best
    assert f"within TTFT 40 ms is {best:.4g} requests a second." in capsys.readouterr().out


@pytest.mark.parametrize(("limit", "said"), [(1, "no rate that was tried"), (99999, "even all at once")])
def test_the_rate_search_says_when_there_is_no_such_rate(tmp_path, capsys, limit, said):
    simulate(tmp_path, f"--num-prompts 5 --output-len 2 --goodput ttft:{limit} --find-rate")
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        ("--batching static --output-len 9", "waiting for batches to fill", "--batching static --max-num-seqs 8"),
        ("--compare static,target-tpot-ms=5", "--target-tpot-ms has no effect", "--compare target-tpot-ms=5"),
        (SWEEP, "highest rate", f"{SWEEP} --max-concurrency 1"),
        ("--input-len 900", " never", "--input-len 1 --output-len 2"),
    ],
)
def test_it_says_what_could_mislead_and_only_then(tmp_path, capsys, flags, said, unsaid):
    for own in flags, unsaid:
        simulate(tmp_path, f"--num-prompts 8 {own}")
        assert (said in "".join(capsys.readouterr())) == (own == flags)


def test_columns_that_it_does_not_know_are_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("input_len,Answer size\n5,7\n5,7")
    simulate(tmp_path, f"--dataset {tmp_path / 'a.csv'}")
    assert capsys.readouterr().err.count("ignoring ['Answer size']") == 1


def test_a_fit_recovers_the_terms_and_shrugs_off_a_pause():
    shapes = Shapes(context=4096, slots=8, max_num_batched_tokens=64, page_size=16, pages=256)

    def seconds(work):
        return 0.01 + 1e-3 * work.token_bucket + 1e-6 * work.pairs

    works = [shapes.work([], [(start, tokens)]) for tokens in (1, 8, 32) for start in range(0, 2000, 50)]
    model = StepModel([(work, seconds(work)) for work in works] + [(works[0], 5.0)])
    for work in shapes.work([], [(700, 16)]), shapes.work([], [(3000, 64)]), works[0]:
        assert model.seconds(work) == pytest.approx(seconds(work), rel=0.01)


def test_calibration_gives_the_mean_of_steps_whose_times_vary(tmp_path):
    work = Shapes(context=4096, slots=8, max_num_batched_tokens=64, page_size=16, pages=256).work([5])
    rest = {"end": 0, "padding": 0, "slots": "", "victims": [], "waiting": 0, "pages_used": 0}
    steps = [Step(seconds=seconds, work=work, **rest) for seconds in (0.01, 0.03) * 10]
    sizes = dict.fromkeys(("max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages"), "16")
    (path := tmp_path / "run.json").write_bytes(
        msgspec.json.encode({"runs": [MeasuredRun("", "", 1, 1, sizes, steps)]})
    )
    assert read_calibration(str(path)).seconds(work) == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input-len 4096", "do not fit the context of 4096 tokens"),
        ("--input-len 1,000", "--input-len cannot be '1,000': it is ambiguous"),
        ("--output-len zipf:3", "use N, uniform:LOW:HIGH"),
        ("--compare fast", "--compare has no 'fast'"),
        ("--compare max-num-seq=3", "did you mean max_num_seqs"),
        ("--memory-gb 13", "leaves no room for the KV pool"),
        ("--num-pages 9000", "use at most 7927"),
        ("gpt2", "either MODEL, or both"),
        ("--find-rate", "--find-rate needs limits"),
        ("--burstiness 0.5", "--burstiness needs --request-rate"),
        ("--report /no/such/folder/r.html", "cannot write --report"),
        ("--dataset a.json --json a.json", "would overwrite"),
        ("--calibrate a.json", "--tflops has no effect with --calibrate"),
    ],
)
def test_a_mistake_is_named(capsys, flags, message):
    assert main(["simulate", *PUBLISHED.split(), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_modelled_run_cannot_calibrate(tmp_path, capsys):
    (tmp_path / "run.json").write_text(json.dumps({"runs": simulate(tmp_path, "--num-prompts 1")}))
    assert main(["simulate", "--calibrate", str(tmp_path / "run.json")]) == 2
    assert "is not a file from `jaxserve bench --json`" in capsys.readouterr().err


def test_speculation_gains_by_its_acceptance_and_costs_little_when_drafts_fail(tmp_path):
    load = "--num-prompts 4 --max-concurrency 1 --output-len 200 --compare continuous speculative=ngram"
    for acceptance, (least, most) in (0.8, (3, 5)), (0, (0.99, 1.01)):
        plain, drafted = simulate(tmp_path, f"{load} --draft-acceptance {acceptance}")
        assert "draft_acceptance" not in plain and drafted["total_output_tokens"] == plain["total_output_tokens"]
        assert least < drafted["output_throughput"] / plain["output_throughput"] < most
        assert least < drafted["tokens_a_step"] < most and drafted["draft_acceptance"] <= acceptance


@pytest.mark.slow
def test_a_draft_head_costs_under_5_percent_when_it_fails_and_gains_when_it_is_right(tmp_path):
    (tmp_path / "head").mkdir()
    head = write_config(tmp_path / "head", LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000})
    words = f"simulate {write_config(tmp_path, LLAMA_8B)} --num-prompts 1 --output-len 200 --compare continuous"
    for acceptance, least, most in (0, 0.95, 0.99), (0.8, 2, 4):
        plain, drafted = command(tmp_path, f"{words} speculative={head} --draft-acceptance {acceptance}")["runs"]
        assert least < drafted["output_throughput"] / plain["output_throughput"] < most


def test_a_draft_model_costs_its_own_steps(tmp_path):
    for name in "large", "small":
        (tmp_path / name).mkdir()
    large, small = (
        write_config(tmp_path / "large", LLAMA_8B),
        write_config(tmp_path / "small", LLAMA_8B | {"num_hidden_layers": 2}),
    )
    words = f"simulate {large} --num-prompts 1 --compare continuous speculative={small} speculative=ngram"
    plain, by_model, for_free = (run["output_throughput"] for run in command(tmp_path, words)["runs"])
    assert 1.2 * plain < by_model < for_free / 1.2


@pytest.mark.slow
def test_a_split_steadies_streams_and_shows_which_side_is_short(tmp_path):
    load = "--num-prompts 40 --input-len 2000 --output-len 100 --request-rate 16 --swap-space 32 --kv-mib 0.125"
    whole, few, even = simulate(tmp_path, f"{load} --split 0:4 1:3 2:2 --handoff-gb 50")
    (slow,) = simulate(tmp_path, f"{load} --split 2:2 --handoff-gb 2")
    assert [run["completed"] for run in (whole, few, even, slow)] == [40] * 4
    assert even["max_itl_ms"] < whole["max_itl_ms"] / 3  # what is left is pages coming from the host
    assert whole["mean_ttft_ms"] < even["mean_ttft_ms"] < few["mean_ttft_ms"]
    assert slow["mean_ttft_ms"] > even["mean_ttft_ms"] + 1000 * 2000 * 2**17 / 2e9
    (cramped,) = simulate(tmp_path, "--num-prompts 2 --input-len 2000 --split 1:1 --swap-space 0.5")
    assert "2 prompts found no room" in cramped["warnings"][0]


def test_replicas_add_throughput_and_stripes_add_pool(tmp_path):
    load = "--num-prompts 64 --input-len 1000 --output-len 8 --compare continuous"
    one, replicas, cp_size = simulate(tmp_path, f"{load} data-parallel-size=2 context-parallel-size=2")
    assert replicas["output_throughput"] == pytest.approx(2 * one["output_throughput"], rel=0.1)
    assert cp_size["memory_batch"] == pytest.approx(2 * one["memory_batch"], abs=1)
