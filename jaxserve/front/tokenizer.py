"""Text and chats to token ids, and back."""

import inspect
import re
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.core.chat import Chat
from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.front.dialect import find_dialect
from jaxserve.front.history import for_template

PIECE = 2**17  # characters; tokenizing takes a few hundred bytes for each


class Encoding(NamedTuple):
    """How a prompt becomes tokens."""

    add_special_tokens: bool | None = None  # by default for a text, and not for a chat, whose template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    keep: int | None = None  # tokens, from the prompt's end
    room: int = 0  # tokens that are sure to be allowed, if that is more than the context


USUAL = Encoding()


class Piece(NamedTuple):
    """One token, as it reads after another."""

    text: str
    data: bytes  # which may be a part of a character
    special: bool


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers import AutoTokenizer

        self.folder = folder
        try:
            self._templates = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._templates.backend_tokenizer
        except Exception as error:
            raise InvalidArgument(f"cannot load the tokenizer in {folder}: {brief(error)}") from None
        # Some tokenizer.json files were saved with these on.
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))  # in characters
        self.end_id: int | None = self._templates.eos_token_id
        # The first plain token, which stands before tokens that are decoded so that they keep their leading space.
        self.anchor = next((id for id in range(self.vocab_size) if self.decode([id], True).strip().isalpha()), None)
        self.piece = cache(self._piece)
        # `apply_chat_template` would take these for its own arguments, one of which is a template to run.
        self._reserved = {*inspect.signature(self._templates.apply_chat_template).parameters, "messages"}
        if chat_template:
            self._templates.chat_template = chat_template
            try:
                self._templates.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
            except TemplateSyntaxError as error:
                raise InvalidArgument(f"--chat-template, line {error.lineno}: {brief(error.message)}") from None
            except Exception:  # it parses; whether it takes a given conversation is that request's affair
                pass
        self.dialect = find_dialect(str(self._templates.chat_template or ""), self._templates.get_added_vocab())

    def as_json(self) -> str:
        return str(self._backend.to_str())

    def differs_from(self, other: "Tokenizer") -> int | None:
        """The first id that both have, and spell differently."""
        ids = list(range(min(self.vocab_size, other.vocab_size)))
        return next(
            (id for id, (a, b) in enumerate(zip(self.names(ids), other.names(ids), strict=True)) if a != b), None
        )

    def encode(self, prompt: str | Chat, most: int, encoding: Encoding = USUAL) -> list[int] | None:
        """None for a long text of more than about `most` tokens, found without tokenizing much more than those."""
        text = prompt if isinstance(prompt, str) else self._render(prompt, encoding)
        if encoding.keep:
            text = self._tail(text, min(encoding.keep, most))
        elif len(text) > PIECE:
            counts = (len(self._ids(text[start : start + PIECE], False)) for start in range(0, len(text), PIECE))
            if any(total > most for total in accumulate(counts)):
                return None
        asked = encoding.add_special_tokens
        return self._ids(text, add_start=isinstance(prompt, str) if asked is None else asked)

    def _tail(self, text: str, tokens: int) -> str:
        """Enough of the end for so many tokens, and for the cut to be far ahead of them."""
        size = PIECE
        while size < len(text) and len(self._ids(text[-size:], False)) < tokens + 256:
            size *= 2
        return text[-size:]

    def _ids(self, text: str, add_start: bool) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_start)[0].ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens))

    def names(self, ids: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._backend.id_to_token(id) or "" for id in ids]

    def save(self, folder: Path) -> None:
        """With the chat template in use."""
        self._templates.save_pretrained(folder)

    def describe(self) -> dict[str, Any]:
        special = {name: getattr(self._templates, name) for name in ("bos_token", "eos_token", "pad_token")}
        facts = {"tokenizer_class": type(self._templates).__name__, "vocab_size": self.vocab_size}
        return facts | special | {"chat_template": self._templates.chat_template}

    def _piece(self, id: int) -> Piece:
        anchor = [] if self.anchor is None else [self.anchor]
        start = len(self.decode(anchor, False))
        text = self.decode([*anchor, id], False)[start:]
        data = _bytes_of(*self.names([id])) if "\ufffd" in text else text.encode()
        return Piece(text, data, special=bool(text) and not self.decode([*anchor, id], True)[start:])

    def _render(self, chat: Chat, encoding: Encoding) -> str:
        if reserved := self._reserved.intersection(chat.chat_template_kwargs):
            raise InvalidArgument(f"chat_template_kwargs cannot set {min(reserved)}")
        if not self._templates.chat_template:
            raise InvalidArgument(
                "chat needs a chat template and this model has none; send a prompt, or use --chat-template"
            )
        tools: Any
        messages, tools = for_template(chat, self.dialect)
        try:
            text = self._templates.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=encoding.add_generation_prompt,
                continue_final_message=encoding.continue_final_message,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
            return str(text)
        except Exception as error:  # a template is a program, and may raise anything
            reason = brief(error)
            if any(len(text := brief(entry["content"], 20)[:20]) > 3 and text in reason for entry in chat.messages):
                reason = "its message quotes the conversation, and is withheld"
            raise InvalidArgument(f"the model's chat template refused the chat: {reason}") from None


def _bytes_of(name: str) -> bytes:
    """A vocabulary spells a lone byte as <0xE2>, or spells every byte with one character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if re.fullmatch("<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    values = {character: byte for byte, character in bytes_to_unicode().items()}
    return bytes(map(values.__getitem__, name)) if set(name) <= values.keys() else name.encode()
