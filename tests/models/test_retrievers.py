"""Embeddings and scores, against sentence-transformers in float32."""

from functools import partial

import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.pooling import PoolingInput
from jaxserve.generator import make_requests
from jaxserve.processing.pooler import QWEN_END, QWEN_INSTRUCTION, QWEN_START
from jaxserve.processing.served_model import open_model
from jaxserve.tools.convert import convert
from tests import adapters, retrievers
from tests.marks import in_turn
from tests.retrievers import DOCUMENTS, EMBEDDERS, END, LAST, OPTIONS, QUERY, RERANKERS, embedder, expected, modules

assert_close = partial(np.testing.assert_allclose, atol=2e-4, rtol=1e-4)


def start(folder, name, files=None, **options):
    return LLM(retrievers.write(folder, name, files), **OPTIONS | options)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return start(tmp_path_factory.mktemp("qwen3"), "qwen3")


def assert_embeds_as_expected(llm, name):
    wanted = expected(name)
    for _ in range(2):  # the second time with the prefix cache
        assert_close(llm.embed(DOCUMENTS), wanted["documents"])
    assert_close(llm.embed(QUERY, prompt_name="query"), [wanted["query"]])
    assert_close(llm.embed(DOCUMENTS[1], truncate_prompt_tokens=40), [wanted["truncated"]])
    assert_close(llm.rerank(QUERY, DOCUMENTS), wanted["scores"], atol=2e-3)
    assert llm._stepper.engine._executor.compilations_after_warmup == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(EMBEDDERS, 0, 4))
def test_embeddings_are_those_of_sentence_transformers(tmp_path, name):
    assert_embeds_as_expected(start(tmp_path, name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(RERANKERS, 0, 1))
def test_scores_are_those_of_the_reference(tmp_path, name):
    llm = start(tmp_path, name)
    logits = np.array(expected(name)["scores"])
    assert_close(llm.rerank(QUERY, DOCUMENTS[:2], use_activation=False), logits)
    assert_close(llm.rerank(QUERY, DOCUMENTS[:2]), 1 / (1 + np.exp(-logits)))
    assert abs(llm.rerank(QUERY, DOCUMENTS[:1], instruction="else", use_activation=False)[0] - logits[0]) > 1e-3
    # A document that is too long loses its end, and the prompt keeps its own.
    length = len(
        llm._input_processor.encode(PoolingInput((QUERY, DOCUMENTS[0]), llm._model.pooler.config.default_prompt))
    )
    cut = llm.rerank(QUERY, [DOCUMENTS[0] + "x" * 900], truncate_prompt_tokens=length, use_activation=False)
    assert_close(cut, logits[:1])
    with pytest.raises(InvalidArgument, match="leave none of 511 tokens for a document"):
        llm.rerank("q" * 600, DOCUMENTS, truncate_prompt_tokens=-1)
    if name == "first_reranker":
        written_out = f"{QWEN_START}<Instruct>: {QWEN_INSTRUCTION}\n<Query>: {QUERY}\n"
        assert_close(
            llm.rerank(written_out, [f"<Document>: {DOCUMENTS[0]}{QWEN_END}"], use_activation=False), logits[:1]
        )


@pytest.mark.slow
def test_a_model_that_states_nothing_gives_its_last_state_normalized(tmp_path):
    ids = [[*retrievers.tokenizer().encode(text).ids, END] for text in DOCUMENTS]
    assert_close(start(tmp_path, "first_reranker").embed(ids), expected("qwen3")["documents"])


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(["headless", "every_mode_without_the_prompt", "reranker", "classifier"], 0))
def test_a_converted_checkpoint_keeps_its_pooling_and_a_model_with_no_head_writes_no_text(tmp_path, name):
    source = retrievers.write(tmp_path / "source", name)
    convert(Options(model=str(source)), str(tmp_path / "converted"), overwrite=False)
    llm = LLM(tmp_path / "converted", **OPTIONS)
    if name in EMBEDDERS:
        assert_embeds_as_expected(llm, name)
    else:
        assert_close(llm.rerank(QUERY, DOCUMENTS[:2], use_activation=False), expected(name)["scores"])
    for headless in (llm, LLM(source, **OPTIONS)) if name in ("headless", "classifier") else ():
        with pytest.raises(InvalidArgument, match="no head, so it writes no text"):
            headless.generate("a")


