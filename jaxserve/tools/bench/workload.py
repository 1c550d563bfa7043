"""The requests of a run, and when each is due. The same settings always give the same ones."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.params import Prompt
from jaxserve.tools.bench.dataset import DatasetRecord, check_not_serials, read_dataset
from jaxserve.tools.bench.settings import DEFAULT_REQUESTS, FORMS, LoadSettings
from jaxserve.utils import limits
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import parse_number

logger = logging.getLogger(__name__)

MOST_MISFITS = 1000  # drawn in a row
# Random streams, apart so that a flag changes only its own.
INPUTS, OUTPUTS, ARRIVALS, PROMPTS, PREFIXES, TURNS, TURN_LENGTHS, PAUSES, LATER_OUTPUTS = range(9)

type Encode = Callable[[Prompt], list[int] | None]  # None for a text far beyond the context


class Turn(NamedTuple):
    """A later request of a conversation. Its prompt is the one before, that one's answer, and some new tokens."""

    pause: float  # seconds
    added_len: int
    output_len: int


class Item(NamedTuple):
    """A request, or a conversation that starts with it."""

    input_len: int  # with the shared prefix
    output_len: int
    ids: list[int] | None  # after the prefix; None for random ones
    priority: int
    time: float | None
    tenant: int = 1
    later: tuple[Turn, ...] = ()

    @property
    def full_len(self) -> int:
        return self.input_len + self.output_len + sum(turn.added_len + turn.output_len for turn in self.later)


@dataclass(frozen=True)
class Workload:
    settings: LoadSettings
    items: list[Item]

    @property
    def own_rate(self) -> float:
        """Requests a second by a trace's timestamps. Without any, all are due at once."""
        span = (self.items[-1].time or 0) - (self.items[0].time or 0)
        return (len(self.items) - 1) / span if span else math.inf

    @property
    def most_open(self) -> int:
        return min(self.settings.max_concurrency or len(self.items), len(self.items))

    @property
    def tenants(self) -> int:
        return max(item.tenant for item in self.items)

    def arrivals(self, rate: float) -> list[float]:
        """Returns when each request is due, in seconds from the first, so that the mean rate is exactly `rate`."""
        burstiness, count = self.settings.burstiness, len(self.items)
        if burstiness is None and math.isfinite(self.own_rate):
            gaps = np.diff([item.time or 0 for item in self.items])
        elif burstiness == math.inf:
            gaps = np.ones(count - 1)
        else:
            gaps = np.random.default_rng([self.settings.seed, ARRIVALS]).gamma(burstiness or 1, size=count - 1)
        return [0.0, *(np.cumsum(gaps) / (gaps.sum() or 1) * (count - 1) / rate).tolist()]

    def prompt(self, index: int, vocab_size: int) -> list[int]:
        settings, item = self.settings, self.items[index]
        own = np.random.default_rng([settings.seed, PROMPTS, index])
        prefix: list[int] = []
        if settings.prefix_len:
            shared = np.random.default_rng([settings.seed, PREFIXES, int(own.integers(settings.num_prefixes))])
            prefix = shared.integers(vocab_size, size=settings.prefix_len).tolist()
        return prefix + (item.ids or own.integers(vocab_size, size=item.input_len - len(prefix)).tolist())

    def added(self, index: int, turn: int, vocab_size: int) -> list[int]:
        """Returns the new tokens of a conversation's `later[turn]`."""
        own = np.random.default_rng([self.settings.seed, PROMPTS, index, 1 + turn])
        tokens: list[int] = own.integers(vocab_size, size=self.items[index].later[turn].added_len).tolist()
        return tokens


def make_workload(settings: LoadSettings, context: int, encode: Encode) -> Workload:
    """Draws or reads the requests. One that could not run is passed over with a warning, and the next is taken."""
    wanted = settings.num_prompts or (limits.LOAD_REQUESTS + 1 if settings.dataset else DEFAULT_REQUESTS)
    items: list[Item] = []
    too_long = empty = 0
    for item in _items(settings, context, encode):
        if item is None or item.full_len > context:
            too_long += 1
        elif item.input_len == settings.prefix_len or not item.output_len:
            empty += 1
        else:
            items.append(item)
        if len(items) == wanted or (not settings.dataset and too_long >= MOST_MISFITS * (len(items) + 1)):
            break

    limit = f"the context of {context} tokens (--max-model-len)"
    if len(items) < (1 if settings.dataset else wanted):
        if too_long:
            raise InvalidArgument(f"the prompts plus their outputs do not fit {limit}; raise it or shorten them")
        raise InvalidArgument(f"{settings.dataset} has no request with both a prompt and an output")
    if len(items) > limits.LOAD_REQUESTS:
        raise InvalidArgument(f"{settings.dataset} has over {limits.LOAD_REQUESTS} requests; set --num-prompts")
    if settings.dataset and not (settings.timestamp_unit or settings.request_rate):  # a rate makes the unit moot
        check_not_serials(settings.dataset, [item.time or 0 for item in items])
    if too_long:
        logger.warning("Requests passed over because they do not fit %s: %d", limit, too_long)
    if empty:
        logger.warning("Requests passed over because they have no prompt or no output: %d", empty)
    if len(items) < (settings.num_prompts or 0):
        logger.warning("%s has only %d requests, not --num-prompts %d", settings.dataset, len(items), wanted)
    if settings.burstiness and items[0].time is None and not (settings.request_rate or settings.find_rate):
        raise InvalidArgument("--burstiness needs --request-rate")
    return Workload(settings, sorted(items, key=lambda item: item.time or 0))


