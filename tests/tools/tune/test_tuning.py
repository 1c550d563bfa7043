"""`jaxserve bench kernels`: its search, its checks, and the file through which a server gets its tile sizes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument
from jaxserve.cli import main
from jaxserve.config.options import Options
from jaxserve.runtime.startup import tile_file
from jaxserve.runtime.startup.start import choose_model_context
from jaxserve.tools.sim.chips import one_device
from jaxserve.tools.tune import cases, timing
from jaxserve.tools.tune.search import search
from pallas_kernels.paged_attention import paged_attention, reference
from tests import tiny

CHOICES = {"a": (1, 2), "b": (3,)}


@pytest.mark.parametrize(
    ("times", "best"),
    [
        ({"a1": [8, 8], "a2": [9, 9], "a1b3": [5, 8]}, "a1b3"),
        ({"a1": [9.9, 9.9], "a2": [11, 11], "b3": [10, 10]}, ""),
        ({"a1": [1, 12], "a2": [10, 10], "b3": [10, 10]}, ""),
        ({"a2": [5, 5]}, "a2"),
    ],
    ids=["gains_add_up", "a_small_gain_is_noise", "no_case_may_lose_much", "sizes_that_fail_are_left_out"],
)
def test_search(times, best):
    times = times | {"": [10, 10]}

    def spelt(sizes):
        return "".join(f"{name}{value}" for name, value in sizes)

    sizes, least = search(lambda sizes: times[spelt(sizes)], times[""], CHOICES)
    assert (spelt(sizes), least) == (best, times[best])


def test_search_ignores_a_gain_that_does_not_repeat():
    lucky = iter([[5.0]])
    assert search(lambda sizes: next(lucky, [10.0]), [10.0], CHOICES) == ((), [10.0])


def choose(path, config=tiny.LLAMA, **options):
    return choose_model_context(Options(tile_file=str(path), **{"dtype": "float32"} | options), tiny.spec_of(config))


def save(path, sizes, **options):
    model_context, options = choose(path, **options)
    tile_file.save_sizes(path, model_context.with_kernels(attention_tiles=sizes), options)


def test_saved_sizes_serve_their_own_shape_only_and_saving_keeps_the_others(tmp_path):
    save(path := tmp_path / "tiles.json", (("decode_cells", 32),))
    save(path, (("decode_items", 4),), page_size=32)
    assert tile_file.saved_sizes(*choose(path)) == (("decode_cells", 32),)
    assert tile_file.saved_sizes(*choose(path, page_size=32)) == (("decode_items", 4),)
    for other in {"dtype": "bfloat16"}, {"config": tiny.GPT2}, {"tensor_parallel_size": 2}, {"batch_invariant": True}:
        assert tile_file.saved_sizes(*choose(path, **other)) == ()


@pytest.mark.parametrize("sizes", [(("decode_cells", 0),), (("gone", 32),), (("decode_cells", "32"),)])
def test_sizes_that_the_kernel_does_not_take_are_left_out_with_a_warning(tmp_path, sizes, caplog):
    save(path := tmp_path / "tiles.json", sizes)
    assert tile_file.saved_sizes(*choose(path)) == ()
    assert "run `jaxserve bench kernels` again" in caplog.text


@pytest.mark.parametrize("damage", [(": 32", ": 64"), ("checksum", "other"), ("{", "")])
def test_a_damaged_tile_file_is_neither_used_nor_saved_again_as_sound(tmp_path, damage, caplog):
    save(path := tmp_path / "tiles.json", (("decode_cells", 32),))
    path.write_text(path.read_text().replace(*damage))
    assert tile_file.saved_sizes(*choose(path)) == () and str(path) in caplog.text
    with pytest.raises(InvalidArgument, match=r"tiles\.json"):
        save(path, (), page_size=32)


def test_a_named_tile_file_must_exist(tmp_path):
    with pytest.raises(InvalidArgument, match=r"absent\.json"):
        tile_file.saved_sizes(*choose(tmp_path / "absent.json"))


@pytest.fixture
def bench(tiny_llama, tmp_path, monkeypatch):
    """The command, on small cases and with one size to try."""
    monkeypatch.setattr("jaxserve.cli.show_logs", lambda: None)
    monkeypatch.setattr("jaxserve.tools.tune.timing.cases", lambda on_cpu: {"mixed": [(40, 1), (3, 9)]})
    monkeypatch.setattr("jaxserve.cli.kernels.measure_limits", lambda model_context: timing.Limits(1e9, 1e12))
    monkeypatch.setattr(reference, "CHOICES", {"decode_cells": (32,)})
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    path = tmp_path / "tiles.json"
    return lambda *flags: main(["bench", "kernels", str(tiny_llama), "--tile-file", str(path), *flags]), path


@pytest.mark.slow
@pytest.mark.thorough
def test_the_engine_uses_the_sizes_that_the_command_saves(bench, tiny_llama, monkeypatch, capsys):
    run, path = bench
    monkeypatch.setattr("jaxserve.tools.tune.search.GAIN", 0)  # so that the one size wins, however the timings fall
    monkeypatch.setattr("jaxserve.tools.tune.search.LOSS", np.inf)
    assert run() == 0
    assert re.search(r"mixed +[\d,]+ +[\d,]+ +\d+% memory\n.*\nTile sizes: decode_cells=32", capsys.readouterr().out)
    assert list(tile_file.entries_to_keep(path).values()) == [{"decode_cells": 32}]

    used, sweeps = [], reference._sweeps
    monkeypatch.setattr(reference, "_sweeps", lambda *arguments: used.append(arguments[-1]) or sweeps(*arguments))
    LLM(
        str(tiny_llama), tile_file=str(path), max_num_batched_tokens=1, max_num_seqs=1, compilation_cache_dir="off"
    ).close()
    assert used == [{"decode_cells": 32}]


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_command_and_saves_nothing(bench, monkeypatch, capsys):
    run, path = bench
    scales = iter([None])  # the first use makes the expected output

    def faulty(*batch, **options):
        return paged_attention(*batch, **options, scale=next(scales, 1.0))

    monkeypatch.setattr("jaxserve.models.context.paged_attention", faulty)
    assert run() == 1
    assert "differs from the XLA version" in capsys.readouterr().err
    assert not path.exists()


def test_a_file_of_something_else_is_refused_before_any_timing_and_kept(bench, capsys):
    run, path = bench
    path.write_text("notes")
    assert run() == 2
    assert str(path) in capsys.readouterr().err
    assert path.read_text() == "notes"


def test_an_interpreter_is_not_timed(bench, capsys):
    assert bench[0]("--attention", "tpu-interpret") == 2
    assert "is an interpreter" in capsys.readouterr().err


def test_least_work_counts_each_cell_once_and_only_the_pairs_that_are_seen():
    model_context, _ = choose("off")  # 8 heads and 2 KV heads of 16, in float32
    assert cases.least_work([(9, 1), (2, 3)], model_context) == (15 * 2 * 32 * 4, 4 * (10 + 3 + 4 + 5) * 8 * 16)


def test_a_device_of_a_chip_that_has_two_gets_half_its_figures():
    assert one_device("TPU7x").bandwidth_tb == pytest.approx(7.38 / 2, rel=0.01)
    assert one_device("cpu") is None


@pytest.mark.slow
def test_jax_s_own_tpu_kernel_is_given_the_same_batch():
    """That kernel runs on a TPU only, so its own reference stands in for it."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    from jaxserve.tools.tune import tpu_peer

    model_context, _ = choose("off")
    batch = cases.make_batch([(40, 1), (3, 9)], model_context, 16, 8)
    expected, _, pool = jax.jit(model_context.attend)(*batch)
    found, _, _ = tpu_peer.attend(*tpu_peer.convert(batch._replace(pool=pool)), kernel=ref_ragged_paged_attention)
    assert jnp.abs(found - expected).max() < 1e-5
