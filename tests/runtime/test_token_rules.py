"""`bad_words`, `allowed_token_ids` and `thinking_token_budget`, on a tiny random model that never closes a thought."""

import re
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from jaxserve import LLM, Chat, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.core.outputs import collect
from jaxserve.core.plan import Result, Row
from jaxserve.core.shapes import Shapes
from jaxserve.engine.grammar_masks import GrammarMasks
from jaxserve.engine.token_rules import TokenRules
from jaxserve.processing.input_processor import InputProcessor
from jaxserve.processing.served_model import open_model
from tests import native_formats, tiny
from tests.chats import HELLO, TOOLS
from tests.marks import in_turn
from tests.native_formats import ANALYSIS, FINAL, NEXT_MESSAGE

PARAMS = SamplingParams(seed=1, max_tokens=40)
TOKENIZER = native_formats.tokenizer()
CONFIG = tiny.LLAMA | {"vocab_size": TOKENIZER.get_vocab_size(), "max_position_embeddings": 2048}
THINKING = Chat(HELLO, chat_template_kwargs={"enable_thinking": True})


def ids(text):
    return TOKENIZER.encode(text).ids


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("thinker"), CONFIG, tokenizer=TOKENIZER)


def start(folder, **options):
    return LLM(folder, **tiny.OPTIONS | {"chat_template": native_formats.TEMPLATES["glm47"]} | options)


@pytest.fixture(scope="module")
def llm(folder):
    return start(folder, num_pages=12)


def ask(llm, prompt="a", **values):
    return llm.generate([prompt], replace(PARAMS, **values), progress=False)[0]


def test_only_allowed_tokens_are_drawn_and_the_likeliest_of_them_is_the_greedy_one(llm):
    assert set(ask(llm, allowed_token_ids=np.array(ids("xyz")), temperature=5).text) == set("xyz")
    ranked = [one.token_id for one in ask(llm, max_tokens=1, logprobs=20).logprobs[0].top]
    assert ask(llm, max_tokens=1, temperature=0, allowed_token_ids=ranked[:6:-1]).token_ids == [ranked[7]]


def test_a_bad_word_loses_only_its_last_token_and_only_in_the_output(llm):
    few = {"allowed_token_ids": ids("abc"), "temperature": 5, "max_tokens": 100}
    assert all(word in ask(llm, **few).text for word in ("ab", "cca"))
    text = ask(llm, bad_words=["ab", " cca"], **few).text
    assert "ab" not in text and "cca" not in text and all(word in text for word in ("ac", "cb", "cc"))
    assert set(ask(llm, bad_words=["b"], **few).text) == set("ac")
    assert ask(llm, "a", bad_words=["ab"], logit_bias={ids("b")[0]: 100}, max_tokens=1).text == "b"


def test_the_rules_narrow_a_grammar_which_may_still_end(llm):
    output = ask(llm, regex="[a-z]{30}", allowed_token_ids=ids("ab1"), bad_words=["aa"])
    assert re.fullmatch("[ab]{30}", output.text) and "aa" not in output.text and output.finish_reason == "stop"


@pytest.mark.parametrize(
    "values", [{"regex": "abc", "bad_words": ["bc"]}, {"allowed_token_ids": ids("a"), "bad_words": ["aaa"]}]
)
def test_a_request_with_no_token_left_fails_alone(llm, values):
    other = llm.stream("b", replace(PARAMS, ignore_eos=True))
    first = next(other)
    with pytest.raises(InvalidArgument, match="allow no token"):
        ask(llm, **values)
    assert len(collect([first, *other]).token_ids) == PARAMS.max_tokens
    assert not llm._stepper.engine._rules._states


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids is empty"),
        ({"allowed_token_ids": [5, True, 6]}, "each of allowed_token_ids must be a whole number"),
        ({"allowed_token_ids": [5, -1, 6]}, "each of allowed_token_ids must be"),
        ({"allowed_token_ids": [9999]}, "outside the vocabulary"),
        ({"allowed_token_ids": ids("a"), "bad_words": ["a"]}, "rules out every token"),
        ({"bad_words": [""]}, "no empty word"),
        ({"bad_words": ["a" * 8193]}, "at most 8192 characters"),
        ({"bad_words": ["a"] * 513}, "the limit is 512"),
        ({"thinking_token_budget": -2}, "thinking_token_budget must be"),
    ],
)
def test_bad_values_are_named(llm, values, cause):
    with pytest.raises(InvalidArgument, match=cause):
        ask(llm, **values)


@pytest.mark.parametrize("budget", [0, 7])
def test_a_thought_is_closed_at_its_budget_whatever_is_allowed(llm, budget):
    letters = {"allowed_token_ids": ids("xyz"), "max_tokens": 12}
    assert len(ask(llm, THINKING, thinking_token_budget=-1, **letters).reasoning) == 12
    output = ask(llm, THINKING, thinking_token_budget=budget, **letters)
    assert (len(output.reasoning), len(output.text)) == (budget, 11 - budget)
    assert ask(llm, "<think>", thinking_token_budget=budget, **letters).token_ids[budget:][:1] == ids("</think>")


def test_a_grammar_takes_over_after_the_forced_end_of_a_thought(llm):
    lead_byte = {ids("é")[0]: 100}  # so that the budget ends in the middle of a character
    output = ask(llm, THINKING, thinking_token_budget=5, regex="[0-9]{3}", logit_bias=lead_byte)
    assert output.token_ids[6:7] == ids("</think>") and "\ufffd" not in output.reasoning
    assert re.fullmatch("[0-9]{3}", output.text) and output.finish_reason == "stop"


