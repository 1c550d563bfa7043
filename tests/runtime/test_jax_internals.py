"""Private JAX names stay in one file, and a JAX that has moved them still starts on one device."""

import sys
from pathlib import Path

import jax

import jaxserve
from jaxserve.config.options import Options
from jaxserve.runtime import devices
from jaxserve.runtime.compile import program_cache


def test_one_file_has_every_private_name():
    files = Path(jaxserve.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "jax._src" in file.read_text()] == ["jax_internals.py"]


def test_a_jax_that_cannot_be_asked_for_a_slice_leaves_the_host_alone_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jax._src.clusters", None)  # so that importing it fails
    monkeypatch.setattr(devices, "_may_use_tpus", lambda: True)
    assert devices.find_hosts(Options()) is None
    assert "give --coordinator" in caplog.text


def test_a_compile_cache_that_cannot_be_checked_is_turned_off_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "jax._src.compilation_cache", None)
    program_cache.use_cache(str(tmp_path))
    assert jax.config.jax_compilation_cache_dir is None
    assert "Every start will compile" in caplog.text
