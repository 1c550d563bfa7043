"""Any history that OpenAI's API takes reaches the prompt whole and in order, whatever the chat template insists on."""

import json
import random
import re
from itertools import count

import pytest

from jaxserve import Chat, InvalidArgument
from jaxserve.text.tokenizer import DEFAULT_ENCODING, Encoding, Tokenizer
from tests import chats, native_formats, tiny
from tests.chats import TOOLS
from tests.strict_templates import STRICT
from tests.unreliable_hub import download_or_skip

PUBLISHED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Qwen/Qwen2.5-0.5B-Instruct",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3.5-0.8B",
    "unsloth/Llama-3.2-1B-Instruct",  # Meta's and Google's own repositories are gated
    "unsloth/gemma-3-1b-it",
    "mistralai/Mistral-Nemo-Instruct-2407",
    "mistralai/Ministral-3-3B-Instruct-2512",
]
CONTINUED = Encoding(add_generation_prompt=False, continue_final_message=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny.write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), chats.marked_tokenizer())
    return folder


def prompt_of(tokenizer, messages, tools=(), encoding=DEFAULT_ENCODING):
    return tokenizer.decode(tokenizer.encode(Chat(messages, tools=tools), 10**9, encoding), False)


def random_history(generator):
    """Returns messages, and the words that the prompt must have: `rule` ones anywhere, and `word` ones in order."""
    words, numbers = [], count()

    def word(kind="word"):
        words.append(f"{kind}{next(numbers)}x")
        return words[-1]

    def content(kind="word"):
        form = generator.choice(["{}"] * 6 + ["", "Yes", "{} </think> {}", "<tool_response>{}</tool_response>", None])
        if form is None:
            return [{"type": "text", "text": word(kind)} for _ in range(2)]
        return form.format(*(word(kind) for _ in range(form.count("{}"))))

    messages = []
    for _ in range(generator.randint(1, 7)):
        role = generator.choice(["system", "developer", "user", "user", "assistant", "calls", "calls", "function"])
        if role == "calls":
            message = {"role": "assistant", "content": generator.choice([content, lambda: None])()}
            ids = [f"call_{next(numbers)}" for _ in range(generator.randint(1, 3))]
            arguments = [generator.choice(['{"city": "%s"}', '{"city": "%s']) % word("rule") for _ in ids]
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": "weather", "arguments": text}}
                for id, text in zip(ids, arguments, strict=True)
            ]
            results = [{"role": "tool", "tool_call_id": id, "content": content()} for id in ids]
            messages += [message, *generator.sample(results, len(results))]
        elif role == "function":
            call = {"name": "weather", "arguments": json.dumps({"city": word()})}
            messages += [{"role": "assistant", "function_call": call}]
            messages += [{"role": role, "name": "weather", "content": word()}]
        else:
            messages.append({"role": role, "content": content("rule" if role in ("system", "developer") else "word")})
    return messages, words


def check_histories(tokenizer, histories=300):
    generator = random.Random(0)
    for _ in range(histories):
        messages, words = random_history(generator)
        tools = generator.choice([(), TOOLS])
        prompt = prompt_of(tokenizer, messages, tools)
        assert sorted(re.findall(r"(?:word|rule)\d+x", prompt)) == sorted(words), (messages, prompt)
        assert re.findall(r"word\d+x", prompt) == [word for word in words if "word" in word], (messages, prompt)
        assert prompt.count("The forecast") == bool(tools), (messages, prompt)
        begun = [*messages, {"role": "assistant", "content": "So"}]
        prompt = prompt_of(tokenizer, begun, tools, CONTINUED)
        assert prompt.endswith("So") and all(word in prompt for word in words), (messages, prompt)


def check_plain_chats_are_unchanged(tokenizer):
    """The reference is transformers, with the messages as they were sent."""
    turns = [{"role": role, "content": f"{role} {n}"} for n, role in enumerate(["user", "assistant", "user"])]
    for messages in turns[:1], turns, [{"role": "system", "content": "Be brief."}, *turns]:
        if messages[0]["role"] == "user" or not tokenizer._restrictions(False).no_system:
            expected = tokenizer._templates.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert tokenizer.encode(Chat(messages), 10**9) == expected


