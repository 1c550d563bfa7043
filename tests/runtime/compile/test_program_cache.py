"""A warm start takes its programs from one file, and only from a file that was made for the very same set-up."""

import os
import pickle

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

from jaxserve import LLM, SamplingParams
from jaxserve.runtime.compile import cache_folder, program_cache
from jaxserve.runtime.compile.programs import Programs
from tests import tiny


@pytest.fixture(autouse=True)
def the_real_cache(shared_programs, monkeypatch):
    monkeypatch.setattr(program_cache, "kept", shared_programs)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A function that says whether it had to build."""
    (tmp_path / "source").mkdir()
    monkeypatch.setattr(program_cache, "SOURCES", [tmp_path / "source"])
    program_cache.use_cache(str(tmp_path))

    def fetch(settings="usual", device=0):
        built, x = [], jax.device_put(jnp.ones(2), jax.devices()[device])

        def build():
            built.append(True)
            return {"double": jax.jit(lambda x: 2 * x).lower(x).compile()}

        assert program_cache.kept(settings, Mesh([x.device], "all"), build)["double"](x).tolist() == [2, 2]
        return bool(built)

    yield fetch
    program_cache.use_cache("off")


def test_any_change_builds_again(builds, tmp_path, monkeypatch):
    assert [builds(), builds(), builds("other"), builds(device=1), builds()] == [True, False, True, True, False]
    for change in (
        lambda: (tmp_path / "source/model.py").write_text("a = 1"),
        lambda: (tmp_path / "source/model.py").write_text("a = 2"),
        lambda: monkeypatch.setenv("LIBTPU_INIT_ARGS", "--other"),
        lambda: monkeypatch.setattr(program_cache, "version", lambda name: "0"),
        lambda: monkeypatch.setattr(program_cache, "processor_flags", lambda: ["other"]),
    ):
        change()
        assert [builds(), builds()] == [True, False]


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[:100], lambda content: b""])
def test_a_damaged_file_is_replaced_with_a_warning(builds, tmp_path, caplog, damage):
    builds()
    (file,) = tmp_path.glob("programs-*")
    file.write_bytes(damage(file.read_bytes()))
    assert [builds(), builds()] == [True, False]
    assert f"{file}: it is damaged" in caplog.text


def compiles_alone():
    """Whether a program that is in no set had to be compiled, or else came from JAX's own cache."""
    events = []
    jax.monitoring.register_event_listener(listen := lambda event, **_: events.append(event.rpartition("/")[2]))
    assert jax.jit(lambda x: 3 * x)(2) == 6
    jax.monitoring.unregister_event_listener(listen)
    return "cache_hits" not in events


def test_a_damaged_entry_of_jaxs_own_cache_is_replaced_too(builds, tmp_path, caplog):
    assert [compiles_alone(), compiles_alone()] == [True, False]
    (file,) = tmp_path.glob("jit__lambda*")
    file.write_bytes(flip_a_bit(file.read_bytes()))
    assert [compiles_alone(), compiles_alone()] == [True, False]
    assert f"{file}: it is damaged" in caplog.text


@pytest.mark.parametrize(("mode", "reason"), [(0o777, "every user"), (0o1777, "every user"), (0o770, "members of")])
def test_a_folder_that_others_can_write_to_is_not_read(builds, tmp_path, monkeypatch, caplog, mode, reason):
    assert builds() and compiles_alone()
    tmp_path.chmod(mode)
    monkeypatch.setattr("grp.getgrgid", lambda gid: {}[gid])  # a group that nothing is known of
    monkeypatch.setattr(pickle, "loads", lambda _: pytest.fail("unpickled"))
    program_cache.use_cache(str(tmp_path))
    assert builds() and compiles_alone()
    assert f"{tmp_path} is not used" in caplog.text and reason in caplog.text


def test_a_file_that_others_could_have_written_or_renamed_is_not_read(tmp_path, monkeypatch, caplog):
    cache_folder.write_entry(path := str(tmp_path / "a"), b"code")
    assert cache_folder.read_entry(path) == b"code" and not caplog.text
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a").symlink_to(path)
    (tmp_path / "b").hardlink_to(path)
    assert [cache_folder.read_entry(str(tmp_path / name)) for name in ("links/a", "b")] == [None, None]
    os.chmod(path, 0o606)
    assert cache_folder.read_entry(path) is None and "every user can write" in caplog.text
    os.chmod(path, 0o600)
    monkeypatch.setattr(os, "fstat", lambda _: os.stat_result((0o600, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0)))
    assert cache_folder.read_entry(path) is None and "another user" in caplog.text


def test_a_new_cache_on_a_volume_that_is_open_to_all_gives_a_warm_start_under_any_umask(builds, tmp_path, caplog):
    """Kubernetes mounts an emptyDir so."""
    tmp_path.chmod(0o777)
    before = os.umask(0)
    try:
        for cold in True, False:
            program_cache.use_cache(str(tmp_path / "jaxserve/compiled"))
            assert [builds(), compiles_alone()] == [cold, cold]
    finally:
        os.umask(before)
    assert not caplog.text


def test_a_file_that_cannot_be_saved_costs_only_time(builds, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("pathlib.Path.replace", lambda *_: open("/dev/null/file"))  # noqa: SIM115
    assert [builds(), builds()] == [True, True]
    assert "could not be saved" in caplog.text
    assert not list(tmp_path.glob("programs-*"))


@pytest.mark.slow
def test_a_second_start_traces_nothing_and_gives_the_same_results(tiny_llama, tmp_path, monkeypatch):
    options = {"max_num_batched_tokens": 1, "max_num_seqs": 1, "tensor_parallel_size": 2}

    def run():
        with LLM(str(tiny_llama), compilation_cache_dir=str(tmp_path), **options) as llm:
            return llm.generate([tiny.PROMPT[:4]], SamplingParams(max_tokens=4, seed=1, logprobs=0))[0].logprobs

    jax.clear_caches()
    first = run()
    monkeypatch.delattr(Programs, "lower")
    jax.clear_caches()
    events = []
    jax.monitoring.register_event_listener(listen := lambda event, **_: events.append(event.rpartition("/")[2]))
    assert run() == first
    jax.monitoring.unregister_event_listener(listen)
    assert "cache_hits" in events and "cache_misses" not in events  # of the few programs that are not in the file
