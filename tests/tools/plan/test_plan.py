"""`jaxserve plan`."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import jax
import pytest

from jaxserve import InvalidArgument
from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.config.sources import load_options
from jaxserve.tools.plan import compiler, devices
from jaxserve.tools.plan.answer import answer, serve_command
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_gpus, find_slice
from scripts.bench.configs import LLAMA_8B, LLAMA_70B, PUBLISHED, write_config
from tests import tiny
from tests.gpu import gpu_devices
from tests.tools.sim.helpers import command
from tests.tpu import tpu_devices


@pytest.fixture(autouse=True)
def no_options_in_variables(monkeypatch):
    for name in "JAXSERVE_TILE_FILE", "JAXSERVE_COMPILATION_CACHE_DIR":
        monkeypatch.delenv(name)


def plan(folder, *arguments, config=LLAMA_70B):
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "jaxserve", "plan", folder, "--json", folder / "plan.json", *arguments]
    as_for_users = {name: value for name, value in os.environ.items() if not name.startswith(("XLA_", "JAX_"))}
    done = subprocess.run(command, capture_output=True, text=True, env=as_for_users)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout, json.loads((folder / "plan.json").read_text())


def planned(config, name, compiling=False, **options):
    return answer([tiny.spec_of(config)], Options(**options), find_slice(name), compiling=compiling)


@pytest.mark.slow
def test_llama_70b_fits_a_v6e_8_and_not_a_v6e_1(tmp_path):
    status, text, facts = plan(tmp_path, "--tpu", "v6e-8", "--no-compile")
    assert status == 0 and text.endswith(f"jaxserve serve {tmp_path} --tensor-parallel-size 8\n")
    assert facts["weight_bytes"] == pytest.approx(70.55e9 * 2 / 8, rel=0.001) and "Not compiled" in text
    assert facts["cache_bytes"] == pytest.approx(facts["pages"] * 128 * 80 * 2 * 128 * 2, rel=0.06)
    all_reduces = 2 * 80 * (5e-6 + 1.75 * 8192 * 2 / 180e9)
    assert 1 / facts["modelled_one_stream_tokens_per_s"] == pytest.approx(141e9 / 8 / 1.64e12 + all_reduces, rel=0.02)
    status, text, facts = plan(tmp_path, "--tpu", "V6E-1")
    assert (status, facts["smallest_slice"]) == (1, "v6e-8") and "smallest slice that would is v6e-8" in text


@pytest.mark.slow
def test_the_tpu_compiler_builds_llama_70b_for_a_v6e_8(tmp_path):
    tpu_devices("v6e:2x4")
    status, _, facts = plan(tmp_path, "--tpu", "v6e-8")
    assert (status, facts["attention"]) == (0, "tpu") and facts["collectives"]["decode"]["all-reduce"] >= 160


@pytest.mark.slow
def test_a_layer_of_llama_8b_takes_11_launches_to_decode_on_an_h100_and_12_for_a_prompt(tmp_path):
    gpu_devices()
    status, text, facts = plan(tmp_path, "--gpu", "h100", config=LLAMA_8B)
    assert (status, facts["gpu"], facts["kernels"]) == (0, "h100", {"attention": "gpu", "add_norm": "gpu"})
    assert facts["launches_per_layer"] == {"decode": 11, "prompt": 12}
    assert "Launches per layer: 11 in a decode step, 12 with a prompt" in text
    assert facts["collectives"] == {"decode": {}, "prefill": {}} and 0 < facts["temporary_bytes"] < 2**31


@pytest.mark.slow
def test_llama_70b_needs_four_h100s_or_two_h200s():
    def on(name):
        return answer([tiny.spec_of(LLAMA_70B)], Options(model="m"), find_gpus(name), compiling=False)

    assert on("h100").facts["smallest_slice"] == "h100x4" and on("H200").facts["smallest_slice"] == "h200x2"
    assert on("h100x4").facts["command"] == "jaxserve serve m --tensor-parallel-size 4"
    for name in "a100", "h100x9", "v6e-8":
        with pytest.raises(InvalidArgument, match="h100"):
            find_gpus(name)


@pytest.mark.slow
def test_collectives_and_a_steps_memory_come_from_the_compiled_programs(monkeypatch):
    """The CPU's compiler stands in."""
    monkeypatch.setattr(devices, "described_devices", lambda _: jax.devices())
    config = tiny.LLAMA | {"num_hidden_layers": 5}
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "tensor_parallel_size": 2, "context_parallel_size": 2}
    text, facts = planned(config, "v6e-4", compiling=True, **options)
    decode, prefill = facts["collectives"].values()
    assert facts["fits"] and facts["temporary_bytes"] > 0 and "Collectives in a prefill step: " in text
    assert (decode["all-reduce"], prefill["reduce-scatter"]) == (3 * 5 + 1, 5) and "reduce-scatter" not in decode
    monkeypatch.setattr(compiler, "compile_step", lambda *_: compiler.CompiledStep({"attention": "tpu"}, 2**35, {}))
    assert "the compiled step lacks" in planned(config, "v6e-4", compiling=True, **options).facts["reason"]


