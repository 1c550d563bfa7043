"""Remembers enough of each sample to give it to the next engine, and finds a request that kills engines.

A draw depends on the seed and the position alone, so a sample that is submitted again with its output goes on as it
would have. One under which two engines have died at the same position is quarantined. Quarantined samples go first, one
at a time, for a few tokens each, and one that has an engine to itself when it dies is the culprit. Deaths are put down
to a request's content and not its id, since a caller may well give up and send it again.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, EngineOutput, EngineOutputs, RequestSpec

QUARANTINE_STEPS = 4  # an engine plans a step ahead, so it may die with two steps before the fatal one unreported
REMEMBERED = 4096  # deaths
# Runs in quarantine after each culprit. An engine that dies of this too is sick, whatever it is given.
CANARY = RequestSpec(-1, [0], 2)

_rank = attrgetter("spec.rank")


class Culprit(NamedTuple):
    key: bytes  # its `content_key`
    ids: list[int]  # of the live samples that have it
    explains_losses: bool  # False if no sample has finished since the last culprit, so engines die of everything


def content_key(spec: RequestSpec) -> bytes:
    """Returns a digest that is the same for a request that is sent again, which may get another seed."""
    content = (
        spec.prompt,
        spec.max_total_tokens,
        spec.cache_scope,
        spec.adapter,
        replace(spec.sampling, seed=0),
        spec.pooling,
    )
    return sha256(msgpack.encode(content, order="deterministic")).digest()


@dataclass(eq=False, slots=True)
class JournalEntry:
    spec: RequestSpec
    output: list[int] = field(default_factory=list)
    sent: bool = False  # to the present engine


class RequestJournal:
    def __init__(self, slots: int, drafts: int = 0, deaths: dict[bytes, int] | None = None) -> None:
        self._finished = 0  # samples that an engine has seen through, which shows that it can serve
        self._finished_at_last_blame = -1
        self._slots = slots
        self._quarantine_tokens = QUARANTINE_STEPS * (1 + drafts)
        self._live: dict[int, JournalEntry] = {}
        self._leaving: list[JournalEntry] = []  # cancelled since the last step, so a stuck engine still has them
        self._deaths = {} if deaths is None else deaths  # by content key, the output's length at the last one
        self._quarantined: list[JournalEntry] = []  # cancelled ones too. An engine has the first, and nothing else
        self._send: Callable[[Command], None] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._live or self._quarantined)

    @property
    def accepting(self) -> bool:
        """Says whether a sample would go straight to an engine."""
        return bool(self._send) and not self._quarantined

    @property
    def load(self) -> int:
        return len(self._live)

    def attach(self, send: Callable[[Command], None]) -> None:
        """Starts to submit samples to a new engine."""
        self._send = send
        self._resume()

    def detach(self) -> Culprit | None:
        """Notes what a lost engine may have died of, and returns the culprit if that is now known."""
        self._send = None
        if self._quarantined:
            return self._blame(content_key(self._quarantined[0].spec))
        positions: dict[bytes, int] = {}
        for entry in self._exposed([entry for entry in self._live.values() if entry.sent] + self._leaving):
            key = content_key(entry.spec)
            if key in self._deaths and len(entry.output) < self._deaths[key] + self._quarantine_tokens:
                self._quarantined.append(entry)
            positions[key] = max(positions.get(key, 0), len(entry.output))
        earlier = [item for item in self._deaths.items() if item[0] not in positions]
        self._deaths.clear()
        self._deaths |= dict(earlier[-REMEMBERED:]) | positions
        self._leaving = []
        for entry in self._live.values():
            entry.sent = False
        return None

    def _blame(self, key: bytes) -> Culprit:
        ids = [id for id, entry in self._live.items() if content_key(entry.spec) == key]
        for id in ids:
            del self._live[id]
        others = [entry for entry in self._quarantined if content_key(entry.spec) != key]
        self._quarantined = [JournalEntry(CANARY), *others]
        explains_losses = self._finished > self._finished_at_last_blame
        self._finished_at_last_blame = self._finished
        return Culprit(key, ids, explains_losses)

    def _exposed(self, sent: Iterable[JournalEntry]) -> list[JournalEntry]:
        """Returns those that the engine may have run. It may have admitted any tenant's first without a word."""
        exposed = []
        unstarted = Counter[str]()
        for entry in sorted(sent, key=_rank):
            unstarted[entry.spec.tenant] += not entry.output
            if entry.output or unstarted[entry.spec.tenant] <= self._slots:
                exposed.append(entry)
        return exposed

    def release_movable(self) -> list[JournalEntry]:
        """Gives up the samples that another engine may take, which are all but the quarantined ones."""
        quarantined = set(self._quarantined)
        movable = sorted((entry for entry in self._live.values() if entry not in quarantined), key=_rank)
        return [self._live.pop(entry.spec.id) for entry in movable]

    def adopt(self, entry: JournalEntry) -> None:
        self._live[entry.spec.id] = entry
        entry.sent = self.accepting
        if entry.sent and self._send:
            self._send(_resubmission(entry))
            entry.spec = entry.spec.accepted()  # only the first engine may refuse it

    def send(self, command: Command) -> None:
        if not isinstance(command, Cancel):
            self.adopt(JournalEntry(command))
        # A quarantined sample is not `sent`. It runs on, or a row of it still in flight could get the next one blamed.
        elif (entry := self._live.pop(command.id, None)) and entry.sent and self._send:
            self._leaving.append(entry)
            if len(self._leaving) % (4 * self._slots) == 0:
                self._leaving = self._exposed(self._leaving)
            self._send(command)

    def receive(self, outputs: EngineOutputs) -> EngineOutputs:
        """Records the outputs, and returns them without the endings that only quarantine has caused."""
        self._leaving = []
        return replace(outputs, outputs=list(map(self._receive, outputs.outputs)))

    def _receive(self, output: EngineOutput) -> EngineOutput:
        entry = self._quarantined[0] if self._quarantined else self._live.get(output.id)
        if entry is None:
            return output
        entry.output += output.tokens
        if output.ending:
            self._finished += output.ending != "refused"
            if output.ending == "length" and len(entry.spec.prompt) + len(entry.output) < entry.spec.max_total_tokens:
                output = replace(output, ending=None)
            else:
                self._live.pop(output.id, None)
                if self._deaths and output.ending != "refused":  # it has shown that it kills no engine
                    self._deaths.pop(content_key(entry.spec), None)
            if self._quarantined:
                del self._quarantined[0]
                self._resume()
        return output

    def _resume(self) -> None:
        assert self._send
        if self._quarantined:
            spec = _resubmission(self._quarantined[0])
            end = len(spec.prompt) + len(spec.output) + self._quarantine_tokens
            self._send(replace(spec, max_total_tokens=min(spec.max_total_tokens, end)))
            return
        for entry in sorted(self._live.values(), key=_rank):
            self.adopt(entry)


def _resubmission(entry: JournalEntry) -> RequestSpec:
    if not entry.output:
        return entry.spec
    sampling = replace(entry.spec.sampling, prompt_logprobs=None)  # they went out with the first token
    return replace(entry.spec, output=list(entry.output), sampling=sampling)
