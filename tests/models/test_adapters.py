"""A PEFT adapter is merged as the weights load, or refused with its cause."""

from functools import partial

import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.engine_client.weight_update import resolve
from jaxserve.models.loader.load import open_source
from jaxserve.processing.served_model import find_update, open_model
from jaxserve.tools.convert import convert
from tests import adapters, tiny
from tests.adapters import write_adapter
from tests.marks import in_ci

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def assert_serves(llm, expected):
    (output,) = llm.generate([tiny.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [entry.logprob for entry in output.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, tiny.expected_logprobs(expected), atol=2e-3)


def opened(folder, **options):
    return open_model(Options(model=str(folder), **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(adapters.ADAPTERS, 1, 2, 3, 4, 5))
def test_an_adapter_beside_its_base_gives_transformers_logprobs(tmp_path, name):
    assert np.abs(np.subtract(*map(tiny.expected_logprobs, (name, adapters.ADAPTERS[name][0])))).max() > 0.1
    assert_serves(LLM(adapters.write_beside_its_base(tmp_path, name), **tiny.OPTIONS), name)


@pytest.mark.slow
def test_an_adapter_alone_is_served_converted_and_taken_as_an_update(tiny_llama, tmp_path):
    llm = LLM(write_adapter(tmp_path / "alone", base=tiny_llama), **tiny.OPTIONS)
    assert_serves(llm, "lora")
    convert(Options(model=str(tmp_path / "alone")), str(tmp_path / "converted"), overwrite=False)
    assert opened(tmp_path / "converted").tokenizer
    for update, expected in (
        (write_adapter(tmp_path / "other", "lora_with_patterns", tiny_llama), "lora_with_patterns"),  # not on top
        (tmp_path / "converted", "lora"),
        (tiny_llama, "untied"),
        (adapters.write_beside_its_base(tmp_path / "beside"), "lora"),
    ):
        llm.update_weights(update)
        assert_serves(llm, expected)


def test_an_adapter_takes_its_own_tokenizer_and_its_base_s_config(tiny_llama, tmp_path):
    folder = write_adapter(tmp_path, base=tiny_llama)
    assert opened(folder).tokenizer.folder == tiny_llama
    tiny.write_tokenizer(folder, tiny.byte_tokenizer())
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "bitsandbytes"}}')  # of training
    assert (opened(folder).tokenizer.folder, opened(folder).start.spec) == (folder, opened(tiny_llama).start.spec)


def test_on_the_hub_an_adapter_is_not_merged_into_the_weights_beside_it(tiny_llama, tmp_path, publish):
    downloads = publish(write_adapter(tiny.write_model(tmp_path / "published"), base=tiny_llama))
    weights = opened("acme/open").start.weights
    assert weights.shards == [f"{tiny_llama}/model.safetensors"] and weights.adapter
    assert "adapter_model.safetensors" in downloads and "model.safetensors" not in downloads


def test_an_update_s_base_is_the_served_model_or_under_the_allowed_folder(tiny_llama, tmp_path):
    allowed, outside = tmp_path / "allowed", tiny.write_model(tmp_path / "outside")
    allowed.mkdir()
    inside, serving = tiny.write_model(allowed / "base"), opened(tiny_llama)

    def update(base):
        folder = write_adapter(allowed / "adapter", base=base)
        return find_update(str(folder), serving, partial(resolve, allowed=str(allowed)))

    assert update(f"{tiny_llama}/").shards == serving.start.weights.shards
    assert update("base").shards == update(inside).shards == [f"{inside}/model.safetensors"]
    for base, reason in (outside, "not under the folder"), ("acme/other", "there is no folder"):
        with pytest.raises(InvalidArgument, match=reason):
            update(base)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type to PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "task_type to SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights to pissa_niter_4"),
        ({"alora_invocation_tokens": [5]}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"a_later_variant": True}, "sets a_later_variant"),
        ({"lora_alpha": "16"}, "malformed.*lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
        ({"base": None}, "no base_model_name_or_path"),
        ({"base": "/a/trainer/s/folder"}, "cannot open the base .* there is no folder /a/trainer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_merged_is_refused_before_the_base_is_opened(tmp_path, changes, reason):
    with pytest.raises(InvalidArgument, match=reason):
        opened(write_adapter(tmp_path, **{"base": tmp_path / "absent"} | changes))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "has lora_A for .*q_proj, which cannot be merged"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 64), "f")}, r"\(4, 64\).* which is \(128, 32\) in its base"),
        ({f"{QUERY}.lora_A.weight": np.ones((4, 32), "b")}, "is I8"),
        ({f"{QUERY}.lora_E": np.ones((4, 1), "f")}, "changes .*lora_E, and its base has no such tensor"),
        ({"base_model.model.lm_head.weight": np.ones((261, 32), "f")}, r"lm_head.weight is \(261, 32\)"),
    ],
    ids=["half", "another_base", "integers", "unknown", "resized"],
)
def test_a_tensor_that_does_not_fit_is_named(tiny_llama, tmp_path, changes, reason):
    tensors = {key: value for key, value in (adapters.make_tensors("lora") | changes).items() if value is not None}
    start = opened(write_adapter(tmp_path, base=tiny_llama, tensors=tensors)).start
    with pytest.raises(InvalidArgument, match=reason):
        open_source(start.weights, start.spec, 0, "float32")


def test_a_pickled_adapter_and_a_converted_base_are_refused(tiny_llama, tmp_path):
    (write_adapter(tmp_path, base=tiny_llama) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InvalidArgument, match="an adapter must be safetensors"):
        opened(tmp_path)
    with pytest.raises(InvalidArgument, match="is a converted checkpoint"):
        opened(write_adapter(tmp_path, base=tiny.DATA / "format-2"))
