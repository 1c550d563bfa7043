"""Step times and requests' delays learned from a real run, in place of a roofline's."""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Annotated, NamedTuple

import msgspec

from jaxserve.config.options import Options
from jaxserve.core.cost_model import StepModel
from jaxserve.core.step_stats import Step, Work
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_text

LEAST_STEPS = 20
FEW_STEPS = 5
REFITS = 3
QUERY_TILE = {"cpu": 32, "gpu": 128, "tpu": 128}  # about how many of a prompt's queries attention takes at a time
_SIZES = {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages"}


class MeasuredRequest(msgspec.Struct):
    due: float
    late_ms: float
    input_tokens: int
    ttft_ms: float | None
    e2el_ms: float | None

    @property
    def sent(self) -> float:
        return self.due + self.late_ms / 1000


class MeasuredRun(msgspec.Struct):
    """What calibration reads of a run in the file of `jaxserve bench --json`."""

    model: str
    platform: str
    weight_bytes: int
    kv_bytes_per_token: Annotated[int, msgspec.Meta(gt=0)]
    options: dict[str, str]
    steps: list[Step]
    requests: list[MeasuredRequest] = []
    devices: Annotated[int, msgspec.Meta(gt=0)] = 1


class _File(msgspec.Struct):
    runs: Annotated[list[MeasuredRun], msgspec.Meta(min_length=1)]


class Delays(NamedTuple):
    """The seconds that a request spends outside the engine."""

    sending: float = 0  # for which it keeps the client from sending the next
    transit: float = 0  # to the engine and back, through the front process


NO_DELAYS = Delays()


@dataclass(frozen=True)
class Calibration:
    server: MeasuredRun
    fitted: StepModel
    delays: Delays
    sizes: set[tuple[int, int]]  # of which it had a few steps at least
    most_pairs: int  # that a step had
    swapped: bool  # whether the cost of copying pages was seen

    def seconds(self, work: Work) -> float:
        return self.fitted.seconds(work)

    def pages(self, options: Options) -> int:
        """Returns the size of the pool, which keeps its tokens if the options change the size of a page."""
        assert options.page_size
        tokens = int(self.server.options["num_pages"]) * int(self.server.options["page_size"])
        return options.num_pages or tokens // options.page_size

    @property
    def compute_batch(self) -> int:
        """The smallest step shows the effective bandwidth, and the largest the effective FLOP/s."""
        sizes = self.fitted.buckets[0], self.fitted.buckets[-1]
        small, large = (self.seconds(Work(token_bucket=size, row_bucket=1)) for size in sizes)
        return max(round(small / (large / sizes[1])), 1)

    def compute_batch_with_kv(self, context: float) -> None:
        return None

    def doubts(self, steps: list[Step]) -> list[str]:
        outside = sum(step.seconds for step in steps if not self._knows(step.work))
        doubts = []
        if (share := outside / sum(step.seconds for step in steps)) > 0.25:
            doubts.append(f"{share:.0%} of the time went on steps of sizes that the measured run hardly had")
        if not self.swapped and any(step.work.pages_in for step in steps):
            doubts.append("the measured run swapped no pages in, so swapping is modelled as free")
        return doubts

    def _knows(self, work: Work) -> bool:
        return _size(work) in self.sizes and work.pairs <= 2 * self.most_pairs


def _size(work: Work) -> tuple[int, int]:
    return work.token_bucket, work.row_bucket


def _loads(tile: int, work: Work) -> tuple[int, ...]:
    """Returns the sizes that get a slope. Each stands for one cause, since another load mixes them differently.

    A row costs the front process and the client a message, and on shared cores the step loses that time. A prompt's
    attention is one size: its pairs, and those of the half tile that pads a chunk on average. Without prefix hits, the
    KV that prompts read is just their tokens, so a slope of its own would be noise, which a long hit would multiply.
    """
    decode_context = work.context - work.prompt_context
    prompt_pairs = work.pairs - decode_context + tile // 2 * work.prompt_context
    return work.rows, work.row_bucket, decode_context, prompt_pairs, work.pages_out, work.pages_in, work.lookahead


def _fit(steps: list[tuple[Work, float]], platform: str) -> StepModel:
    loads_of = partial(_loads, QUERY_TILE.get(platform, 0))
    fitted = StepModel(steps, loads_of)
    for _ in range(REFITS):
        fitted = StepModel(steps, loads_of, [fitted.seconds(work) for work, _ in steps])
    return fitted


def _measure_delays(runs: list[MeasuredRun]) -> Delays:
    """Sending shows in requests that were due together, and transit in those that an idle engine took in one step."""
    sendings = []
    transits = []
    for run in runs:
        requests = sorted(run.requests, key=lambda one: one.sent)
        sendings += [one.sent - before.sent for before, one in pairwise(requests) if one.due <= before.sent]
        ends = [step.end for step in run.steps]
        busy_until = -math.inf
        for one in requests:
            if one.sent > busy_until and one.ttft_ms and (index := bisect_right(ends, one.sent)) < len(ends):
                step = run.steps[index]
                if step.work.tokens >= one.input_tokens and run.options.get("batching") == "continuous":
                    transits.append(max(one.ttft_ms / 1000 - step.seconds, 0))
            busy_until = max(busy_until, one.sent + (one.e2el_ms or 0) / 1000)
    return Delays(median(sendings or [0]), median(transits or [0]))


def read_calibration(name: str) -> Calibration:
    try:
        runs = msgspec.json.decode(read_text(name), type=_File).runs
    except msgspec.DecodeError as error:
        raise InvalidArgument(f"{name} is not a file from `jaxserve bench --json`: {brief(error)}") from None
    if len({(run.model, run.platform, run.weight_bytes) for run in runs}) > 1:
        raise InvalidArgument(f"{name} has runs of different models or platforms; calibrate on one")
    if missing := sorted(_SIZES - {name for name, value in runs[0].options.items() if value.isdigit() and int(value)}):
        raise InvalidArgument(f"{name} lacks the server's {missing[0]}; make it again with `jaxserve bench --json`")
    steps = [(step.work, step.seconds) for run in runs for step in run.steps]
    if len(steps) < LEAST_STEPS:
        raise InvalidArgument(f"{name} has {len(steps)} steps, and calibration needs {LEAST_STEPS}; run a longer load")
    sizes = {size for size, count in Counter(_size(work) for work, _ in steps).items() if count >= FEW_STEPS}
    most_pairs = max(work.pairs for work, _ in steps)
    swapped = any(work.pages_in for work, _ in steps)
    return Calibration(runs[0], _fit(steps, runs[0].platform), _measure_delays(runs), sizes, most_pairs, swapped)
