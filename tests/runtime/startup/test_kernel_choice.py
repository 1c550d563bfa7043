"""Which kernel runs each op: the choice by shape, the check at start, and what happens when a kernel fails."""

import os
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, Client, Error, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.kernel_choice import choose_kernels, fault_in_check, is_out_of_memory
from jaxserve.runtime.startup.ops import ATTENTION, OPS, kernels_of
from pallas_kernels import gated_delta
from pallas_kernels.backends import Kernels
from pallas_kernels.paged_attention import paged_attention
from scripts.bench.configs import LLAMA_8B, PUBLISHED, TOY, TOY_EXPERTS, write_config
from tests import tiny
from tests.distributed.groups import begin, wait_for
from tests.marks import in_ci, in_turn
from tests.ports import free_ports
from tests.runtime.startup.stand_in_kernels import STEP_TOKENS, faulty, stand_in, try_kernels_of
from tests.server.helpers import http

DEVICES = {
    "cpu": SimpleNamespace(platform="cpu"),
    "tpu": SimpleNamespace(platform="tpu"),
    "h100": SimpleNamespace(platform="gpu", compute_capability="9.0"),
    "a100": SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100"),
}
DENSE = TOY | {"num_hidden_layers": 1}
EVERY_OP = TOY | {
    "model_type": "qwen3_5_moe_text",
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
OPTIONS = {"dtype": "bfloat16", "load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": STEP_TOKENS}
OPTIONS |= {"page_size": 64, "num_pages": 4, "compilation_cache_dir": "off"}
GREEDY = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)


def kernels_for(asked, device, config=LLAMA_8B, dtype=jnp.bfloat16, count=1):
    shape = {"tensor": count, "context": 1}
    mesh = SimpleNamespace(devices=np.array([DEVICES[device]] * count), shape=shape, size=count)
    model_context = ModelContext(tiny.spec_of(config), mesh, dtype, Kernels(DEVICES[device].platform))
    return kernels_of(choose_kernels(model_context, Options(attention=asked, page_size=128)))


def test_auto_takes_the_chips_kernel_for_every_op_that_the_model_uses(caplog):
    assert kernels_for("auto", "cpu") == {"attention": "xla", "add_norm": "xla"}
    hybrid = PUBLISHED["qwen3_5_moe"]
    used = [op.name for op in OPS if op.name != "four_bit_matmul"]
    assert kernels_for("auto", "h100", hybrid) == dict.fromkeys(used, "gpu")
    assert kernels_for("auto", "tpu", hybrid) == dict.fromkeys(used, "tpu") | {"add_norm": "xla"}
    assert kernels_for("tpu-plain", "tpu", hybrid) == dict.fromkeys(used, "xla") | {"attention": "tpu-plain"}
    assert not caplog.text


@pytest.mark.parametrize(
    ("device", "change", "dtype", "reason"),
    [
        ("a100", {}, "bfloat16", "Hopper"),
        ("tpu", {"head_dim": 80}, "bfloat16", "not 80"),
        ("h100", {}, "float32", "not float32"),
    ],
)
def test_auto_says_why_it_takes_xla(device, change, dtype, reason, caplog):
    assert kernels_for("auto", device, LLAMA_8B | change, dtype)["attention"] == "xla"
    assert reason in caplog.text


def test_a_named_attention_kernel_serves_a_model_whose_norms_have_no_kernel(caplog):
    odd = LLAMA_8B | {"hidden_size": 16384, "head_dim": 64}
    assert kernels_for("gpu", "h100", odd) == {"attention": "gpu", "add_norm": "xla"}
    assert "xla form of add_norm, because the gpu kernel needs a hidden size" in caplog.text


@pytest.mark.parametrize(
    ("asked", "device", "count"),
    [("tpu", "cpu", 1), ("tpu-plain", "h100", 1), ("gpu", "a100", 1), ("gpu", "tpu", 1), ("gpu-interpret", "cpu", 2)],
)
def test_a_named_kernel_on_the_wrong_device_is_refused(asked, device, count):
    with pytest.raises(InvalidArgument, match=f"--attention {asked} .*; use --attention xla"):
        kernels_for(asked, device, count=count)


