"""`simulate --tune`, and the calibration that it relies on."""

import json
import math
import random
import shlex
from dataclasses import replace
from itertools import product

import msgspec
import pytest

from jaxserve.cli import main
from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.cluster import check_cluster
from jaxserve.config.options import Options
from jaxserve.config.sources import load_options
from jaxserve.core.defaults import options_in_force
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step
from jaxserve.runtime.devices import tpu_variables
from jaxserve.tools.serve_command import spell_serve
from jaxserve.tools.sim.calibration import MeasuredRequest, MeasuredRun, read_calibration
from jaxserve.tools.sim.placement import Placement, list_placements, spell_servers
from jaxserve.tools.sim.tuner import BATCH_SIZES, BUDGETS, Setting, Space, Trial, Tuner
from scripts.bench.configs import LLAMA_70B, write_config
from tests.tools.sim.helpers import PUBLISHED, command, simulate

LOAD = "--num-prompts 40 --request-rate 16 --input-len uniform:400:1200 --output-len 12"
SHAPES = Shapes(context=1024, slots=32, max_num_batched_tokens=256, page_size=16, pages=1024)


def served(line):
    """The options of a printed command, read as `serve` reads them."""
    words = shlex.split(line.removesuffix("&").replace("$PREFILL_HOST", "first"), comments=True)
    arguments = build_parser().parse_args(words[words.index("jaxserve") + 1 :])
    options = load_options(given_model_options(arguments) | {"handoff_key": "key"}, serving=True)
    check_cluster(options)
    return replace(options, handoff_key=())


def tuned(folder, flags, status=0):
    path = folder / "tuned.json"
    try:
        got = main(["simulate", "--tune", *flags.split(), "--json", str(path)])
    except SystemExit as exit:
        got = exit.code
    assert got == status
    return json.loads(path.read_text())["runs"]


@pytest.mark.slow
def test_the_choice_matches_the_best_of_a_grid_and_its_command_gives_the_same_run(tmp_path, capsys):
    load = f"{LOAD} --goodput ttft:400 tpot:15"
    untuned, chosen = tuned(tmp_path, f"{PUBLISHED} {load}")
    (line,) = chosen["commands"]
    assert capsys.readouterr().out.endswith(line + "\n") and "--memory-fraction" not in line
    grid = [f"max-num-seqs={one},max-num-batched-tokens={other}" for one, other in product((2, 8), (128, 256, 512))]
    best = max(run["request_goodput"] for run in simulate(tmp_path, f"{load} --compare {' '.join(grid)}"))
    assert chosen["request_goodput"] >= 0.98 * best > 1.5 * untuned["request_goodput"]
    (again,) = simulate(tmp_path, f"{load} {line.removeprefix('jaxserve serve MODEL')}")
    assert again["request_goodput"] == chosen["request_goodput"]


def test_options_that_are_given_stay_and_keys_are_not_printed(tmp_path):
    given = "--max-num-seqs 5 --preemption recompute --target-ttft-ms 900 --no-prefix-caching --api-key secret"
    _, chosen = tuned(tmp_path, f"{PUBLISHED} --num-prompts 4 --output-len 4 --goodput tpot:50 {given}")
    assert {(trial["max_num_seqs"], trial["preemption"]) for trial in chosen["trials"]} == {(5, "recompute")}
    options = served(chosen["commands"][0])
    assert (options.max_num_seqs, options.target_ttft_ms, options.prefix_caching) == (5, 900, False)
    assert not options.api_key


def test_swap_is_chosen_when_prefixes_outgrow_the_pool(tmp_path):
    load = "--num-prompts 24 --prefix-len 1000 --num-prefixes 3 --input-len 8 --output-len 2 --max-concurrency 1"
    sizes = "--num-pages 80 --max-num-seqs 1 --max-num-batched-tokens 1024"
    _, chosen = tuned(tmp_path, f"{PUBLISHED} {load} {sizes} --goodput ttft:100")
    assert served(chosen["commands"][0]).preemption == "swap"


def test_limits_that_nothing_keeps_are_named_and_get_no_command(tmp_path, capsys):
    _, chosen = tuned(tmp_path, f"{PUBLISHED} --num-prompts 3 --output-len 3 --goodput ttft:900 tpot:1", status=1)
    text = capsys.readouterr().out
    assert "None of the" in text and "most often misses TPOT" in text
    assert "jaxserve serve" not in text and chosen["commands"] == []


def test_only_placements_that_hold_the_weights_and_the_longest_request_are_tried(tmp_path):
    flags = "--chip h100 --memory-gb 20 --weights-gb 39.5 --kv-mib 0.5 --num-chips 8 --num-prompts 2 --output-len 2"
    flags += " --max-num-seqs 2 --max-num-batched-tokens 2048 --goodput ttft:900 --input-len"
    for length, widths in (500, {2, 4, 8}), (2000, {4, 8}):  # two chips leave room for 896 tokens
        trials = tuned(tmp_path, f"{flags} {length}")[-1]["trials"]
        assert {trial["placement"]["chips"] for trial in trials} == widths


