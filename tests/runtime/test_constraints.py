"""Constrained output from a tiny random model, which keeps to no form by itself."""

import json
import re
import threading
from dataclasses import replace

import jsonschema
import pytest

from jaxserve import LLM, Chat, InvalidArgument, SamplingParams
from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.outputs import collect
from jaxserve.engine import grammar_masks
from jaxserve.text import grammar_check
from jaxserve.text.grammar import describe_grammar
from jaxserve.utils import limits
from scripts.bench.schemas import varied_schemas
from tests import chats, tiny
from tests.chats import HELLO, TEMPLATES, TOOLS, WEATHER
from tests.marks import in_turn
from tests.server.helpers import eventually

PARAMS = SamplingParams(seed=1, max_tokens=110)
SCHEMA = WEATHER["function"]["parameters"]
FREE = replace(PARAMS, ignore_eos=True, max_tokens=30)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, **tiny.OPTIONS)


def ask(llm, prompt="a", **values):
    return llm.generate([prompt], replace(PARAMS, **values), progress=False)[0]


@pytest.mark.slow
def test_every_completed_output_matches_its_schema(llm):
    schemas = varied_schemas(20)
    outputs = llm.generate(["a"] * len(schemas), [replace(PARAMS, json_schema=one) for one in schemas], progress=False)
    completed = [(output, one) for output, one in zip(outputs, schemas, strict=True) if output.finish_reason == "stop"]
    assert len(completed) >= 10
    for output, schema in completed:
        jsonschema.validate(json.loads(output.text), schema)
        assert not re.search(r"\s\s|\n", re.sub(r'"(\\.|[^"])*"', "", output.text))


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        ({"regex": r"[0-9]{3}/é+\.", "logit_bias": {16: 3}}, r"[0-9]{3}/é+\."),
        ({"grammar": 'start: "(" WORD ")"\nWORD: "yes" | "no"'}, r"\((yes|no)\)"),
        ({"grammar": 'root ::= "x" [a-c] "y"'}, "x[a-c]y"),
        ({"regex": "ab", "ignore_eos": True, "min_tokens": 9, "temperature": 0, "n": 3}, "ab"),
    ],
)
def test_output_follows_a_regex_or_a_grammar_and_then_ends(llm, values, pattern):
    for sample in ask(llm, **values).samples:
        assert re.fullmatch(pattern, sample.text) and sample.finish_reason == "stop"


def test_masks_land_on_their_own_rows_through_a_preemption(llm):
    each = [
        replace(PARAMS, regex=regex, max_tokens=60) if regex else FREE for regex in ("[a-f]{40}", "", "[0-9]{30}", "")
    ]
    alone = [llm.generate([tiny.PROMPT], params, progress=False)[0].token_ids for params in each]
    victim = llm.stream(tiny.PROMPT, each[0], priority=1)
    chunks, before = [next(victim) for _ in range(5)], llm._stepper.engine.scheduler.stats().preemptions
    assert [output.token_ids for output in llm.generate([tiny.PROMPT] * 4, each, progress=False)] == alone
    assert collect([*chunks, *victim]).token_ids == alone[0]
    assert llm._stepper.engine.scheduler.stats().preemptions > before


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


CHAIN = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(30000)) + 'r30000: "b"'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be used.*uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": nested(65)}, "nested more than 64 deep"),
        ({"json_schema": {"description": "é" * 2**19}}, "larger than 1048576 bytes"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": ""}, "regex is empty"),
        ({"regex": "a", "grammar": "b"}, "cannot be combined"),
        ({"grammar": "start: missing"}, "grammar cannot be used.*missing"),
        ({"grammar": "start: <|no such token|>"}, "grammar cannot be"),
        ({"grammar": "start: <[9999]>"}, "grammar cannot be followed"),
        ({"grammar": CHAIN}, "too deeply nested"),
    ],
)
def test_a_bad_grammar_fails_its_own_request_alone(llm, values, cause):
    other = llm.stream("b", FREE)
    first = next(other)
    with pytest.raises(InvalidArgument, match=cause):
        ask(llm, **values)
    assert len(collect([first, *other]).token_ids) == FREE.max_tokens


def test_a_grammar_that_is_slow_to_compile_or_to_follow_is_ended(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InvalidArgument, match=r"over 0\.001 s to compile"):
        patch.setattr(limits, "GRAMMAR_SECONDS", 0.001)
        ask(llm, json_schema={"enum": [f"word {number}" for number in range(20_000)]})
    monkeypatch.setattr(limits, "MASK_SECONDS", -0.1)
    with pytest.raises(InvalidArgument, match="ms a token"):
        ask(llm, regex="a{50}")
    assert llm._stepper.engine.scheduler.stats().pages_used == 0


