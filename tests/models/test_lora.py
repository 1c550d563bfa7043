"""Adapters that share a step with one another and with the base, against what PEFT computes."""

from dataclasses import replace

import numpy as np
import pytest

from jaxserve import LLM, Error, SamplingParams
from jaxserve.config.matrices import MatrixName, list_matrices
from jaxserve.config.options import Options
from jaxserve.core.outputs import collect
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.basic import Matrix
from jaxserve.models.loader.load import list_targets
from jaxserve.processing.model_config import read_spec
from jaxserve.processing.served_model import open_model
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.start import choose_model_context
from jaxserve.tools.convert import convert
from pallas_kernels.backends import Kernels
from tests import adapters, families, tiny
from tests.adapters import FOLDER, PROMPT, write_adapter
from tests.marks import in_ci

SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=0)
OPTIONS = tiny.OPTIONS | {"max_num_batched_tokens": 8, "num_pages": 64, "max_loras": 2}


def scores(output):
    return [entry.logprob for entry in output.prompt_logprobs[1:]]


def logprobs(output):
    return [entry.logprob for entry in output.logprobs]


def engine_of(llm):
    return llm._stepper.engine


@pytest.fixture
def stacked(monkeypatch):
    """Gives a CPU the banks of an accelerator."""
    monkeypatch.setattr(Kernels, "gathers_adapters", False)
    monkeypatch.setattr("jaxserve.runtime.compile.program_cache.kept", lambda settings, mesh, build: build())


@pytest.mark.parametrize("family", families.CONFIGS)
def test_the_table_of_matrices_is_the_decoder_s(family):
    options = Options(model=str(families.FOLDER / family))
    model_context, _ = choose_model_context(options, replace(read_spec(options.model, options), tied_head=False))
    model = Decoder(model_context)

    def is_matrix(name):
        module = model.stem if name.layer is None else model.layers[name.layer]
        for child in name.module.split("."):
            module = getattr(module, child)
        return name.kind == "weight" and isinstance(module, Matrix)

    targets = [target for target in list_targets(model, model_context) if is_matrix(target.name)]
    listed = {
        name: (*[shape.experts] * bool(shape.experts), sum(shape.parts), shape.inputs)
        for name, shape in list_matrices(model_context.spec).items()
    }
    assert listed == {MatrixName(*target.name[:2]): target.shape for target in targets}


