"""Builds Kimi's tokenizer from its `tiktoken.model`, in place of the Python class that its repositories ship.

transformers can convert such a file, but splits text by another model's regex, and so gives other tokens.
"""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_json_object, read_text

VOCABULARY = "tiktoken.model"
KIMI_CLASS = "TikTokenTokenizer"
RESERVED_IDS = 256  # those after the file's own, some of which the config names

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
]
_SPACES = r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"
PATTERN = "|".join([r"\p{Han}+", *_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", *_SPACES])


def load_tiktoken(folder: Path) -> Any:
    """Returns a tokenizer of transformers', or None if the folder's tokenizer is of another kind."""
    from transformers import PreTrainedTokenizerFast

    if not (folder / VOCABULARY).exists():
        return None
    config = read_json_object(folder / "tokenizer_config.json")
    if config.get("tokenizer_class") != KIMI_CLASS:
        if (folder / "tokenizer.json").exists():
            return None
        raise InvalidArgument(f"{VOCABULARY} can be read only for Kimi's {KIMI_CLASS}; add a tokenizer.json")
    backend = _byte_pairs(read_text(str(folder / VOCABULARY)))
    first = backend.get_vocab_size()
    named = {int(id): token for id, token in config.get("added_tokens_decoder", {}).items()}
    ids = range(first, max(first + RESERVED_IDS, max(named, default=0) + 1))
    added = [named.get(id, {"content": f"<|reserved_token_{id}|>"}) for id in ids]
    backend.add_tokens(
        [AddedToken(one["content"], normalized=False, special=one.get("special", True)) for one in added]
    )
    if backend.get_vocab_size() != ids.stop:
        raise InvalidArgument("added_tokens_decoder in tokenizer_config.json repeats a token")
    roles = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": None, "unk_token": None}
    roles = {role: config.get(role, default) for role, default in roles.items()}
    file = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=read_text(str(file)) if file.exists() else config.get("chat_template"),
        **{role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()},
    )


def _byte_pairs(text: str) -> Tokenizer:
    """Each line has a token and its rank. tiktoken joins first the two neighbours that make the lowest rank."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    characters = bytes_to_unicode()
    lines = sorted((int(rank), token) for token, rank in map(str.split, filter(None, text.splitlines())))
    ranks = {b64decode(token).decode("latin-1").translate(characters): rank for rank, token in lines}
    if list(ranks.values()) != list(range(len(lines))):
        raise InvalidArgument(f"{VOCABULARY} is damaged, since it does not have one token for each rank")
    halves = ((token[:cut], token[cut:]) for token in ranks for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
