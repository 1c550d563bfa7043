"""The choices made at start: the kernel, its check, and the pool's size."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import Error, InvalidArgument
from jaxserve.core.defaults import with_defaults
from jaxserve.core.options import Options
from jaxserve.core.splits import Split
from jaxserve.models.blueprint import Blueprint
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime import compile_cache, startup
from jaxserve.runtime.kernel_choice import check_kernel, choose_kernel
from jaxserve.runtime.sizing import FreeMemory, bytes_per_device, choose_shapes
from pallas_kernels.paged_attention import paged_attention
from scripts.bench.configs import LLAMA_8B, TOY
from tests import tiny
from tests.marks import in_ci

GIB = 2**30
DEVICES = {
    "cpu": SimpleNamespace(platform="cpu"),
    "tpu": SimpleNamespace(platform="tpu"),
    "h100": SimpleNamespace(platform="gpu", compute_capability="9.0"),
    "a100": SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100"),
}


def kernel_for(asked, device, head_dim=128, dtype=jnp.bfloat16, count=1):
    mesh = SimpleNamespace(
        devices=np.array([DEVICES[device]] * count), shape={"tensor": count, "context": 1}, size=count
    )
    return choose_kernel(asked, replace(tiny.spec_of(LLAMA_8B), head_dim=head_dim), mesh, 64, dtype)


def blueprint(config, attention="xla", dtype=jnp.bfloat16, split=1):
    spec = tiny.spec_of(config)
    return Blueprint(spec, make_mesh(jax.devices(), Split(split)), jnp.dtype(dtype), attention)


def test_auto_takes_the_pallas_kernel_where_it_runs_and_says_why_not_elsewhere(caplog):
    assert [kernel_for("auto", device) for device in ("cpu", "tpu", "h100")] == ["xla", "tpu", "gpu"]
    assert not caplog.text
    assert (
        kernel_for("auto", "a100")
        == kernel_for("auto", "tpu", 80)
        == kernel_for("auto", "h100", 128, "float32")
        == "xla"
    )
    assert all(reason in caplog.text for reason in ("Hopper", "not 80", "not float32"))


@pytest.mark.parametrize(
    ("asked", "device", "count"),
    [("tpu", "cpu", 1), ("gpu", "a100", 1), ("gpu", "tpu", 1), ("gpu-interpret", "cpu", 2)],
)
def test_a_kernel_that_was_asked_for_is_never_replaced(asked, device, count):
    with pytest.raises(InvalidArgument, match=f"--attention {asked} .*; use --attention xla"):
        kernel_for(asked, device, count=count)


@pytest.mark.slow
@pytest.mark.parametrize("attention", in_ci(["tpu-interpret", "gpu-interpret"], 0))
def test_start_check_passes_a_sound_kernel(attention, caplog):
    with caplog.at_level("INFO", "jaxserve"):
        check_kernel(blueprint(TOY, attention), 64)
    assert "agrees with the XLA version" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["longest_row_a_cell_short", "nan", "raises", "write_is_lost"])
def test_start_check_stops_a_faulty_kernel_and_names_the_way_out(fault, monkeypatch):
    def faulty(queries, keys, values, pool, rows, view, *, backend, **_):
        if backend != "xla" and fault == "raises":
            raise RuntimeError("launch failed")
        if backend != "xla" and fault == "nan":
            queries = queries.at[0, 0, 0].set(jnp.nan)
        if backend != "xla" and fault == "longest_row_a_cell_short":
            rows = rows._replace(position=rows.position.at[0].add(-1))
        *results, written = paged_attention(queries, keys, values, pool, rows, view, backend="xla")
        return *results, pool if backend != "xla" and fault == "write_is_lost" else written

    monkeypatch.setattr("jaxserve.models.blueprint.paged_attention", faulty)
    with pytest.raises(Error, match="--attention xla"):
        check_kernel(blueprint(LLAMA_8B, "gpu"), 64)


def shapes_for(platform, memory, config=LLAMA_8B, split=1, **options):
    plan = blueprint(config, split=split)
    return choose_shapes(with_defaults(Options(**options), platform), plan, bytes_per_device(Decoder(plan)), memory)


def test_accelerator_pool_takes_most_of_what_the_weights_leave():
    shapes = shapes_for("gpu", FreeMemory(75 * GIB, 75 * GIB))
    pool = shapes.pages * shapes.page_size * 2**17  # bytes a token
    assert 0.85 * 75 * GIB < pool + 16.06e9 < 0.9 * 75 * GIB
    assert shapes.context == 131072
    assert shapes == shapes_for("gpu", FreeMemory(75 * GIB - 2**20, 75 * GIB))  # so the compile cache still fits
    assert shapes_for("gpu", FreeMemory(75 * GIB, 75 * GIB), split=4).pages > 4 * shapes.pages


def test_cpu_pool_is_a_modest_share_and_no_more_than_the_slots_can_use():
    shapes = shapes_for("cpu", FreeMemory(100 * GIB, None))
    assert 4 * GIB < shapes.pages * shapes.page_size * 2**17 <= 10 * GIB
    assert shapes_for("cpu", FreeMemory(100 * GIB, None), TOY, max_num_seqs=2).pages == 2 * 2 * 256 // 16


@pytest.mark.parametrize(
    ("gib", "options", "reason"),
    [
        (15, {}, "more devices"),
        (75, {"num_pages": 10**6}, r"--num-pages 1000000 needs .* use at most \d+"),
        (75, {"memory_fraction": 0.1}, "--memory-fraction 0.1 leaves no room"),
        (75, {"chunked_prefill": False}, "lower --max-model-len"),
        (75, {"max_model_len": 131073}, "131072 positions"),
    ],
)
def test_what_cannot_fit_is_refused_before_loading(gib, options, reason):
    with pytest.raises(InvalidArgument, match=reason):
        shapes_for("gpu", FreeMemory(gib * GIB, gib * GIB), **options)


def test_compile_cache_is_on_by_default_and_an_unwritable_one_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "user_cache_path", tmp_path.joinpath)
    compile_cache.use_cache(None)
    assert jax.config.jax_compilation_cache_dir == str(tmp_path.resolve() / "jaxserve/compiled")
    compile_cache.use_cache("off")
    assert jax.config.jax_compilation_cache_dir is None
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgument, match="--compilation-cache-dir: cannot write to"):
        compile_cache.use_cache(str(tmp_path / "file/below"))


@pytest.mark.parametrize(("flags", "dtype"), [("avx2 avx512f", "float32"), ("avx512_bf16 amx_tile", "bfloat16")])
def test_auto_dtype_follows_the_processor_and_a_given_one_stays(tmp_path, monkeypatch, flags, dtype):
    (info := tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr("jaxserve.runtime.processor.CPU_INFO", info)
    assert startup.defaults_here(Options(), "cpu").dtype == dtype
    assert startup.defaults_here(Options(), "tpu").dtype == "bfloat16"
    assert startup.defaults_here(Options(dtype="float32"), "cpu").dtype == "float32"
