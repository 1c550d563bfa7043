"""The live requests. It does no I/O, so the server and the in-process `LLM` both run on it."""

import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, EngineOutput, EngineOutputs, RequestSpec, Stats
from jaxserve.core.outputs import Chunk, FinishReason, join
from jaxserve.processing import sizes
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import mib
from jaxserve.processing.sequence_state import SequenceState
from jaxserve.text.tokenizer import Tokenizer
from jaxserve.utils.errors import Error, error_for

MOST_MERGED = 1024  # chunks; with 20 alternatives a token, that stays far below gRPC's 4 MiB a message
LARGE = 8192  # tokens of work, up to which a request keeps its place in the queue
CACHED_TOKENS_A_TOKEN = 16  # a later sample's prompt is cached, and counts as so many times shorter

type Name = tuple[str, str]  # a tenant, and one of its request ids
type Observer = Callable[[SequenceState, EngineOutput], None]


def _nothing(*_: object) -> None:
    pass


class RequestState:
    """One request, with its `n` samples. Unread chunks wait here, so a slow reader holds up nobody."""

    def __init__(
        self,
        request_id: str,
        job: ProcessedRequest,
        samples: dict[int, SequenceState],
        wake: Callable[["RequestState"], None],
        observe: Observer,
    ) -> None:
        self.request_id, self.job, self.wake, self.observe = request_id, job, wake, observe
        self.name = job.spec.tenant, request_id
        self.unfinished = samples  # by engine id
        self.unsent = list(samples)[1:]  # these start after sample 0's first token, to find its pages in the cache
        self.error: Error | None = None
        self.unread: dict[int, deque[Chunk]] = {}  # by index, longest waiting first
        self.backlog = 0  # the bytes of those
        self.token_size = sizes.of_token(job)
        self.turns: list[int] = []  # by index

    @property
    def done(self) -> bool:
        return not (self.unfinished or self.unread or self.error)

    def read(self) -> Chunk | None:
        """The next chunk, or None if there is none yet. An error is raised after the chunks that came before it."""
        if self.unread:
            index = next(iter(self.unread))
            chunks = self.unread.pop(index)
            count = min(len(chunks), MOST_MERGED)
            merged = join([chunks.popleft() for _ in range(count)])
            self.backlog -= count * sizes.CHUNK + len(merged.token_ids) * self.token_size
            if chunks:
                self.unread[index] = chunks
            return merged
        if self.error:
            raise error_for(self.error.code, str(self.error))
        return None

    def spec_for(self, index: int, id: int) -> RequestSpec:
        return replace(self.job.spec_for(index, id), turn=self.turns[index])


