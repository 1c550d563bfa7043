"""The formats of gpt-oss, Gemma 4, DeepSeek, Kimi and GLM: how each is found, read, replayed and ended."""

import json
import random

import jsonschema
import pytest

from jaxserve import LLM, Chat, Chunk, InvalidArgument, SamplingParams
from jaxserve.core.outputs import FinishReason, join
from jaxserve.text.reply_parser import ReplyParser, reply_form
from jaxserve.text.scanner import Scanner
from jaxserve.text.tokenizer import Encoding, Tokenizer
from jaxserve.text.tool_formats import QWEN, TOOL_CALL_PARSERS, find_tool_format
from tests import native_formats as native
from tests import tiny
from tests.chats import CALLS, HELLO, TOOLS
from tests.native_formats import ANALYSIS, FINAL, NEXT_MESSAGE, TEMPLATES, THOUGHTS, WRITERS
from tests.scripted import script

VOCABULARY = native.tokenizer()
OSLO = [("weather", {"city": "Oslo"})]
TO_WEATHER = "<|channel|>commentary to=functions.weather"
GLM_CITY = "<tool_call>weather<arg_key>city</arg_key><arg_value>"
GEMMA_CALL = "<|tool_call>call:weather"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = tiny.LLAMA | {"vocab_size": VOCABULARY.get_vocab_size(), "max_position_embeddings": 2048}
    return tiny.write_model(tmp_path_factory.mktemp("model"), config, tokenizer=VOCABULARY)


def read_pieces(parser, pieces, reason=FinishReason.STOP, prompt_end="<|start|>assistant", constrained=False):
    tool_format = find_tool_format(TEMPLATES[parser], VOCABULARY.get_vocab())
    reader = ReplyParser(reply_form(Chat(HELLO, tools=TOOLS), tool_format, prompt_end), constrained)
    whole = join([*(reader.split(Chunk(text=piece)) for piece in pieces), reader.split(Chunk(finish_reason=reason))])
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]


def read(parser, reply, **settings):
    thought, text, calls = read_pieces(parser, [reply], **settings)
    assert read_pieces(parser, reply, **settings) == (thought, text, calls)
    return thought, text, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("parser", TEMPLATES)
def test_the_template_shows_the_format_that_the_flag_names(parser):
    found = find_tool_format(TEMPLATES[parser], VOCABULARY.get_vocab())
    assert (found.calls,) == TOOL_CALL_PARSERS[parser]
    thinking = {"openai": "openai_gptoss", "deepseek_v31": "deepseek_v3"}.get(parser, parser)
    assert found.think == find_tool_format("", {}, parser, thinking).think


def test_a_model_distilled_from_deepseek_has_its_template_but_not_its_calls():
    assert find_tool_format(TEMPLATES["deepseek_v3"], {"</think>": 1}).calls == QWEN


@pytest.mark.parametrize("flags", [("openai", "qwen3"), ("hermes", "openai_gptoss")])
def test_harmony_cannot_be_mixed_with_another_format(flags):
    with pytest.raises(InvalidArgument, match="go only with each other"):
        find_tool_format("", {}, *flags)