@pytest.mark.parametrize("family", STRICT)
def test_every_text_of_any_history_reaches_the_prompt(folder, family):
    check_histories(tokenizer := Tokenizer(folder, STRICT[family]))
    check_plain_chats_are_unchanged(tokenizer)


@pytest.mark.parametrize("parser", native_formats.TEMPLATES)
def test_every_text_of_any_history_reaches_a_prompt_with_native_calls(tmp_path, parser):
    tiny.write_tokenizer(tmp_path, native_formats.tokenizer())
    check_histories(tokenizer := Tokenizer(tmp_path, native_formats.TEMPLATES[parser]), histories=150)
    check_plain_chats_are_unchanged(tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("model", PUBLISHED)
def test_every_text_of_any_history_reaches_the_prompt_of_a_published_template(model):
    check_histories(tokenizer := Tokenizer(download_or_skip(model, weights=False), None))
    check_plain_chats_are_unchanged(tokenizer)


def history(*kinds):
    """Each message's text is its place, and a `call` is of the clock."""
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}
    return [call if kind == "call" else {"role": kind, "content": str(place)} for place, kind in enumerate(kinds)]


CALL = '{"name": "clock", "arguments": {}}'


@pytest.mark.parametrize(
    ("family", "kinds", "expected"),
    [
        ("qwen3", "system developer user user system", "<system>0<system>1<user>2<user>3<system>4"),
        ("qwen3_5", "system developer user user system", "<system>0\n\n1<user>2<user>3<user>4"),
        ("qwen3_5", "assistant user", "<assistant>0<user>1"),
        ("qwen3_5", "system", "<user>0"),
        ("gemma3", "user assistant system user user", "<user>0<assistant>1<user>2\n\n3\n\n4"),
        ("gemma3", "assistant user", "<user><assistant>0<user>1"),
        ("mixtral", "system user assistant user", "<user>0\n\n1<assistant>2<user>3"),
        ("mistral_nemo", "system user call tool", f"<user>0\n\n1[TOOL_CALLS]{CALL}<tool>3"),
        ("mistral_nemo", "user call tool user", f"<user>0[TOOL_CALLS]{CALL}<tool>2<assistant><user>3"),
        ("ministral3", "user call tool user", f"<user>0<assistant>[TOOL_CALLS][ARGS]{CALL}<tool>2<assistant> <user>3"),
    ],
)
def test_a_history_is_changed_only_as_far_as_the_template_needs(folder, family, kinds, expected):
    assert prompt_of(Tokenizer(folder, STRICT[family]), history(*kinds.split())) == expected + "<assistant>"


def test_a_reasoning_effort_that_the_template_refuses_becomes_the_nearest(folder):
    known = "{% set effort = reasoning_effort | default('low') %}"
    known += "{% if effort not in ['none', 'low', 'medium', 'xhigh'] %}"
    tokenizer = Tokenizer(folder, known + "{{ raise_exception('no') }}{% endif %}{{ effort }}{{ messages[0].content }}")
    for asked, used in {"none": "none", "minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}.items():
        chat = Chat(history("user"), chat_template_kwargs={"reasoning_effort": asked})
        assert tokenizer.decode(tokenizer.encode(chat, 100), False) == f"{used}0"


def test_a_role_that_the_template_would_skip_is_refused(folder):
    messages = history("user", "critic")
    with pytest.raises(InvalidArgument, match=r"messages\[1\] has the role 'critic'"):
        prompt_of(Tokenizer(folder, STRICT["qwen3"]), messages)
    for template in STRICT["qwen3"].replace("'tool']", "'tool', 'critic']"), STRICT["llama3"]:
        assert "<critic>1" in prompt_of(Tokenizer(folder, template), messages)


@pytest.mark.parametrize("family", ["gemma3", "llama3", "mistral_nemo"])
def test_thousands_of_results_in_a_row_all_reach_the_prompt(folder, family):
    prompt = prompt_of(Tokenizer(folder, STRICT[family]), history("user", "call", *["tool"] * 3000))
    assert re.findall(r"\d+", prompt) == ["0", *map(str, range(2, 3002))]