def work_of(job: ProcessedRequest, samples: int) -> int:
    """Returns about how many tokens' time it takes to start so many of a job's samples."""
    prompt = len(job.spec.prompt)
    return prompt + (samples - 1) * (prompt // CACHED_TOKENS_A_TOKEN)


def _delay(work: int) -> int:
    """Rounds up, so that prompts of about one length, which may share a prefix, stay in order."""
    return 0 if work <= LARGE else LARGE * math.ceil(work / LARGE)


class OutputProcessor:
    def __init__(
        self,
        send: Callable[[Command], None],
        tokenizer: Tokenizer | None,
        slots: int,
        most_unread: float = math.inf,
    ) -> None:
        """`most_unread` is the bytes by which the reader of one call may fall behind."""
        self._most_unread = most_unread
        self._send, self._tokenizer, self._slots = send, tokenizer, slots
        self._ids = itertools.count()
        self._by_name: dict[Name, dict[RequestState, None]] = {}  # the prompts of one HTTP request share a name
        self._by_id: dict[int, RequestState] = {}  # unfinished samples
        self._computed = 0  # tokens, which are the clock for `RequestSpec.turn`
        self._stats = Stats()

    @property
    def unfinished(self) -> int:
        return len(self._by_id)

    def has_room(self, max_waiting: int) -> bool:
        """For one more request. Its `n` may overshoot the limit, or a large one could never enter."""
        # Until the engine reports a queue behind running work, a burst or a batch that is filling may use every slot.
        can_run = (self._stats.running if self._stats.waiting and self._by_id else 0) or self._slots
        return len(self._by_id) < can_run + max_waiting

    def open(
        self,
        job: ProcessedRequest,
        request_id: str = "",
        wake: Callable[[RequestState], None] = _nothing,
        observe: Observer = _nothing,
        earlier_work: int = 0,
    ) -> RequestState:
        """Start a request. `wake` is called whenever it has something new to read, and `observe` with its tokens.

        `earlier_work` is the `work_of` the prompts that came before this one in the same request, whose id it shares.
        """
        if (job.spec.tenant, request_id) in self._by_name and not earlier_work:
            raise Error("a live request already has this request_id", "ALREADY_EXISTS")
        samples = {next(self._ids): SequenceState(job, index, self._tokenizer) for index in range(job.samples)}
        call = RequestState(request_id or uuid.uuid4().hex, job, samples, wake, observe)
        call.turns = [self._computed + _delay(earlier_work + work_of(job, 1 + index)) for index in range(job.samples)]
        self._by_name.setdefault(call.name, {})[call] = None
        self._by_id |= dict.fromkeys(samples, call)
        self._send(call.spec_for(0, next(iter(samples))))
        return call

    def close(self, call: RequestState) -> None:
        """The reader has done with it. Safe to repeat."""
        self._cancel(call)
        call.unread.clear()

    def abort(self, tenant: str, request_id: str) -> None:
        for call in list(self._by_name.get((tenant, request_id), ())):
            for sample in call.unfinished.values():
                self._post(call, sample.end(FinishReason.ABORT))
            self._cancel(call)

    def fail(self, id: int, error: Error) -> str | None:
        """End the request that has this sample, if it is still live, and return its name."""
        if call := self._by_id.get(id):
            self._fail(call, error)
        return call.request_id if call else None

    def fail_all(self, error: Error) -> None:
        for call in dict.fromkeys(self._by_id.values()):
            self._fail(call, error)

    def deliver(self, report: EngineOutputs) -> None:
        self._stats = report.stats
        self._computed += report.step.work.tokens if report.step else 0
        for event in report.events:
            if call := self._by_id.get(event.id):  # otherwise it is a late event of a cancelled request
                self._advance(call, event)

    def _advance(self, call: RequestState, event: EngineOutput) -> None:
        if event.ending == "non_finite":
            self._fail(call, Error("the model gave non-finite logits for this request"))
            return
        if event.ending == "bad_grammar":
            self._fail(call, Error(f"the grammar cannot be followed: {event.reason}", "INVALID_ARGUMENT"))
            return
        for id in call.unsent:
            self._send(call.spec_for(call.unfinished[id].index, id))
        call.unsent = []
        sample = call.unfinished[event.id]
        call.observe(sample, event)
        chunk = sample.advance(event)
        if chunk.finish_reason:
            self._retire(call, event.id, cancel=event.ending is None)
        self._post(call, chunk)
        if call.unfinished and call.backlog > self._most_unread:
            message = f"the reader is over {mib(self._most_unread)} behind (a quarter of --request-memory); read sooner"
            self._fail(call, Error(message, "RESOURCE_EXHAUSTED"))

    def _post(self, call: RequestState, chunk: Chunk) -> None:
        call.unread.setdefault(chunk.index, deque()).append(chunk)
        call.backlog += sizes.CHUNK + len(chunk.token_ids) * call.token_size
        call.wake(call)

    def _fail(self, call: RequestState, error: Error) -> None:
        self._cancel(call)
        call.error = error
        call.wake(call)

    def _cancel(self, call: RequestState) -> None:
        for id in list(call.unfinished):
            self._retire(call, id, cancel=True)

    def _retire(self, call: RequestState, id: int, *, cancel: bool) -> None:
        if cancel:
            self._send(Cancel(id))
        del self._by_id[id], call.unfinished[id]
        if not call.unfinished:
            del self._by_name[call.name][call]
            if not self._by_name[call.name]:
                del self._by_name[call.name]
