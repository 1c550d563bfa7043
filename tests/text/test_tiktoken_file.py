"""Kimi's tokenizer, from the files that its repositories have. The reference is tiktoken, which their code calls."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken
from llguidance import LLMatcher, LLTokenizer, grammar_from

from jaxserve import Chat, InvalidArgument
from jaxserve.config.options import Options
from jaxserve.hub.repository import SMALL_FILES, Repository, copy_here
from jaxserve.processing.served_model import open_tokenizer
from jaxserve.text.tiktoken_file import PATTERN
from jaxserve.text.tokenizer import Tokenizer
from tests.chats import HELLO
from tests.native_formats import SECTION, TEMPLATES

WORDS = [
    "the",
    "The",
    "THE",
    "getUser",
    "'s",
    "'T",
    " ",
    "  ",
    "\n",
    "\r\n",
    "1234",
    "你好",
    "こんにちは",
    "é",
    "😀",
    "!?",
]
WORDS += ["aaaaa", "<|im_end|>", SECTION]
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: SECTION, 254: "[UNK]", 255: "[PAD]"}  # after the file's tokens


def texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(WORDS, k=12)) for _ in range(count)]


def make_ranks():
    """Tokens straddle the places where the regex splits, so that another regex would give other ids."""
    generator = random.Random(1)
    data = "".join(texts(40)).encode()
    starts = generator.choices(range(len(data)), k=1500)
    pieces = sorted((data[start : start + generator.randint(2, 6)] for start in starts), key=len)
    return {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([n]) for n in range(256)), *pieces]))}


RANKS = make_ranks()


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "published").mkdir()
    (folder / "tiktoken.model").write_text("".join(f"{b64encode(one).decode()} {n}\n" for one, n in RANKS.items()))
    added = {len(RANKS) + n: {"content": name, "special": name != SECTION} for n, name in NAMED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "pad_token": "[PAD]"}
    config |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}, "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    (folder / "chat_template.jinja").write_text(TEMPLATES["kimi_k2"])
    model = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    (folder / "config.json").write_text(json.dumps(model))
    return folder


def test_it_gives_tiktokens_ids_when_fetched_and_when_saved(folder, tmp_path):
    special = {name: len(RANKS) + number for number, name in NAMED.items()}
    reference = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=special)
    fetched = copy_here(str(folder), [name for name in SMALL_FILES if (folder / name).exists()], tmp_path)
    published = open_tokenizer(Repository(str(fetched), None, None), Options(model=str(fetched)))
    published.save(tmp_path / "saved")
    (tmp_path / "saved/config.json").write_text((folder / "config.json").read_text())
    for tokenizer in published, Tokenizer(tmp_path / "saved", None):
        for text in texts(300):
            ids = tokenizer.encode(text, 1000)
            assert (ids, tokenizer.decode(ids, False)) == (reference.encode(text, allowed_special="all"), text)
        assert (tokenizer.vocab_size, tokenizer.end_ids) == (
            len(RANKS) + 256,
            [special["[EOS]"], special["<|im_end|>"]],
        )
        assert tokenizer.decode(tokenizer.encode(Chat(HELLO), 100), True) == "<user>Hi<assistant>"


def test_text_is_split_as_kimi_splits_it(folder):
    splitter = Tokenizer(folder, None)._backend.pre_tokenizer
    pieces = ["get", "User's", " ", "你好", "こんにちは", " THE", "123", "4", "!?\n", " ", " the"]
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == pieces


def test_a_grammar_sees_the_same_tokens(folder):
    tokenizer = Tokenizer(folder, None)
    vocabulary = LLTokenizer(tokenizer.as_json(), eos_token=tokenizer.end_ids)
    allowed = LLMatcher(vocabulary, grammar_from("regex", "你好the")).compute_logit_bias()
    assert all("你好the".encode().startswith(token) for token, rank in RANKS.items() if allowed[rank])
    assert [vocabulary.decode_bytes([rank]) for token, rank in RANKS.items() if token != b"\xff"] == [
        token for token in RANKS if token != b"\xff"
    ]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "Other"}', "only for Kimi's TikTokenTokenizer"),
        ("tiktoken.model", "YQ== 0\nYg== 2\n", "tiktoken.model is damaged"),
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "cannot load the tokenizer"),
    ],
)
def test_files_that_would_give_other_tokens_are_refused(folder, file, content, cause):
    (folder / file).write_text(content)
    with pytest.raises(InvalidArgument, match=cause):
        Tokenizer(folder, None)
