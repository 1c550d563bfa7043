"""The layers of one model may have pages of different shapes."""

import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.cache_layout import lay_out
from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.config.parallel import check_split
from jaxserve.runtime.startup.ops import ATTENTION
from jaxserve.runtime.startup.start import choose_model_context
from pallas_kernels.paged_attention.samples import Sample
from scripts.bench.configs import GEMMA4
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


def unused_share(spec, window, tensor_size=1):
    """Returns the share of the pages of a window's tables that holds no layer's KV."""
    layout = lay_out(spec, tensor_size=tensor_size)
    held = layout.windows.count(window) * layout.pools * layout.pool_heads * spec.pool_head_dim
    kinds = [kind for kind in spec.kinds if kind.keeps_pages and kind.window == window]
    return 1 - sum(max(kind.kv_heads, tensor_size) * kind.head_dim for kind in kinds) / held


@pytest.mark.parametrize(
    ("size", "tables", "unused"), [("E2B", 3, 0), ("E4B", 7, 0), ("12B", 21, 0), ("26B-A4B", 28, 1 / 6), ("31B", 11, 0)]
)
def test_only_an_odd_layer_out_leaves_any_of_a_published_gemma_4_s_pool_unused(size, tables, unused):
    spec = tiny.spec_of(GEMMA4[size])
    assert len(lay_out(spec).windows) == tables
    assert (unused_share(spec, spec.window), unused_share(spec, None)) == (0, pytest.approx(unused))
    assert unused_share(spec, spec.window, 4) == unused_share(spec, None, 4) == 0


@pytest.mark.parametrize("borrowed", [None, 2])
@pytest.mark.parametrize("size", GEMMA4)
def test_each_layer_has_heads_of_its_own_or_reads_those_of_the_last_layer_like_it(size, borrowed):
    spec = tiny.spec_of(GEMMA4[size])
    for tensor_size in 1, 2, 8:
        layout = lay_out(spec, borrowed, tensor_size)
        taken = []
        last = {}
        for kind, index in zip(spec.kinds, layout.indices, strict=True):
            assert index.cache < layout.pools
            assert index.table == borrowed if borrowed else layout.windows[index.table] == kind.window
            if kind.keeps_pages:
                heads = max(kind.kv_heads, tensor_size) * kind.head_dim // 256
                taken += [(index.cache, index.table, index.section * heads + head) for head in range(heads)]
                last[kind.window] = index
            assert index == last[kind.window]
        assert len(set(taken)) == len(taken) and max(head for _, _, head in taken) < layout.pool_heads


def test_tensor_parallelism_must_suit_every_layer_s_kv_heads():
    heads = {"num_attention_heads": 12, "num_key_value_heads": 12, "num_global_key_value_heads": 3}
    spec = tiny.spec_of(GEMMA4["12B"] | heads)
    with pytest.raises(InvalidArgument, match=r"12 heads, 3 or 12 KV heads .* one of 1, 3, 6, 12$"):
        check_split(spec, Options(tensor_parallel_size=4))


def test_a_kernel_is_chosen_for_every_layer_s_heads():
    spec = tiny.spec_of(GEMMA4["12B"] | {"global_head_dim": 1024})
    with pytest.raises(InvalidArgument, match="needs a head size of at most 512, not 1024"):
        choose_model_context(Options(attention="gpu-interpret"), spec)


def test_a_kernel_is_checked_for_every_layer_s_heads():
    model_context, _ = choose_model_context(Options(), tiny.spec_of(GEMMA4["E2B"]))
    samples = [Sample(*check.arguments) for check in ATTENTION.checks(model_context, 16)]
    assert [(sample.queries.shape[1:], sample.view.parts) for sample in samples] == [((8, 256), 1), ((16, 256), 2)]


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
