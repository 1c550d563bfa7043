"""Text in and out, with the tokens forced."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from jaxserve import LLM, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.processing.served_model import open_model
from jaxserve.text.detokenizer import Detokenizer, StopStrings
from tests import tiny
from tests.scripted import script

pytestmark = pytest.mark.usefixtures("scripted_engine")

GPT2 = "distilbert/distilgpt2"
ONE_TO_FOUR = [505, 734, 1115, 1440]


def forced(llm, ids, prompt="Hello", **sampling):
    """The streamed pieces of text, and the last chunk."""
    params = SamplingParams(**{"max_tokens": len(ids)} | sampling)
    chunks = list(llm.stream(prompt, params, cache_salt=script(force=ids)))
    (whole,) = llm.generate(prompt, params, cache_salt=script(force=ids), progress=False)
    assert "".join(chunk.text for chunk in chunks) == whole.text
    return [chunk.text for chunk in chunks], whole


@pytest.fixture
def gpt2():
    return LLM(GPT2, load_format="dummy")


def pieces_model(folder):
    """A SentencePiece-style tokenizer with byte fallback. Returns the model and a map from piece to id."""
    pieces = [*tiny.SPECIAL, "▁", "▁Hello", "▁big", "▁world", "s", *(f"<0x{byte:02X}>" for byte in range(128, 256))]
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(tiny.SPECIAL)
    return LLM(tiny.write_model(folder, tokenizer=tokenizer)), ids


@pytest.mark.parametrize(
    ("ids", "pieces"),
    [([8582, 104, 254], ["", "", "\U0001fae0"]), ([8582, 104], ["", "\ufffd"]), ([505, 4210], ["one", "\ufffd"])],
)
def test_characters_stream_whole_and_held_bytes_are_flushed(gpt2, ids, pieces):
    assert forced(gpt2, ids)[0] == pieces


def test_random_tokens_stream_as_they_decode_whole():
    tokenizer = open_model(Options(model=GPT2, load_format="dummy")).tokenizer
    generator = random.Random(0)
    broken = [id for id in range(tokenizer.vocab_size) if "\ufffd" in tokenizer.decode([id], False)]
    for words in [0, 0.05, 0.5] * 100:
        ids = [
            generator.randrange(50257) if generator.random() < words else generator.choice(broken) for _ in range(60)
        ]
        detokenizer = Detokenizer(tokenizer, False)
        assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == tokenizer.decode(ids, False)


def test_an_endless_run_of_bad_bytes_still_streams(gpt2):
    pieces, _ = forced(gpt2, [104] * 40)
    assert "".join(pieces) == "\ufffd" * 40
    assert len(pieces[-1]) <= 17


def test_each_tokens_bytes_add_up_to_the_text(tmp_path):
    _, ids = pieces_model(tmp_path)
    fallback = [ids[piece] for piece in ("▁big", "<0xC3>", "<0xA9>", "▁world", "</s>")]
    for model, tokens, text in (
        (tmp_path, fallback, " bigé world</s>"),
        (GPT2, [8582, 104, 254, 4210], "\U0001fae0\ufffd"),
    ):
        pieces = list(map(open_model(Options(model=str(model), load_format="dummy")).tokenizer.token_text, tokens))
        assert b"".join(piece.data for piece in pieces).decode() == text
        assert [piece.special for piece in pieces] == [piece.text == "</s>" for piece in pieces]


def test_sentencepiece_spaces_survive_even_the_first(tmp_path):
    llm, ids = pieces_model(tmp_path)
    assert forced(llm, [ids["▁big"], ids["▁world"], ids["s"]])[0] == [" big", " world", "s"]
    assert forced(llm, [ids["<s>"], ids["▁"], ids["▁big"]])[1].text == "  big"


def test_stray_byte_becomes_a_replacement_and_spares_the_neighbour(tmp_path):
    llm, ids = pieces_model(tmp_path)
    neighbour = llm.stream("Hello", SamplingParams(max_tokens=9), cache_salt=script(force=[ids["▁big"]] * 9))
    first = next(neighbour)
    broken = [ids[piece] for piece in ("<0xE2>", "<0x82>", "<0xAC>", "<0x82>", "▁world")]
    assert forced(llm, broken)[1].text == "€\ufffd world"
    assert first.text + "".join(chunk.text for chunk in neighbour) == " big" * 9


def test_no_part_of_a_stop_string_is_streamed(gpt2):
    pieces, output = forced(gpt2, ONE_TO_FOUR, stop="o thr")
    assert pieces == ["one", " tw", ""]
    assert (output.finish_reason, output.matched_stop, output.token_ids) == ("stop", "o thr", ONE_TO_FOUR[:3])
    assert output.usage.completion_tokens == 3


def test_text_held_for_a_stop_string_is_flushed_at_the_end(gpt2):
    _, output = forced(gpt2, ONE_TO_FOUR, stop=["four!"])
    assert (output.text, output.finish_reason, output.matched_stop) == ("one two three four", "length", None)


def test_stop_strings_wait_for_min_tokens(gpt2):
    assert forced(gpt2, ONE_TO_FOUR, stop="t", min_tokens=2)[1].text == "one two "


def test_stop_strings_match_wherever_the_text_is_split():
    generator = random.Random(0)

    def word(most):
        return "".join(generator.choices("ab", k=generator.randint(1, most)))

    for _ in range(500):
        strings, pieces = [word(6), word(6)], [word(3) for _ in range(5)]
        stops, text, sent = StopStrings(strings), "", ""
        for piece in pieces:
            text += piece
            sent += stops.push(piece, armed=True)
            places = [text.index(string) for string in strings if string in text]
            assert bool(stops.matched) == bool(places)
            if places:
                break
        assert sent + stops.held == text[: min(places, default=None)]


@pytest.mark.parametrize("listed", [[0, 5], [0], 0])
def test_every_end_id_of_the_config_the_generation_config_and_the_tokenizer_stops(tmp_path, listed):
    folder = tiny.write_model(tmp_path, tiny.LLAMA | {"eos_token_id": 5})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    llm = LLM(folder)
    for end in 0, 5, tiny.END:
        _, output = forced(llm, [40, end, 41], logprobs=0)
        assert (output.finish_reason, output.token_ids, output.text) == ("stop", [40, end], "F")
        assert [entry.token_id for entry in output.logprobs] == [40, end]
    assert forced(llm, [0, 5, tiny.END], ignore_eos=True)[1].finish_reason == "length"
    assert forced(llm, [0, 41, 42], ignore_eos=True, stop_token_ids=[41])[1].token_ids == [0, 41]


def test_special_tokens_are_shown_only_on_request(tiny_llama):
    llm = LLM(tiny_llama)
    assert forced(llm, [40, 1, 41])[1].text == "FG"
    assert forced(llm, [40, 1, 41], skip_special_tokens=False)[1].text == "F<s>G"


def prompt_ids(llm, prompt):
    (output,) = llm.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
    return [entry.token_id for entry in output.prompt_logprobs]


def test_chats_and_plain_prompts_get_one_start_token(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    llm = LLM(tiny.write_model(tmp_path, tokenizer=tokenizer))
    for prompt in "Hi", [{"role": "user", "content": "Hi"}]:
        ids = prompt_ids(llm, prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    with pytest.raises(InvalidArgument, match="empty"):
        llm.generate("")


def test_chat_template_comes_from_a_file_or_the_option_itself(tiny_llama, tmp_path):
    template = "F{{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(template)
    for option in template, tmp_path / "chat.jinja":
        assert prompt_ids(LLM(tiny_llama, chat_template=option), [{"role": "user", "content": "G"}]) == [40, 41]
    with pytest.raises(InvalidArgument, match="--chat-template, line 1"):
        LLM(tiny_llama, chat_template="{% for %}")


def test_chat_errors_name_the_cause_and_never_quote_the_chat(gpt2, tiny_llama):
    chat = [{"role": "user", "content": "my secret"}]
    with pytest.raises(InvalidArgument, match="--chat-template"):
        gpt2.generate([chat])
    with pytest.raises(InvalidArgument, match="roles must alternate"):
        LLM(tiny_llama, chat_template="{{ raise_exception('roles must alternate') }}").generate([chat])
    with pytest.raises(InvalidArgument, match="withheld") as caught:
        LLM(tiny_llama, chat_template="{{ raise_exception('bad: ' + messages[0].content) }}").generate([chat])
    assert "secret" not in str(caught.value)
