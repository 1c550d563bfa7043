"""The layers of one model may have pages of different shapes."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config.cache_layout import lay_out
from jaxserve.config.model import ModelSpec
from tests import tiny


def change_layers(monkeypatch, *changes):
    """Gives each layer other values than its config does."""
    plain = ModelSpec.kinds.fget

    def kinds(spec):
        return [kind._replace(**change) for kind, change in zip(plain(spec), changes, strict=True)]

    monkeypatch.setattr(ModelSpec, "kinds", property(kinds))


def test_layers_with_narrower_heads_share_a_page(monkeypatch):
    spec = tiny.spec_of(tiny.LLAMA | {"num_hidden_layers": 4})
    change_layers(monkeypatch, {"window": 8}, {"head_dim": 32}, {}, {"window": 8, "head_dim": 32})
    assert lay_out(spec) == (2, 0, (8, None), ((0, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 0)), 4)


@pytest.mark.slow
def test_a_layer_with_more_kv_heads_gives_the_same_logprobs_and_survives_a_swap(tmp_path, monkeypatch):
    """Each KV head of the second layer is stored twice, which doubles its pages and changes no result."""
    weights = tiny.make_weights()
    for matrix in "k_proj", "v_proj":
        key = f"model.layers.1.self_attn.{matrix}.weight"
        weights[key] = weights[key].reshape(2, 16, -1).repeat(2, axis=0).reshape(64, -1)
    change_layers(monkeypatch, {}, {"kv_heads": 4})
    # Compiled programs are kept by the spec, which does not show the change. No other test has this context length.
    folder = tiny.write_model(tmp_path, tiny.LLAMA | {"max_position_embeddings": 127}, weights)
    options = tiny.OPTIONS | {"max_num_seqs": 1, "num_pages": 5, "compilation_cache_dir": "off"}
    with LLM(folder, **options, preemption="swap", swap_space=0.01) as llm:
        (scored,) = llm.generate([tiny.PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
        params = SamplingParams(max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
        first, _, _, again = (llm.generate([tiny.PROMPT], params, cache_salt=salt)[0] for salt in "abca")
        assert again.usage.cached_tokens and llm._stepper.engine.scheduler.stats().pages_swapped_in
    found = [entry.logprob for entry in scored.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, tiny.expected_logprobs("untied"), atol=2e-3)
    np.testing.assert_allclose(*([entry.logprob for entry in one.logprobs] for one in (again, first)), atol=1e-5)
