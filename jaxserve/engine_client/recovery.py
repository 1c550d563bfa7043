"""Stands between the calls and the engine, and remembers enough of each sample to give it to the next engine.

A draw depends on the seed and the position alone, so a sample that is submitted again with its output goes on as it
would have. One under which two engines have died at the same place is a suspect. Suspects go first, one at a time, for
a few tokens each, and one that has an engine to itself when it dies is the culprit. Deaths are put down to a request's
content and not its id, since a caller may well give up and send it again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter

from msgspec import msgpack
from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, EngineOutput, EngineOutputs, RequestSpec

TRIAL = 4  # steps' tokens. The engine plans a step ahead, so it may die with two before the fatal one unreported
REMEMBERED = 4096  # deaths
# Goes on trial after each verdict. An engine that dies of this too is sick, whatever it is given.
CANARY = RequestSpec(-1, [0], 2)

_rank = attrgetter("spec.rank")

type Verdict = tuple[bytes, list[int]]  # a culprit's fingerprint, and the live ids that have it


def fingerprint(spec: RequestSpec) -> bytes:
    """The same for a request that is sent again, which may get another seed."""
    content = spec.prompt, spec.max_total_tokens, spec.cache_scope, replace(spec.sampling, seed=0)
    return sha256(msgpack.encode(content, order="deterministic")).digest()


@dataclass(eq=False, slots=True)
class JournalEntry:
    spec: RequestSpec
    output: list[int] = field(default_factory=list)
    sent: bool = False  # to the present engine


class RequestJournal:
    def __init__(self, slots: int, drafts: int = 0, deaths: dict[bytes, int] | None = None) -> None:
        self.finished = 0  # samples that an engine has seen through, which shows that it can serve
        self._slots, self._trial = slots, TRIAL * (1 + drafts)
        self._live: dict[int, JournalEntry] = {}
        self._leaving: list[JournalEntry] = []  # cancelled since the last report, so a stuck engine still has them
        self._deaths = {} if deaths is None else deaths  # by fingerprint, the output's length at the last one
        self._suspects: list[
            JournalEntry
        ] = []  # cancelled ones too. An engine has the first on trial, and nothing else
        self._send: Callable[[Command], None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._live or self._suspects)

    @property
    def open(self) -> bool:
        """Whether a sample would go straight to an engine."""
        return bool(self._send) and not self._suspects

    @property
    def load(self) -> int:
        return len(self._live)

    def attach(self, send: Callable[[Command], None]) -> None:
        """A new engine is ready."""
        self._send = send
        self._resume()

    def detach(self) -> Verdict | None:
        """The engine is lost."""
        self._send = None
        if self._suspects:
            return self._convict(fingerprint(self._suspects[0].spec))
        places: dict[bytes, int] = {}
        for entry in self._exposed([entry for entry in self._live.values() if entry.sent] + self._leaving):
            key = fingerprint(entry.spec)
            if key in self._deaths and len(entry.output) < self._deaths[key] + self._trial:
                self._suspects.append(entry)
            places[key] = max(places.get(key, 0), len(entry.output))
        earlier = [item for item in self._deaths.items() if item[0] not in places]
        self._deaths.clear()
        self._deaths |= dict(earlier[-REMEMBERED:]) | places
        self._leaving = []
        for entry in self._live.values():
            entry.sent = False
        return None

    def _convict(self, key: bytes) -> Verdict:
        ids = [id for id, entry in self._live.items() if fingerprint(entry.spec) == key]
        for id in ids:
            del self._live[id]
        self._suspects = [JournalEntry(CANARY), *(entry for entry in self._suspects if fingerprint(entry.spec) != key)]
        return key, ids

    def _exposed(self, sent: Iterable[JournalEntry]) -> list[JournalEntry]:
        """The engine may have admitted the head of the queue without a word, but none further back."""
        ranked = sorted(sent, key=_rank)
        head = [entry for entry in ranked if not entry.output][: self._slots]
        return sorted([entry for entry in ranked if entry.output] + head, key=_rank)

    def give_up(self) -> list[JournalEntry]:
        """The samples that another engine may take, while this one is not `open`. Suspects stay for their trial."""
        suspects = set(self._suspects)
        free = sorted((entry for entry in self._live.values() if entry not in suspects), key=_rank)
        return [self._live.pop(entry.spec.id) for entry in free]

    def adopt(self, entry: JournalEntry) -> None:
        self._live[entry.spec.id], entry.sent = entry, self.open
        if entry.sent and self._send:
            self._send(_so_far(entry))

    def send(self, command: Command) -> None:
        if not isinstance(command, Cancel):
            self.adopt(JournalEntry(command))
        # A trial is not `sent`. It runs its course, or a row of it that is still in flight could condemn the next.
        elif (entry := self._live.pop(command.id, None)) and entry.sent and self._send:
            self._leaving.append(entry)
            if len(self._leaving) > 4 * self._slots:
                self._leaving = self._exposed(self._leaving)
            self._send(command)

    def receive(self, report: EngineOutputs) -> EngineOutputs:
        """The report as the calls should see it, to whom the end of a trial is no ending."""
        self._leaving = []
        return replace(report, events=list(map(self._receive, report.events)))

    def _receive(self, event: EngineOutput) -> EngineOutput:
        entry = self._suspects[0] if self._suspects else self._live.get(event.id)
        if entry is None:
            return event
        entry.output += event.tokens
        if event.ending:
            self.finished += 1
            if event.ending == "length" and len(entry.spec.prompt) + len(entry.output) < entry.spec.max_total_tokens:
                event = replace(event, ending=None)
            else:
                self._live.pop(event.id, None)
                if self._deaths:  # it has shown its innocence
                    self._deaths.pop(fingerprint(entry.spec), None)
            if self._suspects:
                del self._suspects[0]
                self._resume()
        return event

    def _resume(self) -> None:
        assert self._send
        if self._suspects:
            spec = _so_far(self._suspects[0])
            self._send(
                replace(
                    spec, max_total_tokens=min(spec.max_total_tokens, len(spec.prompt) + len(spec.output) + self._trial)
                )
            )
            return
        for entry in sorted(self._live.values(), key=_rank):
            self.adopt(entry)


def _so_far(entry: JournalEntry) -> RequestSpec:
    if not entry.output:
        return entry.spec
    sampling = replace(entry.spec.sampling, prompt_logprobs=None)  # they went out with the first token
    return replace(entry.spec, output=list(entry.output), sampling=sampling)