@pytest.mark.parametrize(
    ("parser", "end"),
    [
        ("openai", "<|call|>"),
        ("gemma4", "<|tool_response>"),
        ("deepseek_v3", "</s>"),
        ("deepseek_v31", "</s>"),
        ("kimi_k2", "<|im_end|>"),
        ("glm45", "<|observation|>"),
        ("glm47", "<|observation|>"),
    ],
)
def test_a_reply_of_tokens_is_read_and_ends_at_the_formats_own_token(folder, scripted_engine, tmp_path, parser, end):
    llm = LLM(folder, load_format="dummy", chat_template=TEMPLATES[parser])
    (tmp_path / "reply").write_text(
        json.dumps(VOCABULARY.encode(f"{THOUGHTS[parser]}{WRITERS[parser](CALLS)}{end}On").ids)
    )
    chat = Chat(HELLO, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
    (output,) = llm.generate(chat, SamplingParams(), cache_salt=script(force=str(tmp_path / "reply")))
    assert (output.reasoning, output.text, output.token_ids[-1]) == ("Hm.", "", VOCABULARY.token_to_id(end))
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == CALLS


@pytest.mark.slow
@pytest.mark.parametrize(
    "parser", ["gemma4", *(pytest.param(one, marks=pytest.mark.rotating) for one in ("openai", "glm47"))]
)
def test_a_model_with_random_weights_is_forced_to_a_sound_call(folder, parser):
    llm = LLM(folder, chat_template=TEMPLATES[parser], max_num_seqs=1, max_num_batched_tokens=16)
    # The bias makes it close its thoughts and its strings.
    closers = "<|end|>", "</think>", "<channel|>", native.GEMMA_QUOTE, "</arg_value>", "<|call|>", " "
    bias = {VOCABULARY.encode(word).ids[0]: 4 for word in closers}
    chat = Chat(HELLO, tools=TOOLS, tool_choice=TOOLS[0])
    for output in llm.generate(chat, SamplingParams(seed=0, max_tokens=1000, logit_bias=bias)):
        (call,) = output.tool_calls
        assert (output.finish_reason, output.text, call.name) == ("stop", "", "weather")
        jsonschema.validate(json.loads(call.arguments), TOOLS[0]["function"]["parameters"])


@pytest.mark.parametrize(
    ("parser", "reply", "expected"),
    [
        ("openai", "No header.", ("", "No header.", [])),
        ("openai", f"{ANALYSIS}a{NEXT_MESSAGE}{ANALYSIS}b{NEXT_MESSAGE}{FINAL} c", ("a\nb", " c", [])),
        ("openai", f"{FINAL}Write <|end|> or {ANALYSIS}.", ("", f"Write <|end|> or {ANALYSIS}.", [])),
        ("openai", '<|channel|>analysis to=functions.weather code<|message|>{"city": "Oslo"}}', ("", "", OSLO)),
        ("openai", f'{TO_WEATHER}<|channel|>commentary<|message|>{{"city": "Oslo"', ("", "", OSLO)),
        ("openai", f'{TO_WEATHER} json{{"city": "Oslo"}}', ("", "", OSLO)),
        ("openai", "<|channel|>commentary to=functions.clock<|message|>", ("", "", [("clock", {})])),
        ("openai", f"{TO_WEATHER}<|message|>Oslo", ("", "", [("weather", {"invalid_json": "Oslo"})])),
        ("openai", f"{TO_WEATHER}2<|message|>{{}}", ("", f"{TO_WEATHER}2<|message|>{{}}", [])),
        ("openai", " to=python<|channel|>analysis<|message|>1", ("to=python<|channel|>analysis<|message|>1", "", [])),
        ("gemma4", "<|channel>thought\n<channel|>Hi", ("", "Hi", [])),
        ("gemma4", f'{GEMMA_CALL}{{"city": "Oslo"}}<tool_call|>', ("", "", OSLO)),
        ("gemma4", f'{GEMMA_CALL}{{city: <|"|>Oslo<|"|>, days: None', ("", "", OSLO)),
        ("gemma4", f'{GEMMA_CALL}{{days:<|"|>3<|"|>}}', ("", "", [("weather", {"days": 3})])),
        ("gemma4", f'{GEMMA_CALL}{{city:<|"|>\\n<|"|>a<|"|>}}', ("", "", [("weather", {"city": '\\n<|"|>a'})])),
        ("gemma4", f"{GEMMA_CALL}2{{}}<tool_call|>", ("", f"{GEMMA_CALL}2{{}}<tool_call|>", [])),
        ("glm47", f"{GLM_CITY}Oslo</tool_call>", ("", "", OSLO)),
        ("glm47", f"{GLM_CITY}12</arg_value>", ("", "", [("weather", {"city": "12"})])),
        ("glm47", '<tool_call>weather{"city": "Oslo"}</tool_call>', ("", "", OSLO)),
        ("glm47", "<tool_call>weather is a tool.", ("", "<tool_call>weather is a tool.", [])),
        ("kimi_k2", f"<think>Hm.{WRITERS['kimi_k2'](OSLO)}", ("Hm.", "", OSLO)),
        ("deepseek_v3", WRITERS["deepseek_v3"](OSLO).replace("}", ""), ("", "", OSLO)),
        ("deepseek_v3", WRITERS["deepseek_v31"](OSLO), ("", "", OSLO)),
    ],
)
def test_replies_that_stray_from_the_usual_form(parser, reply, expected):
    assert read(parser, reply) == expected


def test_a_reply_in_channels_that_is_cut_off_shows_no_header():
    reply = f"{ANALYSIS}Hm.{NEXT_MESSAGE}{TO_WEATHER} <|constrain|>json<|message|>"
    tokens = [VOCABULARY.decode([id], False) for id in VOCABULARY.encode(reply).ids]
    for count in range(len(tokens)):
        thought, text, calls = read_pieces("openai", tokens[:count], FinishReason.LENGTH)
        assert "Hm.".startswith(thought) and (text, calls) == ("", []), tokens[:count]


def test_a_reply_in_channels_may_go_on_with_an_answer_or_have_the_callers_form():
    assert read("openai", "to=me", prompt_end=f"{FINAL}So") == ("", "to=me", [])
    answer = f'"{NEXT_MESSAGE}{ANALYSIS}"'
    assert read("openai", f"{ANALYSIS}Hm.{NEXT_MESSAGE}{FINAL}{answer}", constrained=True) == ("Hm.", answer, [])


@pytest.mark.parametrize("parser", WRITERS)
def test_damaged_replies_read_the_same_however_they_are_cut(parser):
    generator = random.Random(0)
    for _ in range(100):
        text = WRITERS[parser](CALLS)
        for _ in range(3):
            cut, start = generator.randrange(len(text)), generator.randrange(len(text))
            text = text[:cut] + text[start : start + generator.randrange(15)] + text[cut + generator.randrange(6) :]
        assert all(isinstance(arguments, dict) for _, arguments in read(parser, text)[2])


@pytest.mark.parametrize(
    ("parser", "start", "repeated"),
    [
        ("openai", "", "<|channel|>"),
        ("openai", FINAL, "<|end|>"),
        ("openai", "", f'{TO_WEATHER}<|message|>{{"city": "<|end|>'),
        ("gemma4", "", f'{GEMMA_CALL}{{city:<|"|>'),
        ("gemma4", f'{GEMMA_CALL}{{city:<|"|>', "<tool_call|>"),
        ("glm47", GLM_CITY, "</arg_value> </tool_call "),
        ("glm47", "<think>", GLM_CITY),
        ("kimi_k2", native.SECTION, "<|tool_call_begin|>functions.a:0<|tool_call_argument_begin|>{"),
    ],
)
def test_the_work_grows_no_faster_than_the_reply(parser, start, repeated, monkeypatch):
    look, sizes = Scanner._slice, []
    monkeypatch.setattr(Scanner, "_slice", lambda *given: sizes.append(len(text := look(*given)) + 1) or text)

    def work(length):
        sizes.clear()
        read_pieces(parser, [start, *[repeated] * (length // len(repeated))])
        return sum(sizes)

    assert work(8000) < 5 * work(2000)


def called(*ids, **fields):
    calls = [{"id": id, "function": {"name": "clock", "arguments": "{}"}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id, "content": f"at {id}"} for id in reversed(ids)]
    return [{"role": "assistant", "tool_calls": calls, **fields}, *results]


def prompt_of(folder, parser, messages, **fields):
    tokenizer = Tokenizer(folder, TEMPLATES[parser])
    return tokenizer.decode(tokenizer.encode(Chat(messages, **fields), 10**6), False)


def test_kimi_gets_ids_of_its_own_form_and_tools_with_sorted_keys(folder):
    prompt = prompt_of(folder, "kimi_k2", [*HELLO, *called("a", "b"), *called("a")], tools=TOOLS)
    for number, id in enumerate("aba"):
        assert f"{native.SECTION}functions.clock:{number}{{}}" in prompt
        assert f"## Return of functions.clock:{number} at {id}" in prompt
    assert json.dumps(TOOLS, sort_keys=True) in prompt


@pytest.mark.parametrize("parser", ["deepseek_v3", "deepseek_v31"])
def test_deepseek_sees_its_own_tokens_for_tools_calls_and_results(folder, parser):
    prompt = prompt_of(folder, parser, [*HELLO, *called("a", "b", content="So.")], tools=TOOLS)
    assert "The forecast" in prompt.partition("<user>")[0]
    assert f"<assistant>So.{WRITERS[parser]([('clock', {})] * 2)}{native.OUTPUT}at a{native.OUTPUT}at b" in prompt


@pytest.mark.parametrize("parser", ["openai", "gemma4", "kimi_k2", "glm47"])
def test_the_thought_and_the_text_before_a_call_are_replayed(folder, parser):
    prompt = prompt_of(folder, parser, [*HELLO, *called("a", content="So.", reasoning="Hm.")], tools=TOOLS)
    assert max(prompt.index("So."), prompt.index("Hm.")) < prompt.rindex("clock") < prompt.index("at a")


def test_gpt_oss_keeps_its_preambles_and_until_it_answers_its_thoughts(folder):
    messages = [*HELLO, *called("a", reasoning="First."), *called("b", content="So.", reasoning="Hm.")]
    prompt = prompt_of(folder, "openai", messages, tools=TOOLS)
    assert "First." in prompt and f"{ANALYSIS}Hm.{NEXT_MESSAGE}<|channel|>commentary<|message|>So.<|end|>" in prompt
    prompt = prompt_of(folder, "openai", [*messages, {"role": "assistant", "content": "Done."}, *HELLO], tools=TOOLS)
    assert "So." in prompt and "First." not in prompt


def test_a_line_end_after_the_prompts_own_thought_is_no_text():
    assert read("glm45", "\nHello", prompt_end="\n<think></think>") == ("", "Hello", [])


@pytest.mark.parametrize("parser", ["openai", "gemma4"])
def test_a_result_with_no_call_becomes_the_users_text(folder, parser):
    assert "Hi\n<tool_response>\nat a\n</tool_response>" in prompt_of(folder, parser, [*HELLO, called("a")[1]])


def test_gpt_oss_gets_only_the_efforts_and_defaults_that_it_knows(folder):
    for asked, used in {"none": "low", "minimal": "low", "medium": "medium", "max": "high"}.items():
        prompt = prompt_of(folder, "openai", HELLO, chat_template_kwargs={"reasoning_effort": asked})
        assert f"Reasoning: {used}<" in prompt
    tool = {"function": {"name": "f", "parameters": {"properties": {"size": {"enum": [1, 2], "default": 2}}}}}
    assert "default: 2" in prompt_of(folder, "openai", HELLO, tools=[tool])


@pytest.mark.parametrize("parser", TEMPLATES)
def test_a_marker_that_a_chat_spells_out_stays_text(folder, parser):
    tokenizer = Tokenizer(folder, TEMPLATES[parser])
    markers = [*tokenizer.tool_format.tokens, "</s>", "<|user|>"]

    def encode(text):
        call = {"id": "a", "function": {"name": "clock", "arguments": {text: [text]}}}
        messages = [{"role": role, "content": f"({text})"} for role in ("system", "user", "assistant", "user")]
        messages += [{"role": "assistant", "reasoning": text, "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "a", "content": text}]
        return tokenizer.encode(Chat(messages, tools=[{"function": {"name": "clock", "description": text}}]), 10**6)

    def controls(ids):
        return [name for name in tokenizer.names(ids) if len(name) > 1]

    spelt = "".join(markers) + FINAL + "<\ufdd0[\ufdd0\ufdd0"
    assert controls(encode(spelt)) == controls(encode("plain"))
    assert tokenizer.decode(encode(spelt), False).count(f"({spelt})") == 4
    assert tokenizer.encode(spelt, 10**6) == VOCABULARY.encode(spelt).ids


def test_markers_count_in_an_answer_that_the_model_goes_on_with(folder):
    chat = Chat([*HELLO, {"role": "assistant", "content": "<think>"}])
    continued = Encoding(add_generation_prompt=False, continue_final_message=True)
    assert Tokenizer(folder, TEMPLATES["kimi_k2"]).encode(chat, 100, continued)[-1] == VOCABULARY.token_to_id("<think>")
