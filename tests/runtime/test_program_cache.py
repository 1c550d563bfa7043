"""A warm start takes its programs from one file, and only from a file that was made for the very same set-up."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh

from jaxserve import LLM, SamplingParams
from jaxserve.runtime import compile_cache, program_cache
from jaxserve.runtime.programs import Programs
from tests import tiny


@pytest.fixture(autouse=True)
def the_real_cache(shared_programs, monkeypatch):
    monkeypatch.setattr(program_cache, "kept", shared_programs)


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A function that says whether it had to build."""
    (tmp_path / "source").mkdir()
    monkeypatch.setattr(program_cache, "SOURCES", [tmp_path / "source"])
    compile_cache.use_cache(str(tmp_path))

    def fetch(settings="usual", device=0):
        built, x = [], jax.device_put(jnp.ones(2), jax.devices()[device])

        def build():
            built.append(True)
            return {"double": jax.jit(lambda x: 2 * x).lower(x).compile()}

        assert program_cache.kept(settings, Mesh([x.device], "all"), build)["double"](x).tolist() == [2, 2]
        return bool(built)

    yield fetch
    compile_cache.use_cache("off")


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


def test_a_damaged_file_is_replaced_with_a_warning(builds, tmp_path, caplog):
    builds()
    (file,) = tmp_path.glob("programs-*")
    file.write_bytes(file.read_bytes()[:100])
    assert [builds(), builds()] == [True, False]
    assert f"{file} is unreadable" in caplog.text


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