def model_context_of(config, quantization="none"):
    kernels = Kernels(jax.default_backend())
    mesh = make_mesh(jax.devices())
    return ModelContext(tiny.spec_of(config), mesh, jnp.dtype("bfloat16"), kernels, quantization=quantization)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    in_turn(list(product(["four_bit_matmul", "grouped_matmul"], ["gpu-interpret", "tpu-interpret"])), 1),
)
def test_the_check_passes_a_sound_4_bit_kernel(name, backend):
    (op,) = (op for op in OPS if op.name == name)
    config = TOY_EXPERTS | {"moe_intermediate_size": 96}
    model_context = op.on(model_context_of(config, "int4"), backend)
    assert kernels_of(model_context)[name] == backend
    assert op.why_unsupported(model_context, backend, 64) is None
    assert fault_in_check(op, model_context, 64) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    in_ci(
        [
            ("attention", "tpu-interpret"),
            ("add_norm", "gpu-interpret"),
            ("attention", "tpu-plain-interpret"),
            *((op.name, "gpu-interpret") for op in OPS[:3]),
            *((op.name, "tpu-interpret") for op in OPS[1:3]),
        ],
        0,
        1,
    ),
)
def test_the_check_passes_a_sound_kernel(name, backend, caplog):
    (op,) = (op for op in OPS if op.name == name)
    with caplog.at_level("INFO", "jaxserve"):
        assert fault_in_check(op, op.on(model_context_of(EVERY_OP), backend), 64) is None
    assert f"The {backend} {name} kernel agrees with the XLA version" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["longest_row_a_position_short", "nan", "write_is_lost"])
def test_the_check_finds_a_small_fault_in_attention(fault, monkeypatch):
    def faulty(queries, keys, values, pool, rows, view, *, backend, **_):
        if backend != "xla" and fault == "nan":
            queries = queries.at[0, 0, 0].set(jnp.nan)
        if backend != "xla" and fault == "longest_row_a_position_short":
            rows = rows._replace(position=rows.position.at[0].add(-1))
        *results, written = paged_attention(queries, keys, values, pool, rows, view, backend="xla")
        return *results, pool if backend != "xla" and fault == "write_is_lost" else written

    monkeypatch.setattr("jaxserve.models.context.paged_attention", faulty)
    assert "differs from the XLA version" in fault_in_check(
        ATTENTION, model_context_of(LLAMA_8B).with_kernels(attention="gpu"), 64
    )


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_check_of_every_op_finds_a_wrong_kernel(op, monkeypatch):
    stand_in("gpu", {f"gpu {op.name}": "wrong"}, monkeypatch)
    model_context = model_context_of(EVERY_OP, "int4" if op.name == "four_bit_matmul" else "none")
    assert "differs from the XLA version" in fault_in_check(op, op.on(model_context, "gpu"), 64)


@pytest.mark.slow
@pytest.mark.parametrize("faults", [{}, {"gpu fold_drafts": "wrong"}])
def test_the_check_covers_the_folding_of_accepted_drafts(faults, monkeypatch):
    stand_in("gpu", faults, monkeypatch)
    monkeypatch.setattr(gated_delta, "fold_drafts", faulty("fold_drafts", gated_delta.fold_drafts, faults))
    model_context = replace(model_context_of(EVERY_OP), drafts=3).with_kernels(gated_delta="gpu")
    (op,) = (op for op in OPS if op.name == "gated_delta")
    assert ("differs from the XLA version" in (fault_in_check(op, model_context, 64) or "")) == bool(faults)


def serve(folder, config=DENSE, **options):
    """Returns what ran each op, and some tokens."""
    jax.clear_caches()  # or a layer that was traced with other stand-ins would be used again
    with LLM(write_config(folder, config), **OPTIONS | options) as llm:
        (output,) = llm.generate([tiny.PROMPT[:11]], GREEDY)
        return kernels_of(llm._stepper.engine.weight_manager.target.programs.model_context), output.token_ids


@pytest.mark.slow
@pytest.mark.rotating
def test_real_kernels_that_the_compiler_refuses_give_way_to_xla_with_the_same_tokens(tmp_path, monkeypatch, caplog):
    expected = serve(tmp_path)
    try_kernels_of("tpu", monkeypatch)  # which a CPU cannot compile
    assert serve(tmp_path) == expected
    assert "tpu-plain form of attention, because the tpu kernel failed its check" in caplog.text
    assert "xla form of attention, because the tpu-plain kernel failed its check" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "config", "faults", "changed"),
    in_ci(
        [
            ("tpu", DENSE, {"tpu attention": "refused_in_step"}, {"attention": "tpu-plain", "add_norm": "xla"}),
            ("gpu", DENSE, {"gpu add_norm": "refused_in_step"}, {"add_norm": "xla"}),
            (
                "tpu",
                DENSE,
                {"tpu attention": "refused_in_step", "tpu-plain attention": "wrong"},
                {"attention": "xla", "add_norm": "xla"},
            ),
            (
                "gpu",
                EVERY_OP,
                {"gpu gated_delta": "refused_in_step", "gpu grouped_matmul": "refused"},
                {"gated_delta": "xla", "grouped_matmul": "xla"},
            ),
        ],
        0,
        rotating=[1, 2],
    ),
)
def test_only_the_kernel_at_fault_gives_way(platform, config, faults, changed, tmp_path, monkeypatch, caplog):
    stand_in(platform, faults, monkeypatch)
    kernels, tokens = serve(tmp_path, config)
    assert kernels == dict.fromkeys(kernels, platform) | changed and len(tokens) == 3
    assert "was refused by the compiler (Mosaic failed to compile: unsupported shape cast)" in caplog.text