@pytest.mark.slow
def test_an_end_token_that_only_the_tokenizers_config_asks_for_is_added(tmp_path):
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": retrievers.END_OF_TEXT,
        "add_eos_token": True,
    }
    source = retrievers.write(
        tmp_path / "source", "first_reranker", EMBEDDERS["qwen3"] | {"tokenizer_config.json": settings}
    )
    convert(Options(model=str(source)), str(tmp_path / "converted"), overwrite=False)
    for folder in source, tmp_path / "converted":
        assert open_model(Options(model=str(folder))).pooler.added_tokens == ([], [END])


def test_an_empty_text_is_ranked_as_a_space_by_a_model_that_adds_no_token(tiny_llama, scripted_engine):
    llm = LLM(tiny_llama, load_format="dummy")
    assert llm._model.pooler.added_tokens == ([], [])
    assert llm.rerank("a", ["b", "", "a"]) == llm.rerank("a", ["b", " ", "a"])
    assert llm.rerank("", [" "]) == pytest.approx([1])


@pytest.mark.slow
def test_dimensions_cut_the_vector_before_it_is_normalized(llm):
    whole = np.array(expected("qwen3")["documents"])
    assert_close(
        llm.embed(DOCUMENTS, dimensions=5),
        whole[:, :5] / np.linalg.norm(whole[:, :5], axis=1, keepdims=True),
        atol=1e-3,
    )
    (raw,) = np.array(llm.embed(DOCUMENTS[0], normalize=False))
    assert np.linalg.norm(raw) > 2
    assert_close(raw / np.linalg.norm(raw), whole[0])
    assert llm.embed([]) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "params", "cause"),
    [
        ("a", {"dimensions": 33}, "at most this model's 32"),
        ("a", {"dimensions": 0}, "dimensions"),
        ("a", {"size": 3}, "unknown field size"),
        ("a", {"prompt_name": "passage"}, "no prompt named 'passage'; it has query, document"),
        ([5], {"prompt_name": "query"}, "prompt_name needs texts"),
        ("a", {"truncate_prompt_tokens": 1}, "at least 2"),
        (["a", "b" * 511], {}, r"prompts\[1\].*511 tokens.*has 512; set truncate_prompt_tokens"),
        ([[5], []], {}, "empty"),
        ([5, 9999], {}, "outside the vocabulary"),
        ([{"role": "user", "content": "a"}], {}, "must be a string or a list of token ids"),
    ],
)
def test_a_mistake_is_named(llm, inputs, params, cause):
    with pytest.raises(InvalidArgument, match=cause):
        llm.embed(inputs, **params)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    in_turn(
        [
            {},
            {"preemption": "swap", "swap_space": 0.01},
            {"speculative": "ngram"},
            {"tensor_parallel_size": 2},
            {"batching": "static"},
        ],
        0,
    ),
    ids=str,
)
def test_chunks_preemptions_and_neighbours_that_generate_change_no_mean(tmp_path, options):
    name = "every_mode_without_the_prompt"
    llm = start(tmp_path, name, max_num_batched_tokens=8, num_pages=8, **options)
    stepper, params = llm._stepper, SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, prompt_logprobs=0)
    (alone,) = llm.generate(QUERY * 3, params, progress=False)
    victim = stepper.open(
        llm._input_processor.process(PoolingInput((DOCUMENTS[1],), retrievers.PROMPTS["query"]), params, priority=1), ""
    )
    for _ in range(7):
        stepper._thread.submit(stepper._step).result()
    assert victim.unfinished
    (beside,) = llm.generate(QUERY * 3, params, progress=False)
    (chunk,) = stepper.read(victim)
    assert stepper.engine.scheduler.stats().preemptions or options.get("batching")
    assert_close(np.frombuffer(chunk.pooled, np.float32), expected(name)["documents"][1])
    assert beside.token_ids == alone.token_ids
    with llm._start_all(make_requests("other words", params, 0, "", "")):  # which is scored in the same steps
        assert_close(llm.embed(DOCUMENTS), expected(name)["documents"])


