"""An adapter is named, read and checked with no engine, and one that cannot share a step is refused by name."""

import json

import numpy as np
import pytest

from jaxserve import Error, InvalidArgument
from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.options import Options
from jaxserve.config.sources import load_options
from jaxserve.core import wire
from jaxserve.core.messages import AdapterMatrix, DropAdapter, RequestSpec
from jaxserve.processing.adapters import AdapterFeed
from jaxserve.processing.served_model import open_model
from jaxserve.utils import limits
from scripts.bench.configs import PUBLISHED
from tests import adapters, families, tiny
from tests.adapters import write_adapter

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head.base_layer.weight"


def registry_of(model, **options):
    return open_model(Options(model=str(model), served_model_name="tiny", lora=True, **options)).adapters


@pytest.fixture(scope="module")
def registry(tiny_llama):
    return registry_of(tiny_llama, max_lora_rank=4, lora_target_modules=("self_attn", "up_proj", "down_proj"))


def test_vllm_s_spellings_of_the_flags_are_taken(tmp_path, monkeypatch):
    words = ["serve", "--enable-lora", "--lora-modules", "a=x y,z", '{"name": "b", "path": "p=q"}', "--max-loras", "2"]
    options = load_options(given_model_options(build_parser().parse_args(words)), serving=True)
    assert (options.lora_modules, options.adapter_slots) == ((("a", "x y,z"), ("b", "p=q")), 2)
    (config := tmp_path / "options.toml").write_text('[lora-modules]\na = "x"\nb = "y z"')
    pairs = ("a", "x"), ("b", "y z")
    assert load_options({"config": config}).lora_modules == pairs
    monkeypatch.setenv("JAXSERVE_LORA_MODULES", "a=x, b=y z")
    assert load_options({}).lora_modules == pairs and Options(max_loras=2).adapter_slots == 0
    for wrong, reason in (["a"], "NAME=PATH"), (["=x"], "NAME=PATH"), (["a=x", "a=y"], "two adapters"), (5, "a list"):
        with pytest.raises(InvalidArgument, match=reason):
            load_options({"lora_modules": wrong})


def ones(*shape):
    return np.ones(shape, "f")


def pair(module, rank, inputs, outputs):
    return {f"{module}.lora_A.weight": ones(rank, inputs), f"{module}.lora_B.weight": ones(outputs, rank)}


MISFITS = {
    "has only lora_A for .*q_proj": {f"{QUERY}.lora_B.weight": None},
    r"\(4, 64\) and \(128, 4\) for .*q_proj, which takes 32 values to 128": pair(QUERY, 4, 64, 128),
    r"\(\) and \(128, 4\)": {f"{QUERY}.lora_A.weight": ones()},
    "rank 5 for .*q_proj, and --max-lora-rank is 4": pair(QUERY, 5, 32, 128),
    "layers.2.self_attn.q_proj, and the model has no such": pair(QUERY.replace(".0.", ".2."), 4, 32, 128),
    "lm_head, which --lora-target-modules leaves out": pair("base_model.model.lm_head", 4, 32, tiny.VOCAB),
    "two LoRAs for attention.qkv of layer 0": pair("layers.0.self_attn.q_proj", 4, 32, 128),
    "q_proj are not finite": {f"{QUERY}.lora_A.weight": ones(4, 32) * np.nan},
    "DoRA.*serve the adapter's folder as the model": {f"{QUERY}.lora_magnitude_vector": ones(128)},
    "all of lm_head.weight, which differs from the base's.*serve the adapter's folder": {HEAD: ones(tiny.VOCAB, 32)},
    "all of lm_head.weight, which cannot be compared": {HEAD: ones(tiny.VOCAB + 2, 32)},
}


@pytest.mark.parametrize("reason", MISFITS)
def test_an_adapter_that_does_not_fit_is_refused_with_its_name_and_the_cause(registry, tmp_path, reason):
    tensors = {
        key: value for key, value in (adapters.make_tensors("lora") | MISFITS[reason]).items() if value is not None
    }
    with pytest.raises(InvalidArgument, match=f"cannot serve the adapter 'sql': .*{reason}"):
        registry.read("sql", str(write_adapter(tmp_path, tensors=tensors)))


