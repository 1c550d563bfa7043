"""Holds the live requests, and turns the engine's outputs into their chunks. It does no I/O."""

import dataclasses
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from hashlib import blake2b

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, EngineOutput, EngineOutputs, RequestSpec, Stats
from jaxserve.core.outputs import Chunk, FinishReason, Logprob, PooledChunk, Usage, join
from jaxserve.core.params import CONSTRAINTS
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import mib
from jaxserve.processing.stats import CallRecord, IterationStats
from jaxserve.text.detokenizer import Detokenizer, StopStrings
from jaxserve.text.reply_parser import ReplyParser
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.errors import Error, QueueFull, error_for

MOST_MERGED = 1024  # chunks; with 20 alternatives a token, that stays far below gRPC's 4 MiB a message
LARGE = 8192  # the start cost in tokens up to which a request keeps its place in the queue
CACHED_TOKENS_A_TOKEN = 16  # a later sample's prompt is cached, and counts as so many times shorter

LATE = "the server is too busy to answer within the call's deadline or --target-ttft-ms; try again later"
DEAD_END = "the output came to a place where bad_words, allowed_token_ids and any grammar together allow no token"

type RequestKey = tuple[str, str]  # a tenant, and one of its request ids


class SequenceState:
    """Turns the tokens of one sample into chunks of text, and ends the sample at a stop string."""

    def __init__(self, request: ProcessedRequest, index: int, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self.prompt_tokens = len(request.spec.prompt)
        self.generated = 0
        self.last_token_at: float | None = None
        self.weights_version = 0  # of its last token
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
        version = output.weights_version
        if output.pooled:
            usage = Usage(self.prompt_tokens, 0, output.cached_tokens)
            return PooledChunk(
                finish_reason=FinishReason.STOP, usage=usage, weights_version=version, pooled=output.pooled
            )
        self.weights_version = version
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
        chunk = Chunk(
            self.index, text, tokens, output.logprobs[: len(tokens)], prompt_logprobs, weights_version=version
        )
        if self._stops.matched:
            return self.end(FinishReason.STOP, chunk)
        return self.end(FinishReason(output.ending), chunk) if output.ending else self._split(chunk)

    def end(self, reason: FinishReason, chunk: Chunk) -> Chunk:
        """Returns the last chunk, with whatever text was held back."""
        text = chunk.text
        if self._detokenizer and not self._stops.matched:
            text += self._release(self._detokenizer.flush()) + self._stops.held
        last = dataclasses.replace(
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


class RequestState:
    """One request, with its `n` samples. Unread chunks wait here, so a slow reader holds up nobody."""

    def __init__(self, request: ProcessedRequest, record: CallRecord, samples: dict[int, SequenceState]) -> None:
        self.request = request
        self.record = record
        self.key = record.tenant, record.request_id
        self.unfinished = samples  # by engine id
        self.unsent = list(samples)[1:]  # these start after sample 0's first token, to find its pages in the cache
        self.error: Error | None = None
        self.unread: dict[int, deque[Chunk]] = {}  # by index, longest waiting first
        self.backlog = 0  # the bytes of the unread chunks
        self.token_size = sizes.of_token(request)
        self.turns: list[int] = []  # the `RequestSpec.turn` of each sample

    @property
    def done(self) -> bool:
        return not (self.unfinished or self.unread or self.error)

    def post(self, chunk: Chunk) -> None:
        self.unread.setdefault(chunk.index, deque()).append(chunk)
        self.backlog += sizes.CHUNK + len(chunk.token_ids) * self.token_size

    def read(self) -> Chunk | None:
        """Returns the next chunk, or None if there is none yet. An error is raised after the chunks before it."""
        if self.unread:
            index = next(iter(self.unread))
            chunks = self.unread.pop(index)
            count = min(len(chunks), MOST_MERGED)
            merged = join([chunks.popleft() for _ in range(count)])
            self.backlog -= count * sizes.CHUNK + len(merged.token_ids) * self.token_size
            if chunks:
                self.unread[index] = chunks
            return merged
        if isinstance(self.error, QueueFull):
            raise self.error
        if self.error:
            raise error_for(self.error.code, str(self.error))
        return None

    def spec_for(self, index: int, id: int) -> RequestSpec:
        sampling = self.request.spec.sampling
        if index:
            digest = blake2b(f"{sampling.seed} {index}".encode(), digest_size=8).digest()
            sampling = replace(sampling, seed=int.from_bytes(digest), prompt_logprobs=None)
        spec = replace(self.request.spec, id=id, sampling=sampling, turn=self.turns[index])
        return spec.accepted() if index else spec


def start_cost(request: ProcessedRequest, samples: int) -> int:
    """Returns about how many tokens' time it takes to start so many of a request's samples."""
    prompt = len(request.spec.prompt)
    return prompt + (samples - 1) * (prompt // CACHED_TOKENS_A_TOKEN)


def _delay(cost: int) -> int:
    """Rounds up, so that prompts of about one length, which may share a prefix, stay in order."""
    return 0 if cost <= LARGE else LARGE * math.ceil(cost / LARGE)


def _count_down(counts: Counter[str], tenant: str) -> None:
    counts[tenant] -= 1
    if not counts[tenant]:
        del counts[tenant]


class OutputProcessor:
    def __init__(
        self, send: Callable[[Command], None], tokenizer: Tokenizer | None, slots: int, most_unread: float = math.inf
    ) -> None:
        """`most_unread` is the bytes by which the reader of one call may fall behind."""
        self._most_unread = most_unread
        self._send = send
        self._tokenizer = tokenizer
        self._slots = slots
        self._ids = itertools.count()
        self._by_key: dict[RequestKey, dict[RequestState, None]] = {}  # the prompts of one HTTP request share a name
        self._by_id: dict[int, RequestState] = {}  # unfinished samples
        self._computed = 0  # tokens, which are the clock for `RequestSpec.turn`
        self._stats = Stats()
        # Samples, of the tenants that have any.
        self.unfinished_by_tenant = Counter[str]()
        self.unstarted_by_tenant = Counter[str]()  # those that have no token yet

    @property
    def unfinished(self) -> int:
        return len(self._by_id)

    @property
    def can_run(self) -> int:
        """How many samples do not count as waiting."""
        # Until the engine reports a queue behind running work, a burst or a batch that is filling may use every slot.
        return (self._stats.running if self._stats.waiting and self._by_id else 0) or self._slots

    def open(self, request: ProcessedRequest, record: CallRecord, earlier_cost: int = 0) -> RequestState:
        """Submits a request. `earlier_cost` is the `start_cost` of those before it in its call, whose id it shares."""
        if (record.tenant, record.request_id) in self._by_key and not earlier_cost:
            raise Error("a live request already has this request_id", "ALREADY_EXISTS")
        indices = range(request.samples)
        samples = {next(self._ids): SequenceState(request, index, self._tokenizer) for index in indices}
        state = RequestState(request, record, samples)
        state.turns = [self._computed + _delay(earlier_cost + start_cost(request, 1 + index)) for index in indices]
        self._by_key.setdefault(state.key, {})[state] = None
        self._by_id |= dict.fromkeys(samples, state)
        self.unfinished_by_tenant[record.tenant] += len(samples)
        self.unstarted_by_tenant[record.tenant] += len(samples)
        self._send(state.spec_for(0, next(iter(samples))))
        return state

    def close(self, state: RequestState) -> None:
        """Frees a request whose reader has done with it. It is safe to repeat."""
        self._cancel(state)
        state.unread.clear()

    def abort(self, tenant: str, request_id: str) -> list[RequestState]:
        """Ends the requests that have this id with a last chunk, and returns them."""
        states = list(self._by_key.get((tenant, request_id), ()))
        for state in states:
            for sequence in state.unfinished.values():
                version = sequence.weights_version if sequence.generated else state.record.weights_version
                state.post(sequence.end(FinishReason.ABORT, Chunk(sequence.index, weights_version=version)))
            self._cancel(state)
        return states

    def fail(self, error: Error, ids: Iterable[int] | None = None) -> list[RequestState]:
        """Ends the live requests that have these samples, or else all of them, and returns them."""
        live = self._by_id
        states = list(dict.fromkeys(live[id] for id in (live if ids is None else ids) if id in live))
        for state in states:
            self._fail(state, error)
        return states

    def deliver(self, outputs: EngineOutputs) -> tuple[list[RequestState], IterationStats]:
        """Takes one step's outputs. Returns the requests that have something new to read, and what was measured."""
        self._stats = outputs.stats
        self._computed += outputs.step.work.tokens if outputs.step else 0
        updated = []
        iteration = IterationStats()
        now = time.monotonic()
        for output in outputs.outputs:
            if state := self._by_id.get(output.id):  # otherwise it is a late output of a cancelled request
                self._advance(state, output, iteration, now)
                if state.unread or state.error:
                    updated.append(state)
        return updated, iteration

    def _advance(self, state: RequestState, output: EngineOutput, iteration: IterationStats, now: float) -> None:
        if output.ending == "refused" and state.record.first_token_at:  # another replica has begun on its call
            self._send(state.spec_for(0, output.id).accepted())
            return
        if output.ending == "refused":
            iteration.late_refusals += 1
            self._fail(state, QueueFull(LATE, retry_seconds=output.retry_seconds))
            return
        if output.ending == "non_finite":
            self._fail(state, Error("the model gave non-finite logits for this request"))
            return
        if output.ending == "bad_grammar":
            self._fail(state, Error(f"the grammar cannot be followed: {output.reason}", "INVALID_ARGUMENT"))
            return
        if output.ending == "dead_end":
            self._fail(state, Error(DEAD_END, "INVALID_ARGUMENT"))
            return
        for id in state.unsent:
            self._send(state.spec_for(state.unfinished[id].index, id))
        state.unsent = []
        sequence = state.unfinished[output.id]
        tenant = state.record.tenant
        if sequence.last_token_at is not None:
            iteration.inter_token_seconds.append(now - sequence.last_token_at)
        else:
            _count_down(self.unstarted_by_tenant, tenant)
            iteration.tenant_tokens[tenant] += sequence.prompt_tokens - output.cached_tokens
            if sequence.index == 0:
                iteration.add_first_token(state.record, sequence.prompt_tokens, output, now)
        iteration.tenant_tokens[tenant] += len(output.tokens)
        sequence.last_token_at = now
        state.record.completion_tokens += len(output.tokens)
        state.record.weights_version = output.weights_version
        chunk = sequence.advance(output)
        if chunk.finish_reason:
            self._retire(state, output.id, cancel=output.ending is None)
        state.post(chunk)
        if state.unfinished and state.backlog > self._most_unread:
            message = f"the reader is over {mib(self._most_unread)} behind (a quarter of --request-memory); read sooner"
            self._fail(state, Error(message, "RESOURCE_EXHAUSTED"))

    def _fail(self, state: RequestState, error: Error) -> None:
        self._cancel(state)
        state.error = error

    def _cancel(self, state: RequestState) -> None:
        for id in list(state.unfinished):
            self._retire(state, id, cancel=True)

    def _retire(self, state: RequestState, id: int, *, cancel: bool) -> None:
        if cancel:
            self._send(Cancel(id))
        _count_down(self.unfinished_by_tenant, state.record.tenant)
        if state.unfinished[id].last_token_at is None:
            _count_down(self.unstarted_by_tenant, state.record.tenant)
        del self._by_id[id], state.unfinished[id]
        if not state.unfinished:
            del self._by_key[state.key][state]
            if not self._by_key[state.key]:
                del self._by_key[state.key]