TWO = {"tensor_parallel_size": 2}
CASES = [
    ("qwen3", {"tensor_parallel_size": 4}, "gathered"),  # which repeats the KV heads and pads the vocabulary
    ("qwen3_5_moe", TWO, "stacked"),
    ("deepseek_v3", TWO | {"expert_parallel": True}, "gathered"),
    ("gpt_oss", TWO, "gathered"),
    ("gpt2", {}, "stacked"),
    ("gemma4", {}, "gathered"),
    ("gemma4_text", TWO, "stacked"),
    ("kimi_linear", TWO | {"context_parallel_size": 2}, "stacked"),
    ("mixtral_by_expert", {"context_parallel_size": 2}, "gathered"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options", "layout"), in_ci(CASES, 0, 4, rotating=[1, 2]))
def test_an_adapter_of_every_layer_gives_peft_s_logprobs_beside_the_base(request, tmp_path, name, options, layout):
    if layout == "stacked":
        request.getfixturevalue("stacked")
    expected = adapters.expected(name)
    assert np.abs(np.subtract(expected["base"], expected["adapted"])).max() > 1
    with LLM(adapters.base_of(name, tmp_path), lora_modules={"tuned": FOLDER / name}, **OPTIONS | options) as llm:
        names = ["", "tuned", "", "tuned"]
        for output, adapter in zip(llm.generate([PROMPT] * 4, SCORED, adapter=names), names, strict=True):
            np.testing.assert_allclose(scores(output), expected["adapted" if adapter else "base"], atol=2e-3, rtol=0)
        # Decodes share their steps, and must be what scoring the same tokens gives.
        answers = llm.generate([PROMPT[:5]] * 4, GREEDY, adapter=names)
        scored = llm.generate([PROMPT[:5] + answer.token_ids for answer in answers], SCORED, adapter=names)
        for answer, again in zip(answers, scored, strict=True):
            np.testing.assert_allclose(logprobs(answer), scores(again)[4:], atol=2e-3, rtol=0)
        assert engine_of(llm).step().stats.compilations_after_warmup == 0


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    made = {name: write_adapter(root / name, name) for name in ("lora", "lora_with_patterns")}
    return made | {"weak": write_adapter(root / "weak", lora_alpha=1)}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, enable_lora=True, **OPTIONS) as llm:
        yield llm


def assert_scores(llm, adapter, expected):
    (output,) = llm.generate([tiny.PROMPT], SCORED, adapter=adapter)
    np.testing.assert_allclose(scores(output), tiny.expected_logprobs(expected), atol=2e-3, rtol=0)


@pytest.mark.slow
def test_more_adapters_than_slots_are_paged_and_answer_as_they_do_alone(llm, folders):
    for name, folder in folders.items():
        llm.load_adapter(name, folder)
    before = engine_of(llm).step().stats
    names = ["", *folders]
    alone = {name: llm.generate([PROMPT], GREEDY, adapter=name, cache_salt="alone")[0] for name in names}
    assert len({tuple(logprobs(output)) for output in alone.values()}) == 4
    assert [output.usage.cached_tokens for output in alone.values()] == [0] * 4
    for name, output in zip(names * 3, llm.generate([PROMPT] * 12, GREEDY, adapter=names * 3), strict=True):
        np.testing.assert_allclose(logprobs(output), logprobs(alone[name]), atol=1e-4)
    for name in "lora", "lora_with_patterns":
        assert_scores(llm, name, name)
    after = engine_of(llm).step().stats
    assert after.adapters_paged_in > before.adapters_paged_in + 3
    assert after.compilations_after_warmup == before.compilations_after_warmup
    for name in folders:
        llm.unload_adapter(name)


@pytest.mark.slow
def test_a_name_that_is_loaded_again_leaves_open_requests_and_old_pages_alone(llm, folders):
    llm.load_adapter("tuned", folders["lora"])
    (old,) = llm.generate([PROMPT], GREEDY, adapter="tuned", cache_salt="again")
    stream = llm.stream(PROMPT, GREEDY, adapter="tuned", cache_salt="again")
    chunks = [next(stream)]
    with pytest.raises(Error, match="loaded already"):
        llm.load_adapter("tuned", folders["lora_with_patterns"])
    llm.load_adapter("tuned", folders["lora_with_patterns"], replace=True)
    (new,) = llm.generate([PROMPT], GREEDY, adapter="tuned", cache_salt="again")
    assert_scores(llm, "tuned", "lora_with_patterns")
    llm.unload_adapter("tuned")
    finished = collect([*chunks, *stream])
    np.testing.assert_allclose(logprobs(finished), logprobs(old), atol=1e-4)
    assert (finished.usage.cached_tokens, new.usage.cached_tokens) == (16, 0) and logprobs(new) != logprobs(old)
    with pytest.raises(Error, match="has no adapter 'tuned'"):
        llm.generate("a", adapter="tuned")
    assert not engine_of(llm).weight_manager.adapters._host


@pytest.mark.slow
def test_a_step_with_no_adapter_runs_the_programs_of_an_engine_with_no_room_for_any(llm, folders, monkeypatch):
    programs = engine_of(llm).weight_manager.target.programs
    plain = Programs(replace(programs.model_context, lora=None), programs.shapes, tiny.VOCAB, processed_logprobs=False)
    assert not plain.adapted and not any("adapter" in program.name for program in plain.all)
    assert plain.lower(plain.layers[0], 8).as_text() == programs.lower(programs.layers[0], 8).as_text()
    llm.load_adapter("tuned", folders["lora"])
    assert_scores(llm, "tuned", "lora")
    for twin in programs.adapted.values():
        for bucket in twin.buckets:
            monkeypatch.setitem(twin.compiled, bucket, None)
    assert_scores(llm, "", "untied")
    llm.unload_adapter("tuned")


@pytest.mark.slow
def test_an_adapter_s_whole_head_must_be_the_one_that_is_served_now(llm, tiny_llama, tmp_path):
    old = tiny.make_weights()
    new = old | {"lm_head.weight": old["lm_head.weight"] * 2}
    with_old, with_new = (adapters.with_whole_head(tmp_path / name, one) for name, one in (("old", old), ("new", new)))
    try:
        llm.update_weights(tiny.write_model(tmp_path / "updated", weights=new))
        llm.load_adapter("tuned", with_new)
        llm.unload_adapter("tuned")
        with pytest.raises(Error, match="differs from the base's"):
            llm.load_adapter("tuned", with_old)
        llm.update_weights(old)
        with pytest.raises(Error, match="cannot be compared"):
            llm.load_adapter("tuned", with_new)
    finally:
        llm.update_weights(tiny_llama)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", in_ci(["int8", "int4"], rotating=[1]))
def test_over_a_quantized_base_it_adds_to_the_rounded_weights(tiny_llama, folders, tmp_path, scheme):
    """The reference is the same model in float32, with the weights that rounding gives."""
    options = OPTIONS | TWO | {"lora_modules": {"tuned": folders["lora"]}}
    convert(Options(model=str(tiny_llama), quantization=scheme, dtype="float32"), str(tmp_path), overwrite=False)
    found = []
    for quantization in scheme, "none":
        with LLM(tmp_path, quantization=quantization, **options) as llm:
            found.append([scores(one) for one in llm.generate([tiny.PROMPT] * 2, SCORED, adapter=["", "tuned"])])
    (base, adapted), (_, expected) = np.array(found)
    assert np.abs(adapted - base).mean() > 0.5
    np.testing.assert_allclose(adapted, expected, atol=2e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.rotating
def test_with_drafts_and_preemption_a_batch_invariant_adapter_keeps_its_bits(tiny_llama, folders):
    options = OPTIONS | {"batch_invariant": True, "speculative": "ngram", "num_speculative_tokens": 2, "num_pages": 5}
    names = ["", *folders]
    with LLM(tiny_llama, lora_modules=folders, **options) as llm:
        params = replace(GREEDY, max_tokens=30)
        alone = [llm.generate([PROMPT[:8] * 2], params, adapter=name)[0] for name in names]
        together = llm.generate([PROMPT[:8] * 2] * 8, params, adapter=names * 2, cache_salt="other")
        assert list(map(logprobs, together)) == list(map(logprobs, alone * 2))
        assert engine_of(llm).step().stats.preemptions
        assert_scores(llm, "lora", "lora")


def test_adapters_that_can_never_change_get_no_more_room_than_they_need(tiny_llama, tmp_path):
    wide = write_adapter(
        tmp_path,
        tensors={
            f"base_model.model.model.layers.1.mlp.down_proj.lora_{part}.weight": np.ones(shape, "f")
            for part, shape in (("A", (24, 48)), ("B", (32, 24)))
        },
    )
    options = Options(model=str(tiny_llama), lora_modules=(("one", str(wide)), ("same", str(wide))))
    fixed, open_ended = (open_model(options, fixed_adapters=fixed).start for fixed in (True, False))
    assert choose_model_context(fixed.options, fixed.spec)[0].lora == (1, 24, ("mlp.down",))
    room = choose_model_context(open_ended.options, fixed.spec)[0].lora
    assert room[:2] == (8, 24) and len(room.modules) == 6