RULED = replace(PARAMS, allowed_token_ids=ids("ab"), bad_words=["aaa", "bab"], thinking_token_budget=17, max_tokens=60)


def test_preemption_changes_no_token(llm):
    prompts = [[first, *tiny.PROMPT[:30], *ids("<think>")] for first in range(4)]
    alone = [llm.generate([prompt], RULED, progress=False)[0].token_ids for prompt in prompts]
    before = llm._stepper.engine.scheduler.stats().preemptions
    assert [output.token_ids for output in llm.generate(prompts, RULED, progress=False)] == alone
    assert llm._stepper.engine.scheduler.stats().preemptions > before


def test_a_request_that_is_submitted_again_goes_on_where_it_was(llm):
    request = llm._input_processor.process("<think>", RULED)
    whole = llm.generate("<think>", RULED, progress=False)[0].token_ids
    for cut in 5, 17, 18, 30:
        resumed = request._replace(spec=structs.replace(request.spec, output=whole[:cut]))
        assert collect(llm._stepper.read(llm._stepper.open(resumed, ""))).token_ids == whole[cut:]


@pytest.mark.slow
def test_drafts_change_no_token_and_meet_no_dead_end_that_the_output_avoids(llm, folder):
    drafting = start(folder, speculative="ngram", num_pages=12)
    greedy = replace(RULED, temperature=0)
    trap = replace(greedy, bad_words=["aab", "aaa"], logit_bias={ids("b")[0]: 100})  # the prompt suggests `aa`
    cases = [("<think>", RULED), ("<think>", greedy), ("abbaabba<think>", greedy), ("bbbbbaabbb", trap)]
    cases.append(("<think>", replace(greedy, thinking_token_budget=-1, regex="[a-c]{40}")))
    for prompt, params in cases:
        expected, found = (one.generate(prompt, params, progress=False)[0].token_ids for one in (llm, drafting))
        assert found == expected
    steps = drafting._stepper.engine.scheduler.stats().steps
    assert steps < 0.8 * 60 * len(cases)
    with pytest.raises(InvalidArgument, match="allow no token"):
        ask(drafting, "aaaaaaaa", allowed_token_ids=ids("a"), bad_words=["a" * 9])


def follow(folder, family, chat, budget, wanted):
    """Returns what a model writes that tries to write each of `wanted`, and else takes the last token allowed."""
    model = open_model(Options(model=str(folder), chat_template=native_formats.TEMPLATES[family]))
    shapes = Shapes(context=2048, slots=1, max_num_batched_tokens=8, page_size=16, pages=128)
    spec = InputProcessor(model, shapes).process(chat, SamplingParams(thinking_token_budget=budget)).spec
    grammars = GrammarMasks(model.start)
    rules = TokenRules(grammars.words, grammars.spell)
    rules.add(spec)
    rows, written, wanted = [Row(0, spec, 0, 1, 0, True, (), range(0))], [], ids(wanted)
    while wanted:
        masks = rules.narrow(rows, None, 1)
        allowed = wanted if masks is None else np.unpackbits(masks.view(np.uint8), bitorder="little").nonzero()[0]
        written.append(wanted.pop(0) if wanted[0] in allowed else int(allowed[-1]))
        rules.advance(rows, [Result(0, written[-1:], [], [], True)], [])
    return TOKENIZER.decode(written, skip_special_tokens=False)


COMMENTARY = f"{NEXT_MESSAGE}<|channel|>commentary"
THOUGHTS = [
    ("openai", THINKING, f"{ANALYSIS}123456", f"{ANALYSIS}123{NEXT_MESSAGE}{FINAL}456"),
    ("gemma4", THINKING, "<|channel>thought\n123456", "<|channel>thought\n12<channel|>3456"),
    ("glm45", THINKING, "\n<think>123456", "\n<think>123</think>456"),
    ("deepseek_v3", THINKING, "123456", "123</think>456"),
    ("deepseek_v31", Chat(HELLO), "123456", "123456"),
    ("kimi_k2", THINKING, "Write <think> and go on", "Write <think> and go on"),
    ("kimi_k2", THINKING, "<think>1</think>2<think>3456", "<think>1</think>2<think>3456"),
    # Harmony's thoughts share one budget, and a model with tools may go on to a call.
    (
        "openai",
        THINKING,
        f"{ANALYSIS}12{NEXT_MESSAGE}{ANALYSIS}3456",
        f"{ANALYSIS}12{NEXT_MESSAGE}{ANALYSIS}3{NEXT_MESSAGE}{FINAL}456",
    ),
    ("openai", Chat(HELLO, tools=TOOLS), f"{ANALYSIS}123{COMMENTARY} to", f"{ANALYSIS}123{COMMENTARY} to"),
]


@pytest.mark.parametrize(("family", "chat", "wanted", "written"), THOUGHTS, ids=range(len(THOUGHTS)))
def test_each_format_closes_its_thought_in_its_own_way(folder, family, chat, wanted, written):
    assert follow(folder, family, chat, 3, wanted) == written


@pytest.mark.slow
@pytest.mark.parametrize("choice", in_turn(["required", "none"], 0))
def test_harmony_goes_from_its_budget_to_what_the_grammar_demands(folder, choice):
    llm = start(folder, chat_template=native_formats.TEMPLATES["openai"], num_pages=128)
    opening = dict.fromkeys(ids("<|channel|>a"), 30)
    chat = Chat(HELLO, tools=TOOLS[1:], tool_choice=choice)
    output = ask(llm, chat, thinking_token_budget=4, regex="[0-9]+", logit_bias=opening, max_tokens=150)
    assert output.reasoning == "aaaa"
    assert output.tool_calls if choice == "required" else output.text.isdigit()
