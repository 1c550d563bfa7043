from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from jaxserve import InvalidArgument
from jaxserve.cli.parser import build_parser, given_options
from jaxserve.config.options import NamedPaths, Options, flag
from jaxserve.config.sources import choices, is_switch, load_options


def from_flags(*words):
    return load_options(given_options(build_parser().parse_args(["serve", *words])), serving=True)


def from_file(path, text):
    path.write_bytes(text.encode())
    return load_options({"config": path}, serving=True)


@pytest.mark.parametrize("option", fields(Options), ids=lambda option: option.name)
def test_each_option_is_a_flag_a_keyword_a_variable_and_a_key(option, tmp_path, monkeypatch):
    monkeypatch.delenv("JAXSERVE_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("JAXSERVE_TILE_FILE")
    text = "name=path" if option.type is NamedPaths else "2" if option.default == 1 else "1"
    value = str(not option.default) if is_switch(option) else choices(option)[-1] if choices(option) else text
    expected = load_options({option.name: value}, serving=True)
    assert getattr(expected, option.name) != option.default
    switch = flag(f"no_{option.name}" if option.default else option.name)
    assert from_flags(*([switch] if is_switch(option) else [flag(option.name), value])) == expected
    assert from_file(tmp_path / "a.yaml", f"{flag(option.name)[2:]}: {value}") == expected
    assert from_file(tmp_path / "a.toml", f"{option.name} = '{value}'") == expected
    monkeypatch.setenv(f"JAXSERVE_{option.name.upper()}", value)
    assert load_options({}) == expected


def test_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    (tmp_path / "a.toml").write_text("seed = 1\nport = 1\nnum_pages = 1")
    monkeypatch.setenv("JAXSERVE_PORT", "2")
    monkeypatch.setenv("JAXSERVE_NUM_PAGES", "2")
    options = from_flags("--config", str(tmp_path / "a.toml"), "--num-pages", "3")
    assert (options.seed, options.port, options.num_pages) == (1, 2, 3)


def test_vllm_spellings_are_aliases():
    expected = load_options({"page_size": 32, "memory_fraction": 0.5, "prefix_caching": False})
    flags = "--block-size 32 --gpu-memory-utilization 0.5 --no-enable-prefix-caching --enable-chunked-prefill"
    assert from_flags(*flags.split()) == expected
    for off in {"enable_prefix_caching": False}, {"no_prefix_caching": True}:
        assert load_options({"block_size": np.int64(32), "gpu_memory_utilization": 0.5} | off) == expected


@pytest.mark.parametrize("dtype", ["float16", "half"])
def test_a_vllm_command_line_or_config_is_taken(dtype, tmp_path, caplog):
    expected = load_options({"dtype": "bfloat16", "tool_call_parser": "hermes", "reasoning_parser": "deepseek_r1"})
    flags = f"--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_r1 --dtype {dtype}"
    assert from_flags(*flags.split(), "--trust-remote-code", "--enforce-eager", "--grpc") == expected
    assert "bfloat16 is used" in caplog.text
    text = f"enable-auto-tool-choice: true\ntool-call-parser: hermes\nreasoning-parser: deepseek_r1\ndtype: {dtype}"
    assert from_file(tmp_path / "a.yaml", text) == expected


def test_a_keyword_may_be_a_path_or_a_dtype():
    options = load_options({"model": Path("a/b"), "dtype": np.float32})
    assert (options.model, options.dtype) == ("a/b", "float32")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '\ufeff# mine\r\n\r\n[serve]\r\nMax-Num-Seqs = 8\r\ndtype = "Float32"\r\nno-prefix-caching = true'),
        ("A.YML", "---\n# mine\nMAX_NUM_SEQS: '8'\ndtype: float32   \nprefix caching: off\nrevision:\n"),
        ("a.yaml", "serve:\r  --max-num-seqs: 8.0\r  dtype: FLOAT32\r  enable-prefix-caching: No\r"),
    ],
)
def test_config_reads_the_same_however_it_was_saved(tmp_path, name, text):
    expected = load_options({"max_num_seqs": 8, "dtype": "float32", "prefix_caching": False})
    assert from_file(tmp_path / name, text) == expected


def test_yaml_does_not_reinterpret_text(tmp_path):
    options = from_file(tmp_path / "a.yaml", "revision: 0123\nserved-model-name: no")
    assert (options.revision, options.served_model_name) == ("0123", "no")


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.yaml", "max_num_seq: 8", "unknown option max_num_seq in .*; did you mean max_num_seqs"),
        ("a.yaml", "max_num_seqs: 0", "max_num_seqs in .* cannot be '0': expected int >= 1"),
        ("a.yaml", "max_num_seqs: [1]", "max_num_seqs in .* cannot be"),
        ("a.yaml", "max_model_len: 4.000", "ambiguous"),
        ("a.yaml", "memory_fraction: nan", "memory_fraction"),
        ("a.yaml", "dtype: int4", "one of auto, bfloat16, float32"),
        ("a.yaml", "prefix_caching: maybe", "true or false"),
        ("a.yaml", "seed: 1\nseed: 2", "seed is set twice"),
        ("a.yaml", "page_size: 8\nblock_size: 16", "contradicts"),
        ("a.yaml", "seed = 1", "by name"),
        ("a.yaml", "seed: 1\n\tport: 2", "line 2"),
        ("a.yaml", "a: &a {b: *a}", "cannot parse"),
        ("a.toml", "dtype = float32", "line 1"),
        ("a.toml", "seed = 1\n[more]\nseed = 2", "seed twice"),
        ("a.ini", "seed = 1", "must end in .toml"),
    ],
)
def test_bad_config_names_the_cause(tmp_path, name, text, reason):
    with pytest.raises(InvalidArgument, match=reason):
        from_file(tmp_path / name, text)


def test_bad_variable_and_misplaced_keyword_are_named(monkeypatch):
    with pytest.raises(InvalidArgument, match="`jaxserve serve` only"):
        load_options({"port": 1})
    monkeypatch.setenv("JAXSERVE_PORT", "tcp://service:50051")  # from Kubernetes
    assert load_options({}).port == 50051
    monkeypatch.setenv("JAXSERVE_PORT", "grpc")
    with pytest.raises(InvalidArgument, match="JAXSERVE_PORT cannot be"):
        load_options({})
