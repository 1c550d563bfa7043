"""Lays out the prompts of embeddings and of reranking as the model expects them, and finishes the engine's vectors."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import dropwhile
from typing import Literal, NamedTuple

import numpy as np

from jaxserve.config.model import ModelSpec
from jaxserve.core.pooling import EmbeddingInput, EmbeddingParams, Pooling, PoolingInput, RerankParams
from jaxserve.processing.pooling_config import PoolingConfig
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.checks import check_text
from jaxserve.utils.errors import InvalidArgument, brief

# Qwen3-Reranker was trained on this prompt, and its first release has it in none of its files.
QWEN_TURN = "<|im_start|>"
QWEN_START = (
    f"{QWEN_TURN}system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    f'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n{QWEN_TURN}user\n'
)
QWEN_END = f"<|im_end|>\n{QWEN_TURN}assistant\n<think>\n\n</think>\n\n"
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

PAIR_ROLES = "query", "document"
PLACEHOLDERS = "\ufdd1", "\ufdd2"  # code points that Unicode keeps for a program's own use


class Layout(NamedTuple):
    parts: list[str | list[int]]  # which are tokenized one by one, with nothing added
    ending: list[int]  # the last tokens, which truncation keeps


class Scoring(NamedTuple):
    """Says how a model scores a query and a document that it reads together."""

    logits: tuple[int, ...]  # the score is the first, less any second
    prompt: Literal["template", "pair", "qwen"]


class Pooler:
    def __init__(self, config: PoolingConfig, spec: ModelSpec, tokenizer: Tokenizer | None, pad_id: object) -> None:
        self.config = config
        self._spec = spec
        self._optional_tokenizer = tokenizer
        self._pad_id = pad_id
        self._modes = config.modes or ("lasttoken",)
        self.width = len(self._modes) * spec.hidden_size  # of the engine's vector

    @property
    def is_for_retrieval(self) -> bool:
        """Whether the folder says that this is an embedding model or a reranker."""
        return bool(self.config.modes or self.config.logit_ids or self._spec.score_head)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._optional_tokenizer is None:
            raise InvalidArgument("this model has no tokenizer, so it embeds only token ids; or use --tokenizer")
        return self._optional_tokenizer

    # Embeddings

    def embedding_inputs(self, inputs: Sequence[EmbeddingInput], params: EmbeddingParams) -> list[PoolingInput]:
        config = self.config
        if (params.dimensions or 0) > (most := min(self.width, config.dimensions or self.width)):
            raise InvalidArgument(f"dimensions must be at most this model's {most}")
        if params.prompt_name and params.prompt_name not in config.prompts:
            known = f"it has {', '.join(config.prompts)}" if config.prompts else "its folder names none"
            raise InvalidArgument(f"this model has no prompt named {brief(params.prompt_name, 60)!r}; {known}")
        if params.prompt_name and not all(isinstance(one, str) for one in inputs):
            raise InvalidArgument("prompt_name needs texts, since token ids are used exactly as given")
        instruction = config.prompts[params.prompt_name] if params.prompt_name else config.default_prompt
        keep = params.truncate_prompt_tokens
        return [
            PoolingInput((check_text("input", one),), instruction, keep, params.add_special_tokens is not False)
            if isinstance(one, str)
            else PoolingInput(one, keep=keep)
            for one in inputs
        ]

    def embedding(self, pooled: bytes, params: EmbeddingParams) -> np.ndarray:
        """Returns float32. A vector that `dimensions` shortens is normalized again, as at OpenAI."""
        normalize = self.config.normalize if params.normalize is None else params.normalize
        vector = np.frombuffer(pooled, np.float32).astype(np.float64)[: params.dimensions]
        return (_unit(vector) if normalize else vector)[: self.config.dimensions].astype(np.float32)

    # Reranking

    @cached_property
    def _scoring(self) -> Scoring | None:
        """None for a model that ranks by the similarity of embeddings."""
        config = self.config
        if config.modes:
            return None
        template = self._tokenizer.chat_template
        names_roles = all(re.search(f"""["']{role}["']""", template) for role in PAIR_ROLES)
        in_template = names_roles or bool(config.message_format)
        if stated := (0,) if self._spec.score_head else config.logit_ids:
            return Scoring(stated, "template" if in_template else "pair")
        words = [self._tokenizer.encode_plain(word) for word in ("yes", "no")]
        if any(len(ids) != 1 or ids[0] >= self._spec.vocab_size for ids in words):
            return None
        logits = words[0][0], words[1][0]
        if in_template:
            return Scoring(logits, "template")
        is_qwen = self._spec.family.startswith("qwen3") and len(self._tokenizer.encode_plain(QWEN_TURN)) == 1
        return Scoring(logits, "qwen") if is_qwen else None

    def rerank_inputs(self, query: str, documents: Sequence[str], params: RerankParams) -> list[PoolingInput]:
        """Returns an input for each document, after one for the query if that is embedded by itself."""
        config = self.config
        keep = params.truncate_prompt_tokens
        query = check_text("query", query)
        documents = [check_text("each of documents", document) for document in documents]
        own = None if params.instruction is None else check_text("instruction", params.instruction)
        if self._scoring:
            instruction = config.default_prompt if own is None else own
            return [PoolingInput((query, document), instruction, keep) for document in documents]
        for_query, for_documents = (config.prompts.get(role) or config.default_prompt for role in PAIR_ROLES)
        first = self._ranked_text(query, for_query if own is None else own, keep)
        return [first, *(self._ranked_text(document, for_documents, keep) for document in documents)]

    def _ranked_text(self, text: str, instruction: str, keep: int | None) -> PoolingInput:
        """A text that would have no token is read as a space, so that one empty document does not fail the rest."""
        has_tokens = text or instruction or self.config.message_format or any(self.added_tokens)
        return PoolingInput((text if has_tokens else " ",), instruction, keep)

    def scores(self, pooled: Sequence[bytes], params: RerankParams) -> list[float]:
        """Takes the vectors of `rerank_inputs`, and returns each document's score."""
        if self._scoring:
            logits = [np.frombuffer(one, np.float32).tolist() for one in pooled]
            margins = [yes - sum(no) for yes, *no in logits]
            return list(map(_sigmoid, margins)) if params.use_activation else margins
        query, *documents = (self.embedding(one, EmbeddingParams()) for one in pooled)
        return [self._similarity(query, document) for document in documents]

    def _similarity(self, query: np.ndarray, document: np.ndarray) -> float:
        match self.config.similarity:
            case "cosine":
                return float(_unit(query) @ _unit(document))
            case "dot":
                return float(query @ document)
        return -float(np.linalg.norm(query - document, 2 if self.config.similarity == "euclidean" else 1))

    # For the input processor

    @cached_property
    def added_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that a text gets before and after it."""
        before, after = self._tokenizer.added_around(1)
        return before, after or (self._tokenizer.end_ids[:1] if self.config.adds_end_token else [])

    def lay_out(self, given: PoolingInput) -> Layout:
        if isinstance(given.content, list):
            return Layout([given.content], [])
        if len(given.content) == 2:
            return self._lay_out_pair(given.instruction, *given.content)
        if self.config.message_format and self.config.modes:
            return self._through_template(given.instruction, ("user",), given.content)
        before, after = self.added_tokens if given.add_special_tokens else ([], [])
        return Layout([before, given.instruction + given.content[0], after], after)

    def _lay_out_pair(self, instruction: str, query: str, document: str) -> Layout:
        assert self._scoring
        if self._scoring.prompt == "template":
            return self._through_template(instruction, PAIR_ROLES, (query, document))
        if self._scoring.prompt == "pair":
            before, between, after = self._tokenizer.added_around(2)
            return Layout([before, instruction + query, between, document, after], after)
        text = query + document  # for a caller who has written the prompt out, as vLLM once required
        if not query.startswith(QWEN_START):
            lines = f"<Instruct>: {instruction or QWEN_INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
            text = QWEN_START + lines + QWEN_END
        return Layout([text], self._tokenizer.encode_plain(QWEN_END))

    def _through_template(self, instruction: str, roles: Sequence[str], texts: Sequence[str]) -> Layout:
        def render(contents: Sequence[str]) -> str:
            turns = [("system", instruction)] * bool(instruction) + list(zip(roles, contents, strict=False))
            is_structured = self.config.message_format == "structured"
            messages = [
                {"role": role, "content": [{"type": "text", "text": text}] if is_structured else text}
                for role, text in turns
            ]
            return self._tokenizer.render_as_given(messages, self.config.template_variables)

        outline = render(PLACEHOLDERS)
        places = [outline.rfind(placeholder) for placeholder in PLACEHOLDERS[: len(texts)]]
        if min(places) < 0:
            raise InvalidArgument(f"the chat template drops the roles {', '.join(roles)}; use --chat-template")
        return Layout([render(texts)], self._tokenizer.encode_plain(outline[max(places) + 1 :]))

    def pooling_for(self, given: PoolingInput, ids: list[int]) -> tuple[list[int], Pooling]:
        """Returns the tokens to compute, and how to pool them."""
        if isinstance(given.content, tuple) and len(given.content) == 2:
            assert self._scoring
            if self._spec.score_head:  # transformers reads the last token that is not padding
                ids = list(dropwhile(lambda id: id == self._pad_id, reversed(ids)))[::-1] or ids[:1]
            return ids, Pooling(logits=self._scoring.logits)
        first = 0
        if given.instruction and not (self.config.include_prompt or self.config.message_format):
            before = self.added_tokens[0] if given.add_special_tokens else []
            first = len(before) + len(self._tokenizer.encode_plain(given.instruction))
        return ids, Pooling(self._modes, min(first, len(ids) - 1))


def _sigmoid(logit: float) -> float:
    return math.exp(-np.logaddexp(0, -logit))


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
