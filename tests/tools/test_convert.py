"""`jaxserve convert`, and serving what it wrote."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.models.loader import orbax_store
from jaxserve.models.loader.sources import Name
from jaxserve.processing.served_model import open_model
from jaxserve.tools.convert import convert
from tests import families, tiny

VERSION_1 = Path(__file__).parent.parent / "data/format-1"  # never made again: every release must open it as it is
VERSION_2 = VERSION_1.with_name("format-2")  # likewise; it is the same model, with checksums
SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 20, "dtype": "float32"}
PARAMS = SamplingParams(max_tokens=4, temperature=0, prompt_logprobs=0)


def scores(folder, prompt=families.PROMPTS[0], **options):
    with LLM(folder, **options or SIZES) as llm:
        return [entry.logprob for entry in llm.generate([prompt], PARAMS)[0].prompt_logprobs[1:]]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_all(folder):
    """Returns each layer's tensors, and last those of the stem."""
    start = open_model(Options(model=str(folder))).start
    source = orbax_store.Converted(start.weights.orbax, start.weights.checksums)
    return [source._restore(layer) for layer in (*range(start.spec.layers), None)]


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(VERSION_1, tmp_path / "copy"))


@pytest.mark.slow
def test_version_1_opens_whole():
    """It is the tiny Qwen3.5 with experts, in int8, with the byte tokenizer."""
    found = scores(VERSION_1, **SIZES, tensor_parallel_size=2)
    assert found == scores(families.FOLDER / "qwen3_5_moe", **SIZES, quantization="int8", tensor_parallel_size=2)
    np.testing.assert_allclose(found, scores(VERSION_1, **SIZES, quantization="none"), atol=2e-3)  # multiplied out
    chat = open_model(Options(model=str(VERSION_1))).tokenizer.describe()["chat_template"]
    assert chat == tiny.TEMPLATE


def test_version_2_opens_whole():
    assert json.loads((VERSION_2 / "jaxserve.json").read_text())["format_version"] == 2
    np.testing.assert_equal(read_all(VERSION_2), read_all(VERSION_1))
    assert open_model(Options(model=str(VERSION_2))).tokenizer.describe()["chat_template"] == tiny.TEMPLATE


def test_64_zeroed_bytes_in_a_new_conversion_are_refused_with_the_files_name(tiny_llama, tmp_path):
    convert(Options(model=str(tiny_llama)), str(tmp_path / "out"), overwrite=False)
    largest, content = max(files(tmp_path / "out/weights").items(), key=lambda entry: len(entry[1]))
    middle = len(content) // 2
    largest.write_bytes(content[:middle] + bytes(64) + content[middle + 64 :])
    with pytest.raises(InvalidArgument, match=f"{largest} is damaged"):
        LLM(tmp_path / "out", **SIZES)


def test_one_flipped_bit_in_any_kind_of_file_is_refused_with_the_files_name(tmp_path):
    copy = Path(shutil.copytree(VERSION_2, tmp_path / "copy"))
    for path, content in files(copy).items():
        if path.parent == copy or "layer-0" in path.parts:
            middle = len(content) // 2
            path.write_bytes(content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :])
            with pytest.raises(InvalidArgument, match=f"{path.name} (of .* )?is damaged"):
                read_all(copy)
            path.write_bytes(content)
    shutil.copy(copy / "weights/layer-0/manifest.ocdbt", copy / "weights/layer-2")  # sound, and in the wrong place
    with pytest.raises(InvalidArgument, match=r"layer-2/manifest\.ocdbt is damaged"):
        read_all(copy)
    (copy / "generation_config.json").unlink()
    with pytest.raises(InvalidArgument, match=r"generation_config\.json is missing"):
        read_all(copy)


def test_a_checkpoint_that_is_replaced_after_it_was_opened_is_not_mixed_in(tiny_llama, tmp_path):
    copy = Path(shutil.copytree(VERSION_2, tmp_path / "copy"))
    weights = open_model(Options(model=str(copy))).start.weights
    convert(Options(model=str(tiny_llama)), str(copy), overwrite=True)
    with pytest.raises(InvalidArgument, match="damaged or was changed"):
        orbax_store.Converted(weights.orbax, weights.checksums).read(Name("tokens", None), ())


