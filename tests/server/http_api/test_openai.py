"""OpenAI's routes, through its own SDK, on a real front and a scripted engine."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from jaxserve.core.params import SamplingParams
from jaxserve.server.http_api.openai import protocol
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument
from tests import tiny
from tests.scripted import script
from tests.server.helpers import eventually, metric, raw_post

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of completions

MODEL = "org/tiny"
HELLO = [{"role": "user", "content": "Hi"}]
SLOW = script(delay=0.02)


def ids(text):
    return tiny.byte_tokenizer().encode(text).ids


def forcing(text):
    return {"cache_salt": script(force=ids(text))}


def test_models(api):
    (card,) = api.models.list()
    assert (card.id, card.object, card.max_model_len) == (MODEL, "model", 4000)
    assert api.models.retrieve(MODEL) == card
    for call in partial(api.models.retrieve, "other"), partial(api.completions.create, model="other", prompt="a"):
        with pytest.raises(openai.NotFoundError, match=MODEL):
            call()


def test_completion_whole_and_streamed(api):
    ask = partial(api.completions.create, model=MODEL, prompt="abc", extra_body=forcing("né €</s>"))
    whole = ask()
    (choice,) = whole.choices
    assert (whole.object, whole.model, choice.text, choice.finish_reason) == ("text_completion", MODEL, "né €", "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (4, 8, 12)

    *events, last = ask(stream=True, stream_options={"include_usage": True})
    assert "".join(event.choices[0].text for event in events) == "né €"
    assert [event.choices[0].finish_reason for event in events] == [None] * (len(events) - 1) + ["stop"]
    assert all("usage" in event.model_fields_set and event.usage is None for event in events)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({(event.id, event.created) for event in [*events, last]}) == 1


def test_max_tokens_is_16_for_a_completion_unless_null_and_the_context_for_a_chat(api):
    assert api.completions.create(model=MODEL, prompt="a").usage.completion_tokens == 16
    assert api.completions.create(model=MODEL, prompt=[5] * 3970, max_tokens=None).usage.completion_tokens == 30
    chat = partial(api.chat.completions.create, model=MODEL, messages=[{"role": "user", "content": "a" * 3950}])
    assert chat().usage.total_tokens == 4000
    assert chat(max_tokens=2).usage.completion_tokens == 2
    assert chat(max_tokens=2, max_completion_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [["ab", "c"], [ids("ab"), ids("c")]])
def test_batch_of_prompts_with_n_and_echo(api, prompt, stream):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = api.completions.create(model=MODEL, prompt=prompt, n=2, echo=True, logprobs=0, max_tokens=3, **options)
    texts, scores = [""] * 4, [[], [], [], []]
    for event in reply if stream else [reply]:
        for choice in event.choices:
            texts[choice.index] += choice.text
            scores[choice.index] += choice.logprobs.token_logprobs
    start = isinstance(prompt[0], str)  # a text gets the start token
    assert texts == ["abFGH", "abFGH", "cFGH", "cFGH"]
    assert scores == [[None] + [-2.0] * (length + start - 1) + [-0.5] * 3 for length in (2, 2, 1, 1)]
    assert (event.usage.prompt_tokens, event.usage.completion_tokens) == (3 + 2 * start, 12)


def test_completion_logprobs_have_offsets_in_characters_and_the_chosen_token(api):
    reply = api.completions.create(model=MODEL, prompt="ab", echo=True, logprobs=2, extra_body=forcing("é x</s>"))
    (choice,) = reply.choices
    assert choice.text == "abé x"
    assert choice.logprobs.tokens == ["<s>", "a", "b", "\ufffd", "\ufffd", " ", "x", "</s>"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 3, 3, 4, 5]
    assert choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.top_logprobs[-2] == {"<pad>": -1.0, "<s>": -2.0, "x": -0.5}


def test_offsets_count_a_special_token_that_the_prompt_spells(api):
    (choice,) = api.completions.create(model=MODEL, prompt="</s>a", echo=True, logprobs=0, max_tokens=1).choices
    assert (choice.text, choice.logprobs.text_offset) == ("</s>aF", [0, 0, 4, 5])


def test_long_text_can_be_truncated_and_tokenized(web):
    text = "abcdefg" * 30_000
    body = {"prompt": text, "max_tokens": 1, "return_token_ids": True}
    assert web.post(TEXT, json=body).status_code == 400
    (choice,) = web.post(TEXT, json=body | {"truncate_prompt_tokens": 9}).json()["choices"]
    assert choice["prompt_token_ids"] == ids(text[-9:])
    assert web.post("/tokenize", json={"prompt": text}).json()["count"] == 210_001
    assert "limit of 131072" in web.post("/tokenize", json={"prompt": text * 2}).text


def test_chat_whole_and_streamed_with_logprobs_whose_bytes_join_up(api):
    ask = {"model": MODEL, "messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 1}
    ask["extra_body"] = {"cache_salt": script(force=ids("a€</s>"), delay=0.002)}
    with api.chat.completions.stream(**ask) as stream:
        streamed = stream.get_final_completion()
    for reply in api.chat.completions.create(**ask), streamed:
        assert [choice.index for choice in reply.choices] == [0, 1]
        for choice in reply.choices:
            assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "a€", "stop")
            entries = choice.logprobs.content
            assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "a€</s>"
            assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("<pad>", -1.0)]


PARTS = ["a", {"type": "text", "text": "b"}]
ECHOED = {"role": "assistant", "content": "x", "refusal": None, "annotations": [], "tool_calls": None}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "<s>user: Hi\nassistant:"),
        ({"messages": [{"role": "developer", "content": PARTS}]}, "<s>system: a\nb\nassistant:"),
        ({"messages": [{"role": "user", "name": "Al", "content": "a"}, ECHOED]}, "<s>Al: a\nassistant: x\nassistant:"),
        ({"chat_template_kwargs": {"mood": "calm"}}, "calm<s>user: Hi\nassistant:"),
        ({"add_generation_prompt": False, "add_special_tokens": True}, "<s><s>user: Hi\n"),
        ({"continue_final_message": True}, "<s>user: Hi"),
    ],
)
def test_chat_and_tokenize_render_alike(web, fields, text):
    body = {"messages": HELLO} | fields
    reply = web.post("/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert reply["prompt_token_ids"] == web.post("/tokenize", json=body).json()["tokens"] == ids(text)


def test_tokenizer_routes(web):
    reply = web.post("/tokenize", json={"prompt": "a b", "return_token_strs": True}).json()
    assert reply == {"count": 4, "max_model_len": 4000, "tokens": ids("<s>a b"), "token_strs": ["<s>", "a", "Ġ", "b"]}
    assert web.post("/tokenize", json={"prompt": "a", "add_special_tokens": False}).json()["tokens"] == ids("a")
    assert web.post("/detokenize", json={"tokens": ids("<s>né")}).json() == {"prompt": "<s>né"}
    assert web.get("/tokenizer_info").json()["eos_token"] == "</s>"


def test_vllm_fields_shape_the_answer(api):
    def choice(extra, **fields):
        extra = forcing("ab</s>cd") | extra
        return api.completions.create(model=MODEL, prompt="xy", max_tokens=5, extra_body=extra, **fields).choices[0]

    assert choice({"ignore_eos": True}).text == "abcd"
    assert choice({"ignore_eos": True, "skip_special_tokens": False}).text == "ab</s>cd"
    assert ((got := choice({}, stop="b")).text, got.stop_reason) == ("a", "b")
    assert ((got := choice({"stop_token_ids": ids("b")})).text, [got.stop_reason]) == ("a", ids("b"))
    assert choice({"include_stop_str_in_output": True}, stop="b").text == "ab"
    assert choice({"include_stop_str_in_output": True, "stop_token_ids": ids("b")}).text == "ab"
    assert choice({"truncate_prompt_tokens": 1}, echo=True).text == "yab"
    long = api.completions.create(model=MODEL, prompt=[5] * 5000, extra_body={"truncate_prompt_tokens": -1})
    assert (long.usage.prompt_tokens, long.usage.total_tokens) == (3984, 4000)
    assert choice({"return_token_ids": True}).token_ids == ids("ab</s>")
    assert choice({"return_tokens_as_token_ids": True}, logprobs=0).logprobs.tokens[-1] == "token_id:2"
    scored = {str(*ids("x")): {"logprob": -2.0, "rank": None, "decoded_token": "x"}}
    assert choice({"prompt_logprobs": 0}).prompt_logprobs[:2] == [None, scored]


def test_usage_counts_cached_tokens_and_can_come_with_every_event(api):
    ask = partial(api.completions.create, model=MODEL, prompt=[7] * 40, max_tokens=3, n=2)
    assert [ask().usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 32]
    events = ask(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [event.usage.completion_tokens for event in events]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 6


def test_sampling_fields_are_respelt():
    same = {"min_p": 0.1, "repetition_penalty": 1.2, "min_tokens": 2, "presence_penalty": -1, "n": 3}
    given = same | {"top_k": -1, "seed": -2, "logit_bias": {"5": 3}, "best_of": 3, "stop": "", "top_p": None}
    assert protocol.take_sampling(given) == SamplingParams(**same, top_k=0, seed=2**64 - 2, logit_bias={5: 3})
    assert given == {}
    assert protocol.take_sampling({"seed": -1}).seed is None
    with pytest.raises(InvalidArgument, match="seed"):
        protocol.take_sampling({"seed": -(2**63) - 1})


def test_neutral_values_and_labels_pass(web):
    fields = {name: values[0] for name, values in protocol.NEUTRAL.items()} | {"user": "a", "never_heard_of": None}
    for path, body in ("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": HELLO}):
        assert web.post(path, json=body | fields | {"max_tokens": 1}).status_code == 200


TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SECRET = "my secret prompt"


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (TEXT, {"prompt": None}, "missing required field prompt"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [SECRET, 5]}, "prompt must be"),
        (TEXT, {"prompt": HELLO}, "prompt must be"),
        (TEXT, {"prompt": [[5], [259]]}, "outside the vocabulary"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, "2176 choices"),
        (TEXT, {"prompt": [[5] * 3000] * 32, "echo": True, "logprobs": 20}, "--request-memory"),
        (TEXT, {"max_tokens": -1, "echo": True, "logprobs": 1}, "max_tokens"),
        (TEXT, {"max_tokens": 4000}, "max_tokens 4000 exceed"),
        (TEXT, {"temperature": "hot"}, "temperature"),
        (TEXT, {"stream": "yes"}, "stream: Expected bool"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"suffix": "x"}, "suffix is not supported"),
        (TEXT, {"best_of": 2}, "best_of is not supported; leave it out, or set it to 1"),
        (TEXT, {"num_beams": 4}, "num_beams"),
        (TEXT, {"max_token": 4}, "max_token is not supported"),
        (TEXT, {"stream_options": {"include_usages": True}}, "stream_options.include_usages"),
        (CHAT, {"messages": []}, "messages must have"),
        (CHAT, {"messages": [{"content": SECRET}]}, "messages[0].role must be a string"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        (CHAT, {"messages": [ECHOED | {"tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "cannot be combined"),
        (TEXT, {"structured_outputs": {"regex": "a"}, "regex": "b"}, "twice"),
        (TEXT, {"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        (TEXT, {"structured_outputs": {"json": {"uniqueItems": True}}, "stream": True}, "uniqueItems"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        (CHAT, {"chat_template_kwargs": {"mood": "a" * 70000}}, "larger than"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "at least 0"),
        ("/detokenize", {"tokens": [259]}, "at most 258"),
    ],
)
def test_bad_request_is_a_400_that_names_the_cause(web, path, fields, cause):
    body = {TEXT: {"prompt": SECRET}, CHAT: {"messages": [{"role": "user", "content": SECRET}]}}.get(path, {})
    reply = web.post(path, json=body | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"] and SECRET not in reply.text


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('\ufeff{\r\n"prompt": "a"\r\n}\r\n'.encode(), 200),
        (b"", 400),
        (b"[]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400),
        (b"[" + b"[]," * limits.JSON_BRACKETS, 413),
        (b" " * (limits.MESSAGE_BYTES + 1), 413),
        (iter([b" " * 2**20] * 17), 413),
    ],
    ids=range(10),
)
def test_body_as_it_is_really_sent(web, body, status):
    reply = web.post(TEXT, content=body)
    assert reply.status_code == status and ("error" in reply.json()) == (status != 200)


def test_wrong_route_or_method_is_explained(web):
    assert (reply := web.post("/chat/completions")).status_code == 404 and CHAT in reply.json()["error"]["message"]
    assert (reply := web.get(TEXT)).status_code == 405 and "takes POST" in reply.json()["error"]["message"]


def test_only_a_listed_origin_may_call_from_a_browser(web):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return web.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert (allowed("http://app.test"), allowed("http://other.test")) == ("http://app.test", None)


def test_request_id_is_taken_while_live_is_safe_in_a_header_and_can_be_aborted(api, web, client):
    body = {"prompt": "a", "max_tokens": 1}
    stream = api.completions.create(
        model=MODEL,
        prompt=[[5] * 3999, [5]],  # the first ends at once
        max_tokens=None,
        stream=True,
        extra_body={"cache_salt": SLOW},
        extra_headers={"x-request-id": "mine"},
    )
    assert next(event for event in stream if event.choices[0].finish_reason).id == "cmpl-mine"
    assert web.post(TEXT, json=body | {"request_id": "mine"}).status_code == 409
    client.abort("mine")
    with pytest.raises(openai.APIError, match="aborted"):
        list(stream)
    assert web.post(TEXT, json=body | {"request_id": "é\r\nx: y"}).headers["x-request-id"] == "%C3%A9%0D%0Ax:%20y"


def test_failure_has_a_status_before_the_first_token_and_is_an_event_after_it(api):
    ask = partial(api.completions.create, model=MODEL, prompt="a", stream=True)
    with pytest.raises(openai.InternalServerError, match="non-finite") as caught:
        ask(extra_body={"cache_salt": script(nan=0)})
    assert caught.value.response.headers["x-should-retry"] == "false"
    text = ""
    with pytest.raises(openai.APIError, match="non-finite"):
        for event in ask(extra_body={"cache_salt": script(nan=3)}):
            text += event.choices[0].text
    assert text == "FGH"


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_running_and_waiting_samples(server, client, stream):
    cancelled = partial(metric, server, "jaxserve_requests_total", protocol="openai", code="CANCELLED")
    before = cancelled()
    with raw_post(server, {"prompt": ["a"] * 10, "max_tokens": 3000, "stream": stream, "cache_salt": SLOW}):
        eventually(lambda: (stats := client.stats()).running == 8 and stats.waiting == 2)
    eventually(lambda: (stats := client.stats()).running == stats.waiting == stats.pages_used == 0, 10)
    assert cancelled() == before + 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("label", "path", "body"),
    [("responses", "/v1/responses", {"input": "a"}), ("anthropic", "/v1/messages", {"messages": HELLO})],
)
def test_the_other_chat_protocols_end_at_a_disconnect_or_an_abort(server, client, label, path, body, stream):
    cancelled = partial(metric, server, "jaxserve_requests_total", protocol=label, code="CANCELLED")
    before = cancelled()
    body = body | {"stream": stream, "cache_salt": SLOW}
    with raw_post(server, body, path=path):
        eventually(lambda: client.stats().running == 1)
    eventually(lambda: client.stats().running == 0 and cancelled() == before + 1)
    with raw_post(server, body | {"request_id": "mine"}, path=path) as connection:
        eventually(lambda: client.stats().running == 1)
        client.abort("mine")
        reply = b""
        while b"the request was aborted" not in reply:
            reply += connection.recv(2**16) or pytest.fail(str(reply))
    assert cancelled() == before + 2


def test_full_queue_is_a_429_with_a_time_to_retry(server, client, web):
    fill = {"prompt": ["a"] * 1054, "max_tokens": 3000, "cache_salt": SLOW}
    with raw_post(server, fill), raw_post(server, fill):
        eventually(lambda: client.stats().waiting == 2100)
        bodies = {TEXT: {"prompt": "a"}, "/v1/responses": {"input": "a"}, "/v1/messages": {"messages": HELLO}}
        replies = [web.post(path, json=body) for path, body in bodies.items()]
    for reply in replies:
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert reply.json()["error"]["type"] == "rate_limit_error"


@pytest.mark.slow
def test_stalled_reader_gets_every_token_and_holds_up_nobody(server, client, api):
    def count():
        return api.completions.create(model=MODEL, prompt="a", max_tokens=3000).usage.completion_tokens

    # About 12 MB, which is more than the sockets hold.
    stream = api.chat.completions.create(
        model=MODEL, messages=HELLO, max_tokens=3000, n=3, logprobs=True, top_logprobs=20, stream=True
    )
    assert count() == 3000
    eventually(lambda: client.stats().pages_used == 0)
    events = [json.loads(line[6:]) for line in stream.response.iter_lines() if line.startswith("data: {")]
    sizes = [len(event["choices"][0]["logprobs"]["content"]) for event in events]
    assert sum(sizes) == 9000 and max(sizes) == 1024


@pytest.mark.slow
def test_burst_of_2000_streams_completes(server, client):
    from jaxserve.server.main import _allow_many_connections

    async def one():
        connection = await asyncio.get_running_loop().run_in_executor(threads, raw_post, server, body)
        reader, writer = await asyncio.open_connection(sock=connection)
        await opened.wait()  # so all 2,000 are open at once
        reply = await reader.readuntil(b"[DONE]")
        writer.close()
        return reply.startswith(b"HTTP/1.1 200") and b'"finish_reason":"length"' in reply

    async def run():
        return await asyncio.gather(*(one() for _ in range(2000)))

    _allow_many_connections()
    body, opened = {"prompt": "a", "max_tokens": 2, "stream": True}, asyncio.Barrier(2000)
    with ThreadPoolExecutor(2) as threads:
        assert asyncio.run(run()) == [True] * 2000
