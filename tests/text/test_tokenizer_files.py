"""Tokenizers and chat templates, as their publishers have stored them."""

import json

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers

from jaxserve import Chat, InvalidArgument
from jaxserve.hub.repository import SMALL_FILES, copy_here
from jaxserve.text.tokenizer import Tokenizer
from tests import tiny
from tests.chats import HELLO, TOOLS

FILLER = [f"<{number}>" for number in range(100_000)]  # transformers suspects only a vocabulary of this size


def write_large(folder, model_type, tokenizer):
    folder.mkdir(exist_ok=True)
    tiny.write_tokenizer(folder, tokenizer)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))
    return folder


def with_contractions():
    """Its regex takes 'T for a contraction, and does not split a word at a capital."""
    words = ["'T", "he", "'The", "ĠgetUser", "Ġget", "User"]
    names = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words, *FILLER]
    tokenizer = tokenizers.Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, [], ignore_merges=True))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)| ?\p{L}+|."), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def pieces(folder, text):
    tokenizer = Tokenizer(folder, None)
    return tokenizer.names(tokenizer.encode(text, 100))


@pytest.mark.slow
def test_mistrals_regex_is_mended_and_stays_so_when_saved(tmp_path):
    folder = write_large(tmp_path / "published", "mistral3", with_contractions())
    Tokenizer(folder, None).save(tmp_path / "saved")
    for one in folder, tmp_path / "saved":
        assert pieces(one, "'The' getUser") == ["'The", "'", "Ġget", "User"]
    for_routers = tokenizers.Tokenizer.from_str(Tokenizer(folder, None).changed_files()["tokenizer.json"])
    assert for_routers.encode(" getUser").tokens == ["Ġget", "User"]


@pytest.mark.slow
def test_other_tokenizers_keep_their_own_splitting(tmp_path):
    assert pieces(write_large(tmp_path, "llama", with_contractions()), "'The' getUser") == ["'T", "he", "'", "ĠgetUser"]
    tokenizer = tokenizers.Tokenizer(models.Unigram([(name, -1.0) for name in [*tiny.SPECIAL, "▁a", *FILLER]], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    assert pieces(write_large(tmp_path, "mistral", tokenizer), "a a") == ["▁a", "▁a"]


def without_template(folder):
    folder.mkdir(exist_ok=True)
    tiny.write_tokenizer(folder, tiny.byte_tokenizer())
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def prompt_of(folder, template=None, tools=()):
    tokenizer = Tokenizer(folder, template)
    return tokenizer.decode(tokenizer.encode(Chat(HELLO, tools=tools), 1000), False)


def fetched(folder):
    """Returns a copy of the files that a server takes from a bucket or the Hub."""
    return copy_here(str(folder), [name for name in SMALL_FILES if (folder / name).exists()], folder.parent)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_that_is_only_in_the_processors_file_is_found(tmp_path, encoding):
    folder = without_template(tmp_path / "published")
    (folder / "chat_template.json").write_text('{"chat_template": "é {{ messages[0].content }}"}\r\n', encoding)
    Tokenizer(folder, None).save(tmp_path / "saved")
    assert prompt_of(fetched(folder)) == prompt_of(fetched(tmp_path / "saved")) == "é Hi"
    assert prompt_of(folder, "{{ messages[0].content }}") == "Hi"


@pytest.mark.parametrize(("content", "cause"), [("{}", "has no chat_template"), ("{{ a }}", "is not valid JSON")])
def test_a_processors_file_with_no_template_is_named(tmp_path, content, cause):
    (without_template(tmp_path) / "chat_template.json").write_text(content)
    with pytest.raises(InvalidArgument, match=f"chat_template.json {cause}"):
        Tokenizer(tmp_path, None)


def test_a_separate_template_for_tools_is_fetched_and_saved(tmp_path):
    folder = without_template(tmp_path / "published")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "additional_chat_templates").mkdir()
    own = "{{ tools[0].function.description }} <tool_call> {{ messages[0].content }}"
    (folder / "additional_chat_templates/tool_use.jinja").write_text(own)
    Tokenizer(folder, None).save(tmp_path / "saved")
    for one in fetched(folder), fetched(tmp_path / "saved"):
        assert (prompt_of(one), prompt_of(one, tools=TOOLS)) == ("Hi", "The forecast <tool_call> Hi")


def test_a_control_token_in_a_message_stays_text_if_the_config_asks(tmp_path):
    from transformers import AutoTokenizer

    tiny.write_model(tmp_path)
    messages = [{"role": "user", "content": f"say {tiny.SPECIAL[-1]}"}]
    usual = Tokenizer(tmp_path, None).encode(Chat(messages), 100)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sanitize_control_tokens": True}))
    if not hasattr(reference := AutoTokenizer.from_pretrained(tmp_path), "sanitize_control_tokens"):
        pytest.skip("this version of transformers ignores the key")
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokenizer = Tokenizer(tmp_path, None)
    assert tokenizer.encode(Chat(messages), 100) == expected != usual
    assert tokenizer.encode(Chat([{"role": "user", "content": "a" * 2**18}]), 100) is None
