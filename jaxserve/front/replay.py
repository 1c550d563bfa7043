"""Stands between the calls and the engine, and remembers enough of each sample to give it to the next engine.

A draw depends on the seed and the position alone, so a sample that is submitted again with its output goes on as it
would have. One under which two engines have died at the same place is a suspect. Suspects go first, one at a time, for
a few tokens each, and one that has an engine to itself when it dies is the culprit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, Event, RequestSpec

TRIAL = 4  # tokens. The engine plans a step ahead, so it may die with two before the fatal one unreported


@dataclass(eq=False, slots=True)
class _Entry:
    spec: RequestSpec
    output: list[int] = field(default_factory=list)
    died_at: int | None = None  # the output's length when an engine last died under it
    suspect: bool = False
    sent: bool = False  # to the present engine


class Replay:
    def __init__(self, slots: int) -> None:
        self.finished = 0  # samples that an engine has seen through, which shows that it can serve
        self._slots = slots
        self._live: dict[int, _Entry] = {}
        self._send: Callable[[Command], None] | None = None
        self._on_trial: _Entry | None = None

    def attach(self, send: Callable[[Command], None]) -> None:
        """A new engine is ready."""
        self._send = send
        self._resume()

    def detach(self) -> int | None:
        """The engine is lost. Returns the culprit's id, if there is one, and forgets it."""
        culprit, self._on_trial, self._send = self._on_trial, None, None
        if culprit:
            self._live.pop(culprit.spec.id, None)
            return culprit.spec.id
        sent = sorted((entry for entry in self._live.values() if entry.sent), key=_rank)
        # The engine may have admitted the head of the queue without a word, but none further back.
        head = [entry for entry in sent if not entry.output][: self._slots]
        for entry in [entry for entry in sent if entry.output] + head:
            entry.suspect = entry.died_at is not None and len(entry.output) < entry.died_at + TRIAL
            entry.died_at = len(entry.output)
        for entry in sent:
            entry.sent = False
        return None

    def send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            # A trial runs its course, or a row of it that is still in flight could condemn the next suspect.
            if self._live.pop(command.id, _UNSENT).sent and self._send:
                self._send(command)
            return
        entry = self._live[command.id] = _Entry(command)
        if self._send and not self._on_trial:
            entry.sent = True
            self._send(command)

    def receive(self, event: Event) -> Event:
        """The event as the calls should see it, to whom the end of a trial is no ending."""
        entry = self._on_trial or self._live.get(event.id)
        if entry is None:
            return event
        entry.output += event.tokens
        if event.ending:
            self.finished += 1
            if event.ending == "length" and len(entry.spec.prompt) + len(entry.output) < entry.spec.limit:
                event = replace(event, ending=None)
            else:
                self._live.pop(event.id, None)
            if self._on_trial:
                entry.suspect = False
                self._resume()
        return event

    @property
    def busy(self) -> bool:
        return bool(self._live or self._on_trial)

    def _resume(self) -> None:
        assert self._send
        self._on_trial = min((entry for entry in self._live.values() if entry.suspect), key=_rank, default=None)
        if self._on_trial:
            spec = _so_far(self._on_trial)
            self._send(replace(spec, limit=min(spec.limit, len(spec.prompt) + len(spec.output) + TRIAL)))
            return
        for entry in sorted(self._live.values(), key=_rank):
            entry.sent = True
            self._send(_so_far(entry))


_UNSENT = _Entry(RequestSpec(0, [], 0))


def _rank(entry: _Entry) -> tuple[int, int]:
    return entry.spec.priority, entry.spec.id


def _so_far(entry: _Entry) -> RequestSpec:
    if not entry.output:
        return entry.spec
    sampling = replace(entry.spec.sampling, prompt_logprobs=None)  # they went out with the first token
    return replace(entry.spec, output=list(entry.output), sampling=sampling)
