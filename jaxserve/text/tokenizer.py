"""Turns text and chats into token ids, and back."""

import inspect
import re
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.core.chat import Chat
from jaxserve.text.chat_template import for_template, template_variables
from jaxserve.text.markers import escape_markers, markers_in, split_escaped
from jaxserve.text.template_restrictions import Restrictions, find_restrictions
from jaxserve.text.tiktoken_file import VOCABULARY, load_tiktoken
from jaxserve.text.tool_formats import find_tool_format
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_json_object

SLICE_CHARACTERS = 2**17  # tokenizing takes a few hundred bytes for each


class Encoding(NamedTuple):
    """How a prompt becomes tokens."""

    add_special_tokens: bool | None = None  # by default for a text, and not for a chat, whose template writes them
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    keep: int | None = None  # tokens, from the prompt's end unless `keep_start`
    room: int = 0  # tokens that are sure to be allowed, if that is more than the context
    keep_start: bool = False

    def kept(self, size: int) -> slice:
        """Returns the part of a text, or of its tokens, that truncating it to this size leaves."""
        return slice(size) if self.keep_start else slice(-size, None)


DEFAULT_ENCODING = Encoding()


class TokenText(NamedTuple):
    """One token, as it reads after another."""

    text: str
    data: bytes  # which may be a part of a character
    special: bool


