"""Text and chats to token ids, and back."""

from itertools import accumulate
from pathlib import Path

from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.params import Chat

PIECE = 2**17  # characters; tokenizing takes a few hundred bytes for each


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers import AutoTokenizer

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
        if chat_template:
            self._templates.chat_template = chat_template
            try:
                self._templates.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
            except TemplateSyntaxError as error:
                raise InvalidArgument(f"--chat-template, line {error.lineno}: {brief(error.message)}") from None
            except Exception:  # it parses; whether it takes a given conversation is that request's affair
                pass

    def encode(self, prompt: str | Chat, most: int) -> list[int] | None:
        """None for a long text of more than about `most` tokens, found without tokenizing much more than those."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if len(text) > PIECE:
            counts = (len(self._ids(text[start : start + PIECE], False)) for start in range(0, len(text), PIECE))
            if any(total > most for total in accumulate(counts)):
                return None
        # A template writes its own start token, so the tokenizer must not add a second.
        return self._ids(text, add_start=isinstance(prompt, str))

    def _ids(self, text: str, add_start: bool) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_start)[0].ids)

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens))

    def _render(self, chat: Chat) -> str:
        if not self._templates.chat_template:
            raise InvalidArgument(
                "chat needs a chat template and this model has none; send a prompt, or use --chat-template"
            )
        try:
            return str(self._templates.apply_chat_template(chat.messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program, and may raise anything
            reason = brief(error)
            if any(len(text := brief(entry["content"], 20)[:20]) > 3 and text in reason for entry in chat.messages):
                reason = "its message quotes the conversation, and is withheld"
            raise InvalidArgument(f"the model's chat template refused the chat: {reason}") from None