def _items(settings: LoadSettings, context: int, encode: Encode) -> Iterator[Item | None]:
    inputs = draw_lengths(settings.input_len, "--input-len", np.random.default_rng([settings.seed, INPUTS]))
    spelling = settings.output_len or "128"
    outputs = draw_lengths(spelling, "--output-len", np.random.default_rng([settings.seed, OUTPUTS]))
    conversations = _later_turns(settings, context)
    tenants = itertools.cycle(range(1, settings.num_tenants + 1))

    def measure(given: Any) -> tuple[int | None, list[int] | None]:
        """Returns a length, and the ids if there are any. `given` is a length, ids, text or a chat."""
        if isinstance(given, int) or not given:
            return given or 0, None
        ids = given if isinstance(given[0], int) else encode(given)
        return None if ids is None else len(ids), ids

    for record in (
        read_dataset(settings.dataset, settings.timestamp_unit) if settings.dataset else map(DatasetRecord, inputs)
    ):
        input_len, ids = measure(record.prompt)
        output_len, _ = measure(next(outputs) if record.answer is None or settings.output_len else record.answer)
        if input_len is None or output_len is None:
            yield None
        else:
            first = Item(settings.prefix_len + input_len, output_len, ids, record.priority, record.time)
            yield first._replace(tenant=record.tenant or next(tenants), later=next(conversations))


def _later_turns(settings: LoadSettings, context: int) -> Iterator[tuple[Turn, ...]]:
    def draws(spelling: str, flag: str, stream: int) -> Iterator[int]:
        return draw_lengths(spelling, flag, np.random.default_rng([settings.seed, stream]))

    pauses = (milliseconds / 1000 for milliseconds in draws(settings.pause_ms, "--pause-ms", PAUSES))
    added = draws(settings.turn_len, "--turn-len", TURN_LENGTHS)
    turns = map(Turn, pauses, added, draws(settings.output_len or "128", "--output-len", LATER_OUTPUTS))

    def take(count: int) -> Iterator[Turn]:
        """Stops once the context is overrun, which is enough to have the conversation passed over."""
        room = context
        for turn in itertools.islice(turns, count):
            yield turn
            if (room := room - turn.added_len - turn.output_len) < 0:
                return

    return (tuple(take(count - 1)) for count in draws(settings.turns, "--turns", TURNS))


def draw_lengths(spelling: str, flag: str, generator: np.random.Generator) -> Iterator[int]:
    """Yields lengths without end, as `--input-len` and `--output-len` spell them. Each is rounded, and at least 1."""
    try:
        draw = _parse([word.strip() for word in spelling.lower().split(":")], generator)
    except ValueError as error:
        raise InvalidArgument(f"{flag} cannot be {brief(spelling, 40)!r}: {error}; use {FORMS}") from None
    return (max(round(draw()), 1) for _ in itertools.count())


def _parse(words: list[str], generator: np.random.Generator) -> Callable[[], float]:
    match words:
        case [fixed]:
            return itertools.repeat(_length(fixed)).__next__
        case ["cycle", lengths]:
            return itertools.cycle([_length(length) for length in lengths.split(",")]).__next__
        case ["uniform", first, last]:
            if (low := _length(first)) > (high := _length(last)):
                raise ValueError("LOW is above HIGH")
            return lambda: int(generator.integers(low, high + 1))
        case ["exponential", average]:
            mean = _length(average)
            return lambda: generator.exponential(mean)
        case ["lognormal", average, spread]:
            mean, sigma = _length(average), parse_number(spread, float)
            if not 0 <= sigma <= 5:
                raise ValueError("SIGMA must be from 0 to 5")
            return lambda: generator.lognormal(math.log(mean) - sigma**2 / 2, sigma)
    raise ValueError("no such form")


def _length(text: str) -> int:
    if not 1 <= (length := int(parse_number(text, int))) <= limits.LOAD_TOKENS:
        raise ValueError(f"a length is from 1 to {limits.LOAD_TOKENS}")
    return length