class Tokenizer:
    """A model's tokenizer and chat template. It is safe to call from several threads."""

    def __init__(
        self, folder: Path, chat_template: str | None, tool_call_parser: str = "auto", reasoning_parser: str = "auto"
    ) -> None:
        from jinja2 import TemplateSyntaxError

        self.folder = folder
        try:
            self._templates = load_tiktoken(folder) or _load(folder)
            self._backend = self._templates.backend_tokenizer
        except Exception as error:
            raise InvalidArgument(f"cannot load the tokenizer in {folder}: {brief(error)}") from None
        # Some tokenizer.json files were saved with these on.
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))  # in characters
        # The first plain token, which stands before tokens that are decoded so that they keep their leading space.
        self.anchor = next((id for id in range(self.vocab_size) if self.decode([id], True).strip().isalpha()), None)
        self.token_text = cache(self._token_text)
        self._restrictions = cache(self._find_restrictions)
        # `apply_chat_template` would take these for its own arguments, one of which is a template to run.
        self._reserved = {*inspect.signature(self._templates.apply_chat_template).parameters, "messages"}
        self._stored_template = self._templates.chat_template
        if chat_template:
            self._templates.chat_template = chat_template
            try:
                self._templates.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
            except TemplateSyntaxError as error:
                raise InvalidArgument(f"--chat-template, line {error.lineno}: {brief(error.message)}") from None
            except Exception:  # it parses; whether it takes a given conversation is that request's affair
                pass
        elif not self._templates.chat_template:
            self._templates.chat_template = _processor_template(folder)
        template = self.chat_template
        self.tool_format = find_tool_format(
            template, self._templates.get_added_vocab(), tool_call_parser, reasoning_parser
        )
        own_end = self._templates.eos_token_id
        self.end_ids: list[int] = [*([] if own_end is None else [own_end]), *self.tool_format.end_ids]
        # Such a tokenizer's config asks that a control token which a message spells out stays text.
        self._sanitizes = bool(getattr(self._templates, "sanitize_control_tokens", False))
        self._escaped: frozenset[str] = frozenset()  # the markers that we keep as text ourselves
        if self.tool_format.calls.history.escapes_markers and not self._sanitizes:
            added = self._backend.get_added_tokens_decoder().values()
            controls = [token.content for token in added if token.special or token.content in template]
            self._escaped = frozenset([*controls, *self.tool_format.tokens, *markers_in(*self.tool_format.think or ())])

    def as_json(self) -> str:
        return str(self._backend.to_str())

    def differs_from(self, other: "Tokenizer") -> int | None:
        """Returns the first id that both tokenizers have and spell differently, if there is one."""
        ids = list(range(min(self.vocab_size, other.vocab_size)))
        return next(
            (id for id, (a, b) in enumerate(zip(self.names(ids), other.names(ids), strict=True)) if a != b), None
        )

    def encode(self, prompt: str | Chat, most: int, encoding: Encoding = DEFAULT_ENCODING) -> list[int] | None:
        """Returns the ids. For a long text of more than about `most` tokens it stops early, and returns None."""
        asked = encoding.add_special_tokens
        if isinstance(prompt, str):
            # A plain prompt keeps its markers, and all of its other characters.
            text = escape_markers(prompt, ()) if self._escaped else prompt
        elif self._sanitizes:  # which transformers does only if it both renders and tokenizes, with no way to stop it
            if prompt.size > SLICE_CHARACTERS and self._is_far_too_long(self._render(prompt, encoding), most):
                return None
            return [*self._ids("", add_start=bool(asked)), *self._render(prompt, encoding, tokenize=True)]
        else:
            text = self._render(prompt, encoding)
        if encoding.keep:
            text = self._truncated(text, min(encoding.keep, most), encoding)
        elif self._is_far_too_long(text, most):
            return None
        return self._ids(text, add_start=isinstance(prompt, str) if asked is None else asked)

    def encode_plain(self, text: str) -> list[int]:
        """Returns a short text's ids, with no token added before or after them."""
        return self._ids(text, add_start=False)

    def added_around(self, texts: int) -> list[list[int]]:
        """Returns the tokens that are added before, between and after one text or a pair of texts."""
        encoded = self._backend.encode(*["a"] * texts)
        added: list[list[int]] = [[] for _ in range(texts + 1)]
        place = 0
        for id, text in zip(encoded.ids, encoded.sequence_ids, strict=True):
            if text is None:
                added[place].append(id)
            else:
                place = text + 1
        return added

    @property
    def chat_template(self) -> str:
        return str(self._templates.chat_template or "")

    def render_as_given(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        """Returns the template's text for messages whose roles need not be a chat's, such as a query and a document."""
        try:
            return str(self._templates.apply_chat_template(messages, tokenize=False, **variables))
        except Exception as error:  # a template is a program, and its message may quote the texts
            raise InvalidArgument(f"the model's chat template refused the input with {type(error).__name__}") from None

    def _is_far_too_long(self, text: str, most: int) -> bool:
        """Counts the tokens of a text of several slices, a slice at a time, until they pass `most`."""
        slices = (text[start : start + SLICE_CHARACTERS] for start in range(0, len(text), SLICE_CHARACTERS))
        totals = accumulate(len(self._ids(one, add_start=False)) for one in slices)
        return len(text) > SLICE_CHARACTERS and any(total > most for total in totals)

    def _truncated(self, text: str, tokens: int, encoding: Encoding) -> str:
        """Returns enough of the text for so many tokens, and for the cut to be far from them."""
        size = SLICE_CHARACTERS
        while size < len(text) and len(self._ids(text[encoding.kept(size)], False)) < tokens + 256:
            size *= 2
        return text[encoding.kept(size)]

    def _ids(self, text: str, add_start: bool) -> list[int]:
        first, *others = split_escaped(text) if self._escaped else [text]
        # Unlike `encode`, the batch form lets other threads run.
        pieces = self._backend.encode_batch_fast([first], add_special_tokens=add_start)
        if others:
            pieces += self._backend.encode_batch_fast(others, add_special_tokens=False)
        return [id for piece in pieces for id in piece.ids]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens))

    def names(self, ids: list[int]) -> list[str]:
        """Returns the tokens as the vocabulary spells them."""
        return [self._backend.id_to_token(id) or "" for id in ids]

    def save(self, folder: Path) -> None:
        """Saves the tokenizer and the template in use. Several named ones stay in the config, with no subfolder."""
        self._templates.save_pretrained(folder, save_jinja_files=not isinstance(self._templates.chat_template, dict))

    def changed_files(self) -> dict[str, str]:
        """Returns the files that another program needs, in place of the folder's, to make the same tokens."""
        is_changed = _is_mended(self._backend) or (self.folder / VOCABULARY).exists()
        files = {"tokenizer.json": self.as_json()} if is_changed else {}
        if self._templates.chat_template != self._stored_template:
            files["chat_template.jinja"] = self._templates.chat_template
        return files

    def describe(self) -> dict[str, Any]:
        special = {name: getattr(self._templates, name) for name in ("bos_token", "eos_token", "pad_token")}
        facts = {"tokenizer_class": type(self._templates).__name__, "vocab_size": self.vocab_size}
        return facts | special | {"chat_template": self._templates.chat_template}

    def _token_text(self, id: int) -> TokenText:
        anchor = [] if self.anchor is None else [self.anchor]
        start = len(self.decode(anchor, False))
        text = self.decode([*anchor, id], False)[start:]
        data = _bytes_of(*self.names([id])) if "\ufffd" in text else text.encode()
        return TokenText(text, data, special=bool(text) and not self.decode([*anchor, id], True)[start:])

    def _render(self, chat: Chat, encoding: Encoding, tokenize: bool = False) -> Any:
        """Returns the text, or with `tokenize` the ids."""
        if reserved := self._reserved.intersection(chat.chat_template_kwargs):
            raise InvalidArgument(f"chat_template_kwargs cannot set {min(reserved)}")
        if not self._templates.chat_template:
            raise InvalidArgument(
                "chat needs a chat template and this model has none; send a prompt, or use --chat-template"
            )
        restrictions = self._restrictions(bool(chat.tools))
        messages, tools = for_template(
            chat, self.tool_format, restrictions, encoding.continue_final_message, self._escaped
        )
        try:
            return self._templates.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=encoding.add_generation_prompt,
                continue_final_message=encoding.continue_final_message,
                tokenize=tokenize,
                return_dict=False,
                **template_variables(chat, self.tool_format, restrictions),
            )
        except Exception as error:  # a template is a program, and may raise anything
            reason = brief(error)
            if any(len(text := brief(entry["content"], 20)[:20]) > 3 and text in reason for entry in chat.messages):
                reason = "its message quotes the conversation, and is withheld"
            raise InvalidArgument(f"the model's chat template refused the chat: {reason}") from None

    def _find_restrictions(self, with_tools: bool) -> Restrictions:
        def render(messages: Any, tools: Any, variables: dict[str, Any]) -> str:
            apply = self._templates.apply_chat_template
            return str(apply(messages, tools, add_generation_prompt=True, tokenize=False, **variables))

        return find_restrictions(render, str(self._templates.chat_template), self.tool_format.knows_tools, with_tools)


def _load(folder: Path) -> Any:
    """Some of Mistral's tokenizers were published with another model's regex, which transformers mends if asked."""
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=True)
    if _is_mended(loaded.backend_tokenizer) and loaded.backend_tokenizer.token_to_id("Ġ") is None:
        # transformers goes by the model's type and the vocabulary's size, and would break a SentencePiece vocabulary.
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=False)
    return loaded


def _is_mended(backend: Any) -> bool:
    return bool(getattr(backend, "fix_mistral_regex", False))


def _processor_template(folder: Path) -> str | None:
    """A model that also takes images may have its template only in this file, which transformers' tokenizers skip."""
    if not (path := folder / "chat_template.json").exists():
        return None
    if not isinstance(template := read_json_object(path).get("chat_template"), str):
        raise InvalidArgument(f"{path} has no chat_template; mend it, or use --chat-template")
    return template


def _bytes_of(name: str) -> bytes:
    """A vocabulary spells a lone byte as <0xE2>, or spells every byte with one character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if re.fullmatch("<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    values = {character: byte for byte, character in bytes_to_unicode().items()}
    return bytes(map(values.__getitem__, name)) if set(name) <= values.keys() else name.encode()