@pytest.mark.slow
def test_slow_links_between_chips_favour_replicas_and_a_tight_tpot_favours_one_wide_engine(tmp_path):
    flags = "--chip v5e --weights-gb 2 --kv-mib 0.03 --num-chips 4 --max-num-seqs 32 --max-num-batched-tokens 1024"
    loads = {
        "--num-prompts 16 --input-len 1024 --output-len 1 --goodput ttft:900": (1, 4),
        "--num-prompts 2 --max-concurrency 1 --output-len 8 --goodput tpot:1": (4, 1),
    }
    for load, split in loads.items():
        options = served(tuned(tmp_path, f"{flags} {load}")[-1]["commands"][0])
        assert (options.tensor_parallel_size, options.data_parallel_size) == split


@pytest.mark.slow
def test_plan_agrees_that_the_command_for_a_real_model_fits(tmp_path):
    model = write_config(tmp_path, LLAMA_70B | {"num_hidden_layers": 2})
    flags = f"{model} --chip h100 --num-chips 2 --num-prompts 2 --output-len 2 --max-num-seqs 2 --goodput ttft:900"
    (line,) = tuned(tmp_path, f"{flags} --max-num-batched-tokens 256 --preemption recompute")[-1]["commands"]
    assert main(["plan", *shlex.split(line)[2:], "--gpu", "h100x2", "--no-compile"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_every_placement_has_commands_that_serve_accepts_and_that_use_each_chip_once(platform):
    placements = [(chips, one) for chips in range(1, 9) for one in list_placements(chips, platform)]
    assert (8, Placement(2, 2, 2)) in placements
    for chips, placement in placements:
        lines = spell_servers(Options(tensor_parallel_size=placement.chips), placement, platform)
        servers = [served(line) for line in lines if "jaxserve serve" in line]
        assert sum(one.devices * one.data_parallel_size for one in servers) == chips
        assert [one.role for one in servers] == (["prefill", "decode"] if placement.prefills else ["both"])
        if platform == "gpu" and placement.prefills:
            visible = [line.split()[0].partition("=")[2].split(",") for line in lines[1:]]
            assert list(map(len, visible)) == [one.devices * one.data_parallel_size for one in servers]
            assert len({*visible[0], *visible[1]}) == chips and servers[0].port != servers[1].port
        for one in servers if platform == "tpu" else ():
            if (replicas := one.data_parallel_size) > 1:
                assert tpu_variables(["0"] * one.devices * replicas, 0, replicas)


def test_a_command_spells_lists_as_serve_reads_them():
    options = Options(lora_modules=(("a", "/x y"), ("b", "/z")), lora_target_modules=("q_proj", "v_proj"))
    read = served(spell_serve(options))
    assert (read.lora_modules, read.lora_target_modules) == (options.lora_modules, options.lora_target_modules)


def test_the_search_finds_its_way_out_of_settings_with_no_goodput_and_around_those_that_do_not_fit():
    def evaluate(setting):
        if setting.max_num_batched_tokens > 1024:
            return None
        distance = abs(math.log2(setting.max_num_seqs / 12)) + abs(math.log2(setting.max_num_batched_tokens / 64))
        return Trial(setting, max(1 - distance, 0), 1, distance < 1, 1 + distance, setting.max_num_seqs)

    tuner = Tuner(Space([Placement()], BATCH_SIZES, BUDGETS, ["recompute", "swap"]), evaluate)
    starts = [Setting(Placement(), 256, budget, "recompute") for budget in (2048, 512)]
    assert tuner.search(starts).setting == Setting(Placement(), 12, 64, "recompute")
    assert len(tuner.trials) < 50


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune", "--tune needs limits"),
        ("--num-chips 2", "--num-chips needs --tune"),
        ("--tune --goodput ttft:9 --compare", "leave out --compare"),
        ("--tune --goodput ttft:9 --find-rate", "--find-rate"),
        ("--tune --goodput ttft:9 --request-rate 1 2", "give one --request-rate"),
        ("--tune --goodput ttft:9 --memory-gb 13", "no setting fits these chips"),
        ("--tune --goodput ttft:9 --num-chips 4 --tensor-parallel-size 3", "does not suit the parallel sizes"),
        ("--tune --goodput ttft:9 --max-model-len 4000 --num-pages 99", "no setting has a KV pool for 4000 tokens"),
        ("--tune --goodput ttft:9 --tenant-weight 7=2", "numbers of the load's tenants"),
    ],
)
def test_a_mistake_is_named(flags, message, capsys):
    assert main(["simulate", *PUBLISHED.split(), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def true_seconds(work):
    attention = 0.5e-6 * (work.context - work.prompt_context) + 0.15e-6 * (work.pairs + 16 * work.prompt_context)
    return 0.004 + 80e-6 * work.token_bucket + 100e-6 * work.rows + attention


def write_run(folder, works, seed=0, requests=(), options=Options()):  # noqa: B008
    """A measured run with a step each second, whose times vary by a quarter."""
    noise = random.Random(seed)
    rest = {"padding": 0, "slots": "", "victims": [], "waiting": 0, "pages_used": 0}
    steps = [
        Step(end=index + 0.5, seconds=true_seconds(work) * noise.gammavariate(16, 1 / 16), work=work, **rest)
        for index, work in enumerate(works)
    ]
    run = MeasuredRun("m", "cpu", 1, 1, options_in_force(options, SHAPES, "float32"), steps, list(requests))
    (path := folder / "run.json").write_bytes(msgspec.json.encode({"runs": [run]}))
    return str(path)


def uncached_works(seed):
    """The steps of a load with prompts of many lengths, each of which is computed from its start."""
    draw = random.Random(seed)
    for _ in range(128):
        decodes = [draw.randint(20, 300) for _ in range(draw.randint(1, 28))]
        length = min(round(draw.lognormvariate(4.4, 1)) + 2, 1000)
        yield from (SHAPES.work(decodes, [(start, min(length - start, 224))]) for start in range(0, length, 224))
        yield from [SHAPES.work(decodes)] * 4


@pytest.mark.parametrize("seed", range(4))
def test_a_noisy_calibration_without_prefix_hits_predicts_steps_that_have_long_ones(tmp_path, seed):
    calibration = read_calibration(write_run(tmp_path, uncached_works(seed), seed))
    for work in SHAPES.work([], [(192, 24)] * 10), SHAPES.work([240] * 31, [(192, 24)]):
        assert calibration.seconds(work) == pytest.approx(true_seconds(work), rel=0.2)


def test_contexts_far_beyond_the_measured_ones_get_a_warning(tmp_path):
    calibration = read_calibration(write_run(tmp_path, [SHAPES.work([50] * 8)] * 20))
    for context, doubts in (90, 0), (900, 1):
        step = msgspec.structs.replace(calibration.server.steps[0], work=SHAPES.work([context] * 8))
        assert len(calibration.doubts([step])) == doubts


def test_a_calibration_has_the_time_that_requests_spend_in_the_client_and_the_front(tmp_path):
    works = [SHAPES.work([], [(0, 8)])] * 24
    steps = read_calibration(write_run(tmp_path, works)).server.steps
    alone = [MeasuredRequest(index, 0, 8, 1000 * step.seconds + 30, 500) for index, step in enumerate(steps)]
    together = [MeasuredRequest(30, 2 * index, 8, 99, 99) for index in range(4)]
    path = write_run(tmp_path, works, requests=alone + together)
    calibration = read_calibration(path)
    assert calibration.delays == pytest.approx((0.002, 0.03))
    load = f"simulate --calibrate {path} --input-len 8 --output-len 1 --num-prompts"
    (one,), (many,) = (command(tmp_path, f"{load} {count}")["runs"] for count in (1, 101))
    assert one["median_ttft_ms"] == pytest.approx(30 + 1000 * calibration.seconds(works[0]))
    assert many["duration"] > 0.23


def test_a_calibrated_choice_serves_the_measured_model_under_its_name(tmp_path):
    path = write_run(tmp_path, uncached_works(0), options=Options(model="maker/model", served_model_name="m"))
    _, chosen = tuned(tmp_path, f"--calibrate {path} --num-prompts 2 --output-len 2 --goodput ttft:2000")
    assert chosen["commands"][0].startswith("jaxserve serve maker/model ")
    assert served(chosen["commands"][0]).served_model_name == "m"


def test_a_calibrated_choice_stays_within_the_measured_server_and_keeps_its_form(tmp_path, capsys):
    path = write_run(tmp_path, uncached_works(0), options=Options(quantization="int8", batch_invariant=True))
    flags = f"--calibrate {path} --num-prompts 6 --input-len 200 --output-len 2 --goodput ttft:2000"
    _, chosen = tuned(tmp_path, flags)
    for trial in chosen["trials"]:
        assert trial["max_num_seqs"] <= 32 and trial["max_num_batched_tokens"] <= 256
        assert trial["preemption"] == "recompute"  # whose rival was not measured
    options = served(chosen["commands"][0])
    assert (options.quantization, options.batch_invariant, options.num_pages) == ("int8", True, 1024)
    assert "No --max-num-batched-tokens above the measured server's" in capsys.readouterr().out
    assert main(["simulate", "--tune", "--num-chips", "2", *flags.split()]) == 2
