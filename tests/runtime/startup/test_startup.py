"""The choices made at start: the pool's size, the compile cache and the dtype."""

import jax
import jax.numpy as jnp
import pytest

from jaxserve import InvalidArgument
from jaxserve.config.options import Options
from jaxserve.config.parallel import Split
from jaxserve.core.defaults import with_defaults
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import make_mesh
from jaxserve.runtime.compile import program_cache
from jaxserve.runtime.startup import start
from jaxserve.runtime.startup.sizing import FreeMemory, bytes_per_device, choose_shapes
from pallas_kernels.backends import Kernels
from scripts.bench.configs import LLAMA_8B, TOY
from tests import tiny

GIB = 2**30


def model_context(config, attention="xla", dtype=jnp.bfloat16, split=1):
    spec = tiny.spec_of(config)
    kernels = Kernels(jax.default_backend(), attention)
    return ModelContext(spec, make_mesh(jax.devices(), Split(split)), jnp.dtype(dtype), kernels)


def shapes_for(platform, memory, config=LLAMA_8B, split=1, **options):
    plan = model_context(config, split=split)
    return choose_shapes(with_defaults(Options(**options), platform), [plan], [bytes_per_device(Decoder(plan))], memory)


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
    monkeypatch.setattr(program_cache, "user_cache_path", tmp_path.joinpath)
    program_cache.use_cache(None)
    assert jax.config.jax_compilation_cache_dir == str(tmp_path.resolve() / "jaxserve/compiled")
    program_cache.use_cache("off")
    assert jax.config.jax_compilation_cache_dir is None
    (tmp_path / "file").touch()
    with pytest.raises(InvalidArgument, match="--compilation-cache-dir: cannot write to"):
        program_cache.use_cache(str(tmp_path / "file/below"))


@pytest.mark.parametrize(("flags", "dtype"), [("avx2 avx512f", "float32"), ("avx512_bf16 amx_tile", "bfloat16")])
def test_auto_dtype_follows_the_processor_and_a_given_one_stays(tmp_path, monkeypatch, flags, dtype):
    (info := tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr("jaxserve.runtime.devices.CPU_INFO", info)
    assert start.defaults_here(Options(), "cpu").dtype == dtype
    assert start.defaults_here(Options(), "tpu").dtype == "bfloat16"
    assert start.defaults_here(Options(dtype="float32"), "cpu").dtype == "float32"
