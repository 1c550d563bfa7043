"""Drafts change no output. Most tests have a model draft for itself, or for a copy that is a little different."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.core.outputs import collect
from jaxserve.runtime.compile.program_cache import compilations
from tests import families, tiny
from tests.marks import in_ci

pytestmark = pytest.mark.slow

OPTIONS = tiny.OPTIONS | {"max_num_seqs": 2, "page_size": 4, "num_pages": 40, "num_speculative_tokens": 3}
GREEDY = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=2)
PROMPTS = tiny.PROMPT[:20], tiny.PROMPT[20:27]
FEW = dict.fromkeys((70, 71), 12)  # so that an output repeats itself
SCHEMA = {"type": "array", "items": {"enum": ["abcabc", "abcabd"]}, "minItems": 3, "maxItems": 4}
CASES = {
    "greedy": replace(GREEDY, logit_bias=FEW),
    "sampled": replace(GREEDY, temperature=0.8, top_p=0.95, seed=5, logit_bias=FEW),
    "penalties": replace(GREEDY, logit_bias=FEW, frequency_penalty=0.3, presence_penalty=0.5, repetition_penalty=1.1),
    "argmax alone": replace(GREEDY, logprobs=None),
    "to the end of the context": replace(GREEDY, max_tokens=None, logit_bias=FEW, prompt_logprobs=0),
    "grammar": replace(GREEDY, temperature=1, seed=1, max_tokens=60, json_schema=SCHEMA),
    "grammar that cannot roll back": replace(
        GREEDY, logit_bias=FEW, grammar='start: a "!"\na[max_tokens=30]: /[d-e]+/'
    ),
}


class Watched:
    """An `LLM` whose steps are kept."""

    def __init__(self, model, **options):
        self.llm, self.steps = LLM(model, **OPTIONS | options), []
        self.engine = self.llm._stepper.engine
        step = self.engine.step

        def kept():
            self.steps += filter(None, [(report := step()).step])
            return report

        self.engine.step = kept

    def ask(self, prompts, params, **labels):
        self.steps.clear()
        before = compilations()
        outputs = self.llm.generate(prompts, params, progress=False, **labels)
        assert compilations() == before
        return outputs

    @property
    def counts(self):
        return sum(step.accepted for step in self.steps), sum(step.work.drafts for step in self.steps)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return Watched(tiny_llama, num_speculative_tokens=7)


@pytest.fixture(scope="module")
def cousin(tmp_path_factory):
    random = np.random.default_rng(0)
    weights = {name: (w + random.normal(0, 0.01, w.shape)).astype("f") for name, w in tiny.make_weights().items()}
    return tiny.write_model(tmp_path_factory.mktemp("cousin"), weights=weights)


@pytest.fixture(scope="module", params=["ngram", "model"])
def drafted(request, tiny_llama, cousin):
    return Watched(tiny_llama, speculative="ngram" if request.param == "ngram" else str(cousin), preemption="swap")


def assert_same(outputs, expected):
    for got, wanted in zip(outputs, expected, strict=True):
        assert (got.token_ids, got.text, got.finish_reason) == (wanted.token_ids, wanted.text, wanted.finish_reason)
        for name in "logprobs", "prompt_logprobs":
            ours, theirs = ([one.logprob or 0 for one in getattr(output, name)] for output in (got, wanted))
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_output_is_the_plain_output_cold_and_from_the_cache(plain, drafted, eager, case):
    expected = plain.ask(PROMPTS, CASES[case])
    for _ in range(2):
        assert_same(drafted.ask(PROMPTS, CASES[case], cache_salt=case), expected)
        accepted, tried = drafted.counts
        # A random model seldom repeats itself unasked, and as a draft model it knows no grammar.
        luckless = "grammar" if drafted.engine.ready.shapes.draft_cost else "argmax alone"
        assert accepted < tried and (accepted > 0 or case == luckless)


def test_a_stop_inside_an_accepted_run_ends_it_there(plain, tiny_llama, eager):
    itself = Watched(tiny_llama, speculative=str(tiny_llama), preemption="swap")
    params = replace(GREEDY, max_tokens=12, logit_bias=dict.fromkeys(range(67, 93), 20))  # letters
    (whole,) = plain.ask([PROMPTS[1]], params)
    for stop in *({"stop_token_ids": [id]} for id in whole.token_ids), *({"stop": letter} for letter in whole.text):
        assert_same(itself.ask([PROMPTS[1]], replace(params, **stop)), plain.ask([PROMPTS[1]], replace(params, **stop)))

    # With the target's weights and noise a draft model is never wrong, also after a prefix hit or a swap.
    sampled = SamplingParams(max_tokens=100, seed=3, ignore_eos=True)
    for _ in range(2):
        itself.ask(PROMPTS, sampled)
        assert itself.counts[0] == itself.counts[1] > 100
    assert itself.engine.scheduler.stats().pages_swapped_in


@pytest.mark.parametrize("case", ["sampled", "grammar"])
def test_preemption_changes_nothing(plain, drafted, eager, case):
    before = drafted.engine.scheduler.stats().preemptions
    stream = drafted.llm.stream(PROMPTS[0], CASES[case], priority=1)
    chunks = [next(stream) for _ in range(4)]
    drafted.ask(PROMPTS, GREEDY)
    assert_same([collect([*chunks, *stream])], plain.ask([PROMPTS[0]], CASES[case]))
    assert drafted.engine.scheduler.stats().preemptions > before


def test_a_step_mixes_a_prompt_chunk_with_drafts(drafted, eager):
    drafted.ask([PROMPTS[1], tiny.PROMPT[:19]], CASES["greedy"], cache_salt="mixed")
    assert any(step.work.drafts and "p" in step.slots for step in drafted.steps)


@pytest.mark.parametrize(
    ("family", "options"),
    in_ci(
        [
            ("qwen3_5_moe", {"tensor_parallel_size": 2, "preemption": "swap", "num_pages": 24}),
            ("gemma3", {"num_pages": 96}),
            ("mistral3", {"batching": "static", "async_scheduling": False, "num_pages": 96}),
        ],
        rotating=range(3),
    ),
)
def test_recurrent_state_and_windows_follow_the_accepted_drafts_alone(family, options, eager, monkeypatch, tiny_llama):
    """The draft model runs, and then its drafts are replaced by the expected tokens, with every fifth one wrong."""
    watched, expected = (
        Watched(families.FOLDER / family, speculative=str(tiny_llama), **options),
        families.expected(family),
    )
    answers = {prompt[-1]: prompt + own["tokens"] for prompt, own in zip(families.PROMPTS, expected, strict=True)}
    runner = watched.engine._executor
    real = runner._proposer.propose

    def propose(slots, plan, target):
        slots, _ = real(slots, plan, target)
        tokens, made = np.array(slots.tokens), []
        for row in plan.rows:
            places = range(first := int(np.array(slots.cursor)[row.slot]) + 1, first + row.lookahead)
            made.append([answers[row.spec.prompt[-1]][at] ^ (at % 5 == 0) for at in places])
            tokens[row.slot, places] = made[-1]
        return slots._replace(tokens=tokens), lambda: made

    monkeypatch.setattr(runner._proposer, "propose", propose)
    for _ in "cold", "from the cache":
        for output, own in zip(watched.ask(families.PROMPTS, GREEDY), expected, strict=True):
            assert output.token_ids == own["tokens"]
            np.testing.assert_allclose([one.logprob for one in output.logprobs], own["logprobs"], atol=2e-3, rtol=0)
        assert 30 < watched.counts[0] < watched.counts[1]
    assert watched.engine.scheduler.stats().preemptions or "preemption" not in options


@pytest.mark.thorough
def test_a_mixture_of_experts_that_drafts_for_itself_is_never_wrong(eager):
    itself = Watched(folder := families.FOLDER / "mixtral", speculative=str(folder), max_num_seqs=1)
    itself.ask([PROMPTS[1]], GREEDY)
    assert itself.counts[0] == itself.counts[1] > 20


def test_a_draft_model_that_cannot_work_is_refused_at_start(tiny_llama, tmp_path):
    smaller = tiny.write_model(tmp_path / "smaller", tiny.LLAMA | {"vocab_size": 200})
    other = tiny.write_model(tmp_path / "other")
    stored = json.loads((other / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(stored))
    for draft, cause in (
        (smaller, "another vocabulary than the model: 200 tokens, not 259"),
        (other, "its token 67 is 'b', not 'a'"),
        (families.FOLDER / "qwen3_5", "has recurrent layers"),
        (tmp_path / "absent", "--speculative must be ngram, mtp, an EAGLE-3 head or a model"),
    ):
        with pytest.raises(InvalidArgument, match=cause):
            LLM(tiny_llama, speculative=str(draft))
    one_head = tiny.write_model(tmp_path / "one", tiny.LLAMA | {"num_attention_heads": 1, "num_key_value_heads": 1})
    with pytest.raises(InvalidArgument, match="cannot be split over the target's 2 devices"):
        LLM(tiny_llama, speculative=str(one_head), tensor_parallel_size=2)