def test_the_advice_for_a_compiled_step_that_overflows_works(monkeypatch):
    monkeypatch.setattr(devices, "described_devices", lambda _: None)
    monkeypatch.setattr(compiler, "compile_step", lambda *_: compiler.CompiledStep({"attention": "tpu"}, 2**33, {}))
    text, facts = planned(LLAMA_8B, "v6e-4", compiling=True)
    (change,) = facts["remedies"]
    assert text.endswith(f"It would with --num-pages {change['num_pages']}.")
    assert planned(LLAMA_8B, "v6e-4", compiling=True, **change).facts["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name", "options", "advice"),
    [
        (LLAMA_70B, "v6e-4", {}, "It would with --quantization int8. The smallest"),
        (LLAMA_70B, "v5e-4", {}, "It would with --quantization int4. The smallest"),
        (LLAMA_70B, "v6e-1", {}, "free.\nThe smallest"),
        (LLAMA_8B, "v6e-1", {"dtype": "float32"}, "It would with --dtype bfloat16, or with --quantization int8."),
        (LLAMA_8B, "v6e-1", {"tensor_parallel_size": 4}, "It would without --tensor-parallel-size."),
        (LLAMA_8B, "v5e-1", {"num_pages": 900}, "It would with --quantization int8 and without --num-pages."),
        (
            LLAMA_8B,
            "v6e-1",
            {"data_parallel_size": 2},
            "is v6e-1, with --tensor-parallel-size 1 --data-parallel-size 1",
        ),
    ],
)
def test_only_remedies_that_work_are_advised(config, name, options, advice):
    text, facts = planned(config, name, **options)
    assert advice in text and ("bfloat16" in text) == ("dtype" in options)
    for change in facts["remedies"]:
        assert planned(config, name, **options | change).facts["fits"]


@pytest.mark.parametrize(
    ("config", "name", "options", "remedies"),
    [
        (LLAMA_70B, "v6e-1", {}, "more devices"),
        (LLAMA_70B, "v6e-4", {}, "more devices, or --quantization int8"),
        (LLAMA_8B, "v6e-1", {"dtype": "float32"}, "more devices, or --dtype bfloat16, or --quantization int8"),
    ],
)
def test_the_server_too_names_only_remedies_that_could_save_enough(config, name, options, remedies):
    with pytest.raises(InvalidArgument, match=f"is free; use {remedies}($|, or a lower)"):
        fit([tiny.spec_of(config)], Options(**options), find_slice(name))


def test_another_generation_is_advised_only_if_it_would_fit():
    wide = LLAMA_70B | {"num_hidden_layers": 4, "intermediate_size": 2**22}  # 830 GB
    text, facts = answer([tiny.spec_of(wide)], Options(), find_gpus("h100"), compiling=False)
    assert text.endswith("no h100 host would. h200x8 would, with --tensor-parallel-size 8.") and not facts["remedies"]


@pytest.mark.parametrize(
    ("config", "name", "options"),
    [
        (LLAMA_8B, "v6e-1", {}),
        (LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}}, "v6e-1", {"kv_cache_dtype": "fp8"}),
        (LLAMA_8B, "v5e-16", {"tensor_parallel_size": 16}),  # which repeats the KV heads
        (PUBLISHED["gemma3"], "v6e-4", {"tensor_parallel_size": 4}),
        (PUBLISHED["qwen3_5"], "v6e-1", {}),
    ],
)
def test_simulate_has_the_pool_and_the_speed_that_plan_has(tmp_path, config, name, options):
    options |= {"max_model_len": 2048}
    facts = planned(config, name, **options).facts
    load = "--num-prompts 1 --input-len 2045 --output-len 3"
    words = f"simulate {write_config(tmp_path, config)} --chip {name[:3]} {load}".split()
    (run,) = command(tmp_path, [*words, *tiny.flags(options)])["runs"]
    assert (run["memory_batch"], int(run["options"]["num_pages"])) == (facts["sequences"], facts["pages"])
    assert 1000 / run["median_tpot_ms"] == pytest.approx(facts["modelled_one_stream_tokens_per_s"], rel=0.001)


def test_without_the_tpu_compiler_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda _: None)
    with pytest.raises(InvalidArgument, match=r"\[tpu\] extra.*--no-compile"):
        planned(tiny.LLAMA, "v6e-1", compiling=True)


@pytest.mark.slow
def test_a_context_that_the_pool_cannot_hold_is_no_fit():
    assert planned(LLAMA_8B, "v6e-1").facts["max_model_len"] < 131072
    assert planned(LLAMA_8B, "v6e-1", max_model_len=131072).facts["smallest_slice"] == "v6e-4"


def test_the_command_gives_back_the_options_and_puts_idle_chips_to_use():
    options = Options(model="a b", prefix_caching=False, expert_parallel=True, speculative="ngram", api_key=("secret",))
    words = shlex.split(serve_command(options, Split(3), find_slice("v5litepod-8")))
    found = load_options(given_model_options(build_parser().parse_args(words[1:])), serving=True)
    assert found == replace(options, tensor_parallel_size=3, data_parallel_size=2, api_key=())
    assert "data-parallel" not in serve_command(Options(), Split(8, 2), find_slice("v6e-16"))


def test_slices_go_by_googles_names():
    sizes = [find_slice(name)[3:] for name in ("v6e-8", "v5litepod-16", "v5p-16", "tpu7x-8")]
    assert sizes == [(8, 8, 1), (16, 16, 4), (8, 8, 2), (4, 8, 1)]
    for name, message in ("v6e-3", "use one of v6e-1, v6e-4, v6e-8"), ("h100", "such as v6e-8"):
        with pytest.raises(InvalidArgument, match=message):
            find_slice(name)
