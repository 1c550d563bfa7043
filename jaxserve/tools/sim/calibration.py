"""Step times learned from a real run, in place of a roofline's."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import msgspec

from jaxserve.core.cost_model import StepModel
from jaxserve.core.step_stats import Step, Work
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import read_text

LEAST_STEPS = 20
FEW_STEPS = 5
_SIZES = {"max_model_len", "max_num_seqs", "max_num_batched_tokens", "page_size", "num_pages"}


class MeasuredRun(msgspec.Struct):
    """What calibration reads of a run in the file of `jaxserve bench --json`."""

    model: str
    platform: str
    weight_bytes: int
    kv_bytes_per_token: Annotated[int, msgspec.Meta(gt=0)]
    options: dict[str, str]
    steps: list[Step]


class _File(msgspec.Struct):
    runs: Annotated[list[MeasuredRun], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Calibration:
    server: MeasuredRun
    fitted: StepModel
    scale: float  # the fit leans to the quicker of steps that vary, and a run takes as long as their mean
    sizes: set[tuple[int, int]]  # of which it had a few steps at least
    swapped: bool  # whether the cost of copying pages was seen

    def seconds(self, work: Work) -> float:
        return self.scale * self.fitted.seconds(work)

    @property
    def compute_batch(self) -> int:
        """The smallest step shows the effective bandwidth, and the largest the effective FLOP/s."""
        sizes = self.fitted.buckets[0], self.fitted.buckets[-1]
        small, large = (self.seconds(Work(token_bucket=size, row_bucket=1)) for size in sizes)
        return max(round(small / (large / sizes[1])), 1)

    def compute_batch_with_kv(self, context: float) -> None:
        return None

    def doubts(self, steps: list[Step]) -> list[str]:
        outside = sum(step.seconds for step in steps if _size(step.work) not in self.sizes)
        doubts = []
        if (share := outside / sum(step.seconds for step in steps)) > 0.25:
            doubts.append(f"{share:.0%} of the time went on steps of sizes that the measured run hardly had")
        if not self.swapped and any(step.work.pages_in for step in steps):
            doubts.append("the measured run swapped no pages in, so swapping is modelled as free")
        return doubts


def _size(work: Work) -> tuple[int, int]:
    return work.token_bucket, work.row_bucket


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
    fitted = StepModel(steps)
    scale = sum(seconds for _, seconds in steps) / sum(fitted.seconds(work) for work, _ in steps)
    return Calibration(runs[0], fitted, scale, sizes, swapped=any(work.pages_in for work, _ in steps))