@pytest.mark.slow
@pytest.mark.rotating
def test_an_adapter_changes_its_own_requests_vectors_and_scores(tmp_path):
    base = retrievers.write(tmp_path / "base", "reranker")
    layers = adapters.write_adapter(tmp_path / "layers", base=base)
    random = np.random.RandomState(0)
    shapes = {"lora_A": (4, 32), "lora_B": (retrievers.CONFIG["vocab_size"], 4)}
    tensors = {
        f"base_model.model.lm_head.{part}.weight": random.randn(*shape).astype("f") for part, shape in shapes.items()
    }
    head = adapters.write_adapter(tmp_path / "head", tensors=tensors, target_modules=["lm_head"])
    llm = LLM(base, lora_modules=[f"layers={layers}", f"head={head}"], **OPTIONS)
    plain = llm.embed(DOCUMENTS[:2])
    merged = LLM(layers, **OPTIONS).embed(DOCUMENTS[:2])
    assert_close(llm.embed(DOCUMENTS[:2], adapter="layers"), merged)
    assert np.abs(np.subtract(plain, merged)).max() > 0.01

    pair = llm._input_processor.encode(PoolingInput((QUERY, DOCUMENTS[0]), "find it"))
    answers = [[*pair, word] for word in (retrievers.YES, retrievers.NO)]
    scored = llm.generate(answers, SamplingParams(max_tokens=1, prompt_logprobs=0), adapter="head", progress=False)
    yes, no = (output.prompt_logprobs[-1].logprob for output in scored)
    assert_close(llm.rerank(QUERY, DOCUMENTS[:1], adapter="head", use_activation=False), [yes - no])
    assert abs(yes - no - expected("reranker")["scores"][0]) > 0.1


def bert_config(**values):
    return {"sentence_bert_config.json": values}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": modules("Pooling", "Dense")}, "the module sentence_transformers.models.Dense"),
        ({"modules.json": [{"type": "custom.Transformer"}]}, "the module custom.Transformer"),
        ({"modules.json": modules("Normalize", "Pooling")}, "Transformer, Normalize, Pooling"),
        ({"modules.json": [*modules(), modules("Pooling")[1] | {"path": "../1_Pooling"}]}, "not the usual folder"),
        ({"modules.json": {}}, "cannot use modules.json"),
        ({"modules.json": modules("Dropout", "Pooling")}, "2_Pooling/config.json"),
        (embedder({"pooling_mode": "attention"}), "1_Pooling/config.json.*attention"),
        (embedder(LAST | {"layers": 2}), "unknown field layers"),
        (embedder(LAST, default_prompt_name="passage"), "default_prompt_name"),
        (embedder(LAST, similarity_fn_name="maxsim"), "similarity_fn_name"),
        ({"2_Normalize/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        (bert_config(do_lower_case=True), "do_lower_case"),
        (bert_config(query_length=32), "query_length"),
        (bert_config(config_args={"is_causal": False}), "config_args"),
        (bert_config(processing_kwargs={"text": {"padding": "max_length"}}), "processing_kwargs"),
        (RERANKERS["reranker"] | {"1_LogitScore/config.json": {"true_token_id": 9693}}, "outside the vocabulary"),
    ],
)
def test_what_a_folder_states_and_jaxserve_lacks_is_refused_by_name(tmp_path, files, cause):
    with pytest.raises(InvalidArgument, match=cause):
        open_model(Options(model=str(retrievers.write(tmp_path, "qwen3", files))))


def test_a_text_longer_than_the_folder_allows_is_refused_unless_it_may_be_cut(tmp_path, scripted_engine):
    llm = LLM(retrievers.write(tmp_path, "qwen3", bert_config(max_seq_length=6, do_lower_case=False)))
    with pytest.raises(InvalidArgument, match=r"6 tokens \(as the model's folder states"):
        llm.embed("abcdef")
    assert llm.embed("abcdef", truncate_prompt_tokens=-1) == llm.embed("abcde") != llm.embed("abcdf")