def test_bad_names_folders_and_targets_are_refused(registry, tiny_llama, tmp_path):
    for name, reason in ("", "1 to 256"), ("a\nb", "printable"), ("tiny", "own name"), ("a", "no adapter_config.json"):
        with pytest.raises(InvalidArgument, match=reason):
            registry.read(name, str(tmp_path))
    with pytest.raises(InvalidArgument, match="has q_prj, and this model has only down_proj, embed_tokens"):
        registry_of(tiny_llama, lora_target_modules=("q_prj",))
    with pytest.raises(Error, match="--enable-lora"):
        open_model(Options(model=str(tiny_llama))).adapters.read("a", str(write_adapter(tmp_path)))
    beyond = pair("base_model.model.model.layers.0.mlp.experts.6.up_proj", 2, 32, 8)
    with pytest.raises(InvalidArgument, match=r"experts\.6\.up_proj, and the model has no such"):
        registry_of(families.FOLDER / "qwen3_moe").read("a", str(write_adapter(tmp_path, tensors=beyond)))
    with pytest.raises(InvalidArgument, match="cannot be merged; give it to --lora-modules"):
        open_model(Options(model=str(write_adapter(tmp_path, base=tiny_llama, target_parameters=["gate.weight"]))))


def test_a_lora_on_one_expert_s_module_goes_to_that_expert_and_part_alone(tmp_path):
    config = families.CONFIGS["qwen3_moe"]
    experts = config["num_experts"]
    size = config["moe_intermediate_size"]
    tensors = pair("base_model.model.model.layers.1.mlp.experts.2.up_proj", 1, 32, size)
    registry = registry_of(families.FOLDER / "qwen3_moe")
    (matrix,) = registry.read("a", str(write_adapter(tmp_path, tensors=tensors))).matrices
    for factors in np.frombuffer(matrix.down, "f"), np.frombuffer(matrix.up, "f"), matrix.scales:
        assert np.argwhere(np.reshape(factors, (experts, 2, -1)).any(axis=2)).tolist() == [[2, 1]]


def test_a_matrix_whose_factors_would_not_fit_a_frame_is_refused(tmp_path):
    """Every expert gets room for the rank of the one that the adapter has."""
    sizes = {"num_hidden_layers": 1, "hidden_size": 2048, "moe_intermediate_size": 512, "num_experts": 1024}
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["qwen3_moe"] | sizes))
    registry = registry_of(tmp_path, load_format="dummy", max_lora_rank=64)
    tensors = pair("base_model.model.model.layers.0.mlp.experts.7.up_proj", 64, 2048, 512)
    with pytest.raises(InvalidArgument, match=r"experts_up take 1280 MiB in float32, and the limit .* is 1000 MiB"):
        registry.read("a", str(write_adapter(tmp_path / "adapter", tensors=tensors)))
    assert limits.ADAPTER_MATRIX_BYTES + 2**20 < wire.LONGEST


def test_the_digest_follows_all_that_changes_an_answer_and_nothing_else(registry, tmp_path):
    def digest(**changes):
        return registry.read("a", str(write_adapter(tmp_path, **changes))).digest

    tensors = adapters.make_tensors("lora")
    head = {HEAD: tiny.make_weights()["lm_head.weight"].astype("f2")}  # as PEFT saves it beside a LoRA, untrained
    assert digest() == digest(lora_dropout=0.1, base="another/name", tensors=tensors | head)
    tensors[f"{QUERY}.lora_B.weight"][-1, -1] += 1
    assert len({digest(), digest(lora_alpha=7), digest(use_rslora=True), digest(tensors=tensors)}) == 4


def test_an_engine_gets_an_adapter_once_before_its_first_request_and_drops_it_after_the_last(tiny_llama, tmp_path):
    registry, sent = registry_of(tiny_llama), []
    feed = AdapterFeed(sent.append, registry.contents)
    registry.on_drop = feed.drop_unused
    adapter = registry.read("a", str(write_adapter(tmp_path)))
    for name in "a", "a", "same":  # loading the same again is no error, so the call is safe to retry
        registry.add(name, "", adapter)
    spec = RequestSpec(0, [1], 2, adapter=registry.digest_of("a"))
    with registry.hold(spec.adapter):
        registry.remove("a")
        registry.remove("same")
        feed.send(spec)
        feed.send(spec)
        assert list(map(type, sent)) == [AdapterMatrix] * 8 + [RequestSpec] * 2
    assert sent[10:] == [DropAdapter(spec.adapter)] and not registry.contents
