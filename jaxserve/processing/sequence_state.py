"""Turns the tokens of one sample into chunks of text, and ends the sample at a stop string."""

from dataclasses import replace

from jaxserve.core.messages import EngineOutput
from jaxserve.core.outputs import Chunk, FinishReason, Logprob, Usage
from jaxserve.core.params import CONSTRAINTS
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.text.detokenizer import Detokenizer
from jaxserve.text.reply_parser import ReplyParser
from jaxserve.text.stops import StopStrings
from jaxserve.text.tokenizer import Tokenizer


class SequenceState:
    def __init__(self, request: ProcessedRequest, index: int, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.prompt_tokens = len(request.spec.prompt)
        self.generated = 0
        self.last_token_at: float | None = None
        self._spec = request.spec
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.params.skip_special_tokens)
        self._stops = StopStrings(request.params.stop or ())
        self._cached_tokens = 0
        constrained = any(getattr(request.params, name) for name in CONSTRAINTS)
        self._parser = request.form and ReplyParser(request.form, constrained)
        # The parser needs its markers, even those that are special tokens.
        self._markers = {id: word for word, id in request.form.tool_format.tokens.items()} if request.form else {}

    def advance(self, output: EngineOutput) -> Chunk:
        """Returns the chunk for new tokens. At a stop string it ends the sample before the engine does."""
        prompt_logprobs = []
        if self.generated == self.index == 0 and self._spec.sampling.prompt_logprobs is not None:
            prompt_logprobs = [Logprob(self._spec.prompt[0], None), *output.prompt_logprobs]
        if not self.generated:  # a later engine would count the output too
            self._cached_tokens = output.cached_tokens
        text = ""
        tokens = []
        for token in output.tokens:
            tokens.append(token)
            self.generated += 1
            if self._detokenizer and token not in self._spec.stop_ids:
                text += self._release(self._markers.get(token) or self._detokenizer.push(token))
            if self._stops.matched:
                break
        chunk = Chunk(self.index, text, tokens, output.logprobs[: len(tokens)], prompt_logprobs)
        if self._stops.matched:
            return self.end(FinishReason.STOP, chunk)
        return self.end(FinishReason(output.ending), chunk) if output.ending else self._split(chunk)

    def end(self, reason: FinishReason, chunk: Chunk | None = None) -> Chunk:
        """Returns the last chunk, with whatever text was held back."""
        chunk = chunk or Chunk(self.index)
        text = chunk.text
        if self._detokenizer and not self._stops.matched:
            text += self._release(self._detokenizer.flush()) + self._stops.held
        last = replace(
            chunk,
            text=text,
            finish_reason=FinishReason.STOP if self._stops.matched else reason,
            matched_stop=self._stops.matched,
            usage=Usage(self.prompt_tokens, self.generated, self._cached_tokens),
        )
        return self._split(last)

    def _split(self, chunk: Chunk) -> Chunk:
        return self._parser.split(chunk) if self._parser else chunk

    def _release(self, text: str) -> str:
        return self._stops.push(text, armed=self.generated > self._spec.sampling.min_tokens)