@pytest.mark.slow
@pytest.mark.rotating(one_in=8)
def test_a_refused_4_bit_kernel_leaves_its_loaded_weights_to_xla(tmp_path, monkeypatch):
    _, expected = serve(tmp_path, quantization="int4")
    stand_in("gpu", {"gpu four_bit_matmul": "refused_in_step"}, monkeypatch)
    kernels = {"attention": "gpu", "four_bit_matmul": "xla", "add_norm": "gpu"}
    assert serve(tmp_path, quantization="int4") == (kernels, expected)


@pytest.mark.slow
@pytest.mark.parametrize("fault", in_turn(["refused_in_step", "wrong", "refused"], 1))
def test_a_named_kernel_that_fails_stops_the_start_and_names_the_way_out(fault, tmp_path, monkeypatch):
    stand_in("tpu", {"tpu attention": fault}, monkeypatch)
    with pytest.raises(Error, match=r"the tpu attention kernel .*; start with --attention auto or --attention xla"):
        serve(tmp_path, attention="tpu")


def test_a_lack_of_memory_is_blamed_on_no_kernel(tmp_path, monkeypatch):
    def run_out(_):
        jnp.zeros((2**25, 2**25)).block_until_ready()  # 4 PiB, which is refused at once

    monkeypatch.setattr(Programs, "compile", run_out)
    with pytest.raises(Error, match="lower --memory-fraction"):
        serve(tmp_path, attention="tpu-interpret")


def test_a_lack_of_memory_is_told_by_its_status_and_a_kernel_s_own_memory_does_not_count():
    exhausted, internal = 8, 13  # XLA's status codes
    assert is_out_of_memory(jax.errors.JaxRuntimeError("Ran out of memory in memory space hbm", exhausted))
    assert not is_out_of_memory(jax.errors.JaxRuntimeError("Ran out of memory in memory space vmem", exhausted))
    assert not is_out_of_memory(jax.errors.JaxRuntimeError("Expected no RESOURCE_EXHAUSTED", internal))
    assert not is_out_of_memory(RuntimeError("RESOURCE_EXHAUSTED"))
    assert is_out_of_memory(ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1GiB"))
    assert is_out_of_memory(jax.errors.JaxRuntimeError("Autotuning failed: RESOURCE_EXHAUSTED: no room", internal))


ON_EACH_HOST = """
import sys
if "jaxserve.launch" in sys.orig_argv:
    import os, pytest
    from tests.runtime.startup.stand_in_kernels import stand_in
    stand_in("tpu", {"tpu attention": os.environ["FAULT"]}, pytest.MonkeyPatch())
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", in_ci(["refused_in_step", "wrong"], rotating=[0]))
def test_a_fault_on_one_host_moves_all_and_shows_in_the_info_and_the_metrics(fault, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ON_EACH_HOST)
    path = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])])
    flags = write_config(tmp_path, DENSE), *tiny.flags(OPTIONS), "--coordinator", f"127.0.0.1:{free_ports(1)[0]}"
    with ExitStack() as stack:
        leader, follower = (
            begin(
                stack,
                *flags,
                "--num-hosts",
                2,
                "--host-index",
                index,
                env=os.environ | {"PYTHONPATH": path, "FAULT": own},
            )
            for index, own in enumerate(["none", fault])
        )
        wait_for(leader, follower)
        with Client(leader.address) as client:
            assert len(client.generate([tiny.PROMPT[:11]], GREEDY)[0].token_ids) == 3
            assert client.info().attention == "tpu-plain"
            assert client.info().kernels == {"attention": "tpu-plain", "add_norm": "xla"}
        assert 'jaxserve_kernel_info{backend="tpu-plain",op="attention"} 1.0' in http(leader).get("/metrics").text
        assert all("Using the slower tpu-plain form of attention" in host.log for host in (leader, follower))