@pytest.mark.slow
def test_the_command_writes_all_that_serving_needs_for_any_mesh(tmp_path, monkeypatch):
    from jaxserve.cli import main

    source = tiny.write_variant(tmp_path / "source", "tied_with_another_head")
    (source / "generation_config.json").write_text('{"temperature": 0.25}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    assert main(["convert", "source", "a folder/out", "--chat-template", "{{ messages[0].content }}!"]) == 0
    monkeypatch.undo()
    shutil.rmtree(source)
    folder = (tmp_path / "a folder/out").rename(tmp_path / "moved")
    model = open_model(Options(model=str(folder)))
    assert model.defaults.temperature == 0.25 and model.tokenizer.describe()["chat_template"].endswith("!")
    found = scores(folder, tiny.PROMPT, **tiny.OPTIONS, tensor_parallel_size=4)
    np.testing.assert_allclose(found, tiny.expected_logprobs("tied_with_another_head"), atol=2e-3)


@pytest.mark.slow
def test_it_overwrites_only_its_own_and_only_when_asked(tiny_llama, copy, tmp_path):
    options, before = Options(model=str(tiny_llama), quantization="fp8"), files(tmp_path)
    with pytest.raises(InvalidArgument, match="add --overwrite"):
        convert(options, str(copy), overwrite=False)
    for other in tmp_path, copy / "config.json":
        with pytest.raises(InvalidArgument, match="no converted checkpoint"):
            convert(options, str(other), overwrite=True)
    assert files(tmp_path) == before
    convert(options, str(copy), overwrite=True)
    assert open_model(Options(model=str(copy))).start.spec.quantization == "fp8"
    assert list(tmp_path.iterdir()) == [copy] and not (copy / "weights/layer-2").exists()
    assert str(read_all(copy)[0]["mlp.up.weight"].dtype) == "float8_e4m3fn"


@pytest.mark.parametrize(("fault", "seen"), [(OSError, InvalidArgument), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failed_conversion_leaves_everything_as_it_was(tiny_llama, copy, tmp_path, monkeypatch, fault, seen):
    def save(folder, tensors):
        Path(folder, "stem").mkdir(parents=True)
        raise fault

    before = files(tmp_path)
    monkeypatch.setattr(orbax_store, "save", save)
    for target in copy, tmp_path / "new":
        with pytest.raises(seen):
            convert(Options(model=str(tiny_llama)), str(target), overwrite=True)
    assert files(tmp_path) == before and list(tmp_path.iterdir()) == [copy]


# Run it with -B, or the limit would cut short the bytecode that Python saves, and break later imports.
WITH_FILE_LIMITS = """
import resource, sys
from jaxserve.cli import main
for limit in sys.argv[3:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    print(main(["convert", *sys.argv[1:3]]))
"""


@pytest.mark.slow
def test_a_write_that_really_fails_takes_one_line(tmp_path_factory, tmp_path):
    """The tensors are large enough that others are still being written when the first one fails."""
    model = tiny.write_model(tmp_path_factory.mktemp("wide"), tiny.LLAMA | {"intermediate_size": 2**15})
    limits = ["100", "4000", "20000"]  # bytes a file, which stop the config, the tokenizer and the weights
    words = [sys.executable, "-B", "-c", WITH_FILE_LIMITS, model, tmp_path / "out", *limits]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    lines = [line for line in done.stderr.splitlines() if line and not line.startswith("Converting")]
    assert lines == [f"jaxserve: error: cannot write {tmp_path / 'out'}: File too large"] * 3
    assert done.stdout.split() == ["2"] * 3 and not list(tmp_path.iterdir())


def test_truncated_damaged_or_newer_checkpoint_is_named(copy):
    largest = max(
        (path for path in (copy / "weights").rglob("*") if path.is_file()), key=lambda one: one.stat().st_size
    )
    manifest, content = json.loads((copy / "jaxserve.json").read_text()), largest.read_bytes()
    for change, reason in (
        (lambda: largest.write_bytes(bytes(len(content))), "is missing or damaged"),
        (lambda: largest.write_bytes(content[:100]), f"truncated: .*{largest.name} has 100 bytes of {len(content)}"),
        (largest.unlink, f"truncated: .*{largest.name} is missing"),
        (lambda: (copy / "jaxserve.json").write_text(json.dumps(manifest | {"files": 1})), "is damaged"),
        (lambda: (copy / "jaxserve.json").write_text('{"format_version": 4}'), "format version 4, .* upgrade"),
        ((copy / "jaxserve.json").unlink, "truncated: jaxserve.json is missing"),
    ):
        change()
        with pytest.raises(InvalidArgument, match=reason):
            LLM(copy, **SIZES)


def test_maxtext_checkpoint_is_refused_with_the_command_that_converts_it(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        tree = {"params": {"params": {"token_embedder": {"embedding": np.ones((4, 2))}}}}
        manager.save(0, args=ocp.args.Composite(items=ocp.args.PyTreeSave(tree)))
    for folder in tmp_path, tmp_path / "0", tmp_path / "0/items":
        with pytest.raises(InvalidArgument, match=r"MaxText.* maxtext\.checkpoint_conversion\.to_huggingface"):
            LLM(folder)