def test_others_run_while_a_grammar_compiles(llm, monkeypatch):
    go, compile = threading.Event(), grammar_masks._compile
    monkeypatch.setattr(grammar_masks, "_compile", lambda *given: go.wait(60) and compile(*given))
    call = llm._stepper.open(llm._input_processor.process([5], replace(PARAMS, regex="late")).wait_for_grammar(), "")
    assert len(llm.generate("b", FREE, progress=False)[0].token_ids) == FREE.max_tokens and not call.unread
    go.set()
    assert collect(llm._stepper.read(call)).text == "late"


@pytest.mark.slow
@pytest.mark.parametrize("family", in_turn(TEMPLATES, list(TEMPLATES).index("qwen")))
def test_forced_calls_match_their_schemas_in_every_format(tmp_path, family):
    options = tiny.OPTIONS | {"max_num_seqs": 1, "num_pages": 128, "chat_template": TEMPLATES[family]}
    llm, bias = LLM(chats.write_model(tmp_path), **options), {chats.marked_tokenizer().token_to_id("</think>"): 3}
    named = ask(llm, Chat(HELLO, tools=TOOLS, tool_choice=WEATHER), max_tokens=900, logit_bias=bias)
    assert ([call.name for call in named.tool_calls], named.text) == (["weather"], "")
    assert bool(named.reasoning) or family != "qwen3_5"
    more = {chats.marked_tokenizer().token_to_id(","): 2}
    required = ask(
        llm, Chat(HELLO, tools=TOOLS, tool_choice="required"), max_tokens=900, logit_bias=bias | more, min_tokens=150
    )
    assert len(required.tool_calls) > 1 and (required.text, required.finish_reason) == ("", "stop")
    for call in named.tool_calls + required.tool_calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "weather" else {"const": {}})
    strict = Chat(HELLO, tools=[{"function": WEATHER["function"] | {"strict": True}}], parallel_tool_calls=False)
    eager = {
        id: 7 if family == "llama" else 4
        for word in ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>")
        for id in chats.marked_tokenizer().encode(word).ids
    }
    samples = ask(llm, strict, max_tokens=300, logit_bias=bias | eager | {tiny.END: 3}, n=8).samples
    assert any(sample.text for sample in samples) and any(sample.tool_calls for sample in samples)
    for call in (call for sample in samples if sample.finish_reason == "stop" for call in sample.tool_calls):
        jsonschema.validate(json.loads(call.arguments), SCHEMA)
    answer = ask(llm, Chat(HELLO), max_tokens=900, logit_bias=bias, json_schema=SCHEMA)
    jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_requests_with_one_grammar_share_its_check_and_its_refusal():
    shared = grammar_check.GrammarChecker()
    with shared.join("[") as first, shared.join("[") as second, shared.join("{") as other:
        assert first is second is not other and isinstance(first.result(), InvalidArgument)
    with shared.join("[") as later:
        assert later is first


def test_a_busy_machine_does_not_blame_the_grammar(monkeypatch):
    monkeypatch.setattr(grammar_check, "PATIENCE_SECONDS", 0.001)
    with grammar_check.GrammarChecker().join(describe_grammar(SamplingParams(regex="a"), None)) as future:
        assert future.result().code == "UNAVAILABLE"


def test_the_engine_compiles_a_quick_grammar_beside_slow_ones_and_drops_those_whose_callers_left(monkeypatch):
    go, begun = threading.Event(), []

    def compile(tokenizer, text):
        begun.append(text)
        return text == "quick" or go.wait(60)

    def spec(id, text):
        return RequestSpec(id, [1], 9, Sampling(grammar=text, slow_grammar=text != "quick"))

    monkeypatch.setattr(grammar_masks, "_compile", compile)
    engine = grammar_masks.GrammarMasks()
    for id, text in enumerate([*map(str, range(10)), "9", "quick"]):
        engine.compile(spec(id, text))
    assert [ready.id for ready in eventually(engine.take_compiled)] == [11]
    eventually(lambda: len(begun) == 3)
    for id in range(10):
        engine.forget(id)
    go.set()
    assert [ready.id for ready in eventually(engine.take_compiled)] == [10]
    assert sorted(begun) == ["0", "1", "9", "quick"]
