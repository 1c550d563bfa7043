"""Checks a request against the model and the engine's shapes, and fills in its defaults."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from jaxserve.config.model import ModelSpec
from jaxserve.core.chat import Chat
from jaxserve.core.messages import RequestSpec, Sampling, ThoughtLimit
from jaxserve.core.params import CheckedPrompt, Prompt, SamplingParams, check_prompt, prompt_size
from jaxserve.core.pooling import PoolingInput
from jaxserve.core.shapes import Shapes
from jaxserve.processing.served_model import ServedModel
from jaxserve.processing.token_rules import encode_bans, limit_thought
from jaxserve.text.grammar import describe_grammar
from jaxserve.text.grammar_check import CheckResult, GrammarChecker
from jaxserve.text.reply_parser import ReplyForm, reply_form, thinks_after
from jaxserve.text.tokenizer import DEFAULT_ENCODING, Encoding
from jaxserve.utils.errors import ContextLengthExceeded, Error, InvalidArgument, QueueFull, error_for

PROMPT_END = 16  # tokens that show whether a template has opened a thought
GREEDY = Sampling(temperature=0)  # the cheapest way to make a token that is thrown away


class ProcessedRequest(NamedTuple):
    """A request in token ids that fits the engine, with its defaults filled in."""

    spec: RequestSpec  # of sample 0, without its id
    params: SamplingParams
    form: ReplyForm | None = None
    # Starts or joins the check of its grammar. None if it has no grammar, or once that is in the spec.
    check_grammar: Callable[[], AbstractContextManager[Future[CheckResult]]] | None = None
    pooled_width: int = 0  # of its vector, if it has a pooling

    def wait_for_grammar(self) -> "ProcessedRequest":
        """Blocks until the grammar, if there is one, has been checked, and returns the request with it."""
        if self.check_grammar is None:
            return self
        with self.check_grammar() as result:
            return self.with_grammar(result.result())

    def with_grammar(self, result: CheckResult) -> "ProcessedRequest":
        """Returns the request with its checked grammar in the spec, or raises the error that the check found."""
        if isinstance(result, QueueFull):
            raise QueueFull(str(result), retry_seconds=result.retry_seconds)
        if isinstance(result, Error):  # a copy, since others may share it
            raise error_for(result.code, str(result))
        sampling = replace(self.spec.sampling, grammar=result.text, slow_grammar=result.slow)
        return self._replace(spec=replace(self.spec, sampling=sampling), check_grammar=None)

    @property
    def least_tokens(self) -> int:
        """Returns how many tokens each sample is sure to make."""
        can_stop = self.spec.stop_ids or self.params.stop
        return self.spec.sampling.min_tokens if can_stop else self.spec.max_total_tokens - len(self.spec.prompt)

    @property
    def samples(self) -> int:
        return self.params.n or 1


class InputProcessor:
    def __init__(self, model: ServedModel, shapes: Shapes, loaded: ModelSpec | None = None) -> None:
        """`loaded` is the engine's spec, which has what only the weights could tell."""
        self._headless = (loaded or model.start.spec).headless
        self.context = shapes.context
        self._model = model
        self._grammar_checker = GrammarChecker()
        self._vocab_size = model.start.vocab_size
        # The prompts of one call have the same bans.
        self._encode_bans = lru_cache(maxsize=1)(partial(encode_bans, model.tokenizer, self._vocab_size))
        self._seeds = random.Random(model.start.options.seed)
        by_pool = ", all that the KV pool holds" if shapes.most_pages(shapes.context + 1) > shapes.pages else ""
        self._context_source = f"max_model_len{by_pool}"

    def encode(self, prompt: Prompt, encoding: Encoding = DEFAULT_ENCODING) -> list[int]:
        """Returns the prompt's token ids. It is slow for long text, and safe to call from any thread."""
        if isinstance(prompt, PoolingInput):
            return self._encode_for_pooling(prompt)
        if not encoding.keep:
            return self._encode(self._check(prompt), encoding)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            prompt = prompt[encoding.kept(encoding.keep)]
        return self._encode(self._check(prompt), encoding)[encoding.kept(encoding.keep)]

    def _encode_for_pooling(self, given: PoolingInput) -> list[int]:
        """Truncation cuts the end of the text, and keeps the tokens that the model expects after it."""
        pooler = self._model.pooler
        parts, ending = pooler.lay_out(given)
        most = min(self.context - 1, pooler.config.longest or self.context)  # the engine also samples one token
        keep = most if given.keep == -1 else given.keep and min(given.keep, most)
        if keep is not None and keep <= len(ending):
            raise InvalidArgument(f"truncate_prompt_tokens must be -1 or at least {len(ending) + 1}, not {keep}")
        encoding = Encoding(add_special_tokens=False, keep=keep and keep + 1, keep_start=True)
        ids = [id for part in parts for id in self.encode(part, encoding)]
        if keep and len(ids) > keep:
            if isinstance(given.content, tuple) and len(given.content) == 2:
                parts, _ = pooler.lay_out(dataclasses.replace(given, content=(given.content[0], "")))
                if sum(len(self.encode(part, encoding)) for part in parts) >= keep:
                    raise InvalidArgument(f"the query and its prompt leave none of {keep} tokens for a document")
            return ids[: keep - len(ending)] + ending
        if len(ids) > most:
            source = "max_model_len less one" if most == self.context - 1 else "as the model's folder states"
            raise ContextLengthExceeded.of(
                most, f"an input has {len(ids)}; set truncate_prompt_tokens to -1 to cut it", source
            )
        return ids

    def _check(self, prompt: Prompt) -> CheckedPrompt:
        items = prompt.messages if isinstance(prompt, Chat) else prompt
        if not isinstance(items, str) and isinstance(items, Sized) and len(items) > self.context:
            raise self._too_long("the prompt is longer")
        return check_prompt(prompt)

    def _encode(self, checked: CheckedPrompt, encoding: Encoding) -> list[int]:
        if isinstance(checked, list):
            return checked
        tokenizer = self._model.tokenizer
        if tokenizer is None:
            raise InvalidArgument("this model has no tokenizer, so the prompt must be token ids; or use --tokenizer")
        if not checked:
            return []
        self.refuse_hopeless(checked, encoding)
        # Twice the context, since tokenizing the text in parts adds tokens. `process` applies the exact limit.
        if (ids := tokenizer.encode(checked, 2 * max(self.context, encoding.room), encoding)) is None:
            raise self._cannot_fit(checked, encoding)
        return ids

    def refuse_hopeless(self, prompt: str | Chat | PoolingInput, encoding: Encoding) -> None:
        """Raises if the prompt would be too long even if all of its tokens were the longest."""
        truncates = prompt.keep if isinstance(prompt, PoolingInput) else encoding.keep
        tokenizer = self._model.tokenizer
        room = max(self.context, encoding.room)
        if tokenizer and not truncates and prompt_size(prompt) > room * tokenizer.longest_token:
            raise self._cannot_fit(prompt, encoding)

    def _cannot_fit(self, prompt: str | Chat | PoolingInput, encoding: Encoding) -> InvalidArgument:
        cause = f"the prompt has {prompt_size(prompt)} characters, which cannot fit"
        if encoding.room > self.context:
            return InvalidArgument(f"{cause} the limit of {encoding.room} tokens")
        return self._too_long(cause)

    def process(
        self,
        prompt: Prompt,
        params: SamplingParams,
        priority: int = 0,
        cache_salt: str = "",
        tenant: str = "",
        ids: list[int] | None = None,
    ) -> ProcessedRequest:
        """Tokenizes the prompt, unless its `ids` are given, and raises if the request could never run."""
        if isinstance(prompt, PoolingInput):
            ids = self._encode_for_pooling(prompt) if ids is None else ids
        elif self._headless:
            raise InvalidArgument("this model has no head, so it writes no text; ask it for embeddings or scores")
        elif ids is None:
            prompt = self._check(prompt)
            ids = self._encode(prompt, DEFAULT_ENCODING)
        if not ids:
            raise InvalidArgument("the prompt is empty")
        self._check_ids("the prompt", ids)
        if isinstance(prompt, PoolingInput):
            ids, pooling = self._model.pooler.pooling_for(prompt, ids)
            salt = self._salt(cache_salt, ids)
            spec = RequestSpec(
                0, ids, len(ids) + 1, GREEDY, priority=int(priority), salt=salt, tenant=tenant, pooling=pooling
            )
            return ProcessedRequest(spec, params, pooled_width=len(pooling.logits) or self._model.pooler.width)
        stop_ids = frozenset(params.stop_token_ids or ())
        self._check_ids("stop_token_ids", stop_ids)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        if params.stop and self._model.tokenizer is None:
            raise InvalidArgument("stop needs a tokenizer and this model has none; use stop_token_ids")

        layers = {"seed": self._seeds.getrandbits(64)}, vars(self._model.defaults), vars(params)
        values: dict[str, Any] = {name: value for layer in layers for name, value in layer.items() if value is not None}
        if suppressed := self._model.defaults.logit_bias:
            values["logit_bias"] = {**suppressed, **(params.logit_bias or {})}
        max_total_tokens = len(ids) + self._output_room(len(ids), params)
        form = None
        if isinstance(prompt, Chat) and (tokenizer := self._model.tokenizer):
            form = reply_form(prompt, tokenizer.tool_format, tokenizer.decode(ids[-PROMPT_END:], False))
        if (grammar := describe_grammar(params, form)) and not (self._model.tokenizer and self._model.end_ids):
            raise InvalidArgument("constrained output needs a tokenizer and an end token, and this model lacks one")
        values["allowed"], values["bad_words"] = self._encode_bans(params.allowed_token_ids, params.bad_words)
        values["thought_limit"] = self._limit_thought(prompt, ids, params.thinking_token_budget)
        sampling = Sampling(**{name: values[name] for name in Sampling.__struct_fields__ if name in values})
        stop_ids |= frozenset() if params.ignore_eos and not grammar else self._model.end_ids
        salt = self._salt(cache_salt, ids)
        spec = RequestSpec(0, ids, max_total_tokens, sampling, stop_ids, int(priority), salt, tenant=tenant)
        return ProcessedRequest(spec, params, form, partial(self._grammar_checker.join, grammar) if grammar else None)

    def _salt(self, given: str, ids: list[int]) -> str:
        return f"{given}\0{len(ids)}" if len(ids) > self._model.start.spec.longest_sharing_prompt else given

    def _limit_thought(self, prompt: Prompt, ids: list[int], budget: int | None) -> ThoughtLimit | None:
        if budget is None or budget < 0 or not (tokenizer := self._model.tokenizer):
            return None
        thinks = thinks_after(tokenizer.decode(ids[-PROMPT_END:], False), tokenizer.tool_format)
        limit = limit_thought(tokenizer, budget, thinks, may_call=not isinstance(prompt, Chat) or bool(prompt.callable))
        if limit and not self._model.end_ids:
            raise InvalidArgument("thinking_token_budget needs an end token, and this model lacks one")
        for closing in limit.closings if limit else ():
            self._check_ids("the marker that closes a thought", closing)
        return limit

    def clip_max_tokens(self, params: SamplingParams, prompt: int) -> SamplingParams:
        """Lowers `max_tokens` to the room that a prompt of so many tokens leaves, where `process` would refuse it."""
        room = max(self.context - prompt, params.min_tokens or 1)
        return dataclasses.replace(params, max_tokens=room) if (params.max_tokens or 0) > room else params

    def _output_room(self, prompt: int, params: SamplingParams) -> int:
        room = self.context - prompt
        if room < 1:
            raise self._too_long(f"the prompt has {prompt} tokens, which leaves no room for output")
        for name, count in ("max_tokens", params.max_tokens), ("min_tokens", params.min_tokens):
            if count and count > room:
                raise self._too_long(f"the prompt's {prompt} tokens plus {name} {count} exceed it")
        return params.max_tokens or max(min(self._model.defaults.max_tokens or room, room), params.min_tokens or 0)

    def _too_long(self, cause: str) -> ContextLengthExceeded:
        return ContextLengthExceeded.of(self.context, cause, self._context_source)

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (highest := max(ids, default=0)) >= self._vocab_size:
            raise InvalidArgument(f"{name} has token id {highest}, outside the vocabulary of {self._vocab_size}")
