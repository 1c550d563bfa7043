"""What the scheduler keeps of a plan until its results come, and how it describes the plan's rows."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from jaxserve.core.plan import Row
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import DECODE, IDLE, PADDING, PREEMPTED, PROMPT, Copied, Work
from jaxserve.scheduler.kv.state_cache import StateSnapshot
from jaxserve.scheduler.request import Lease


class PlanInFlight(NamedTuple):
    """A plan that is not yet committed."""

    rows: dict[Lease, Row]
    work: Work
    victims: list[int]  # their slots
    planned_at: float
    snapshots: list[StateSnapshot]


def measure(rows: Collection[Row], copied: Copied, shapes: Shapes, drafts: int) -> Work:
    """Returns the sizes that a step's time depends on."""
    decodes = [row.start for row in rows if row.count + row.padding + row.drafts == 1]
    chunks = [(row.start, row.size) for row in rows if row.size > 1] if len(decodes) < len(rows) else []
    return shapes.work(decodes, chunks, copied, drafts)


def activities(rows: Mapping[Lease, Row], slots: int) -> str:
    """Returns a letter for what each slot does in a step."""
    letters = [IDLE] * slots
    for lease, row in rows.items():
        if not row.count:
            letters[row.slot] = PADDING
        elif row.count == 1 and row.samples and row.start >= len(row.spec.prompt):
            letters[row.slot] = DECODE
        else:
            letters[row.slot] = PREEMPTED if lease.resumed else PROMPT
    return "".join(letters).rstrip(IDLE)
