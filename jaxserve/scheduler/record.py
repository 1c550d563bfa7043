"""Describes a planned step, for whoever prices it or draws it."""

from collections.abc import Collection, Mapping

from jaxserve.core.plan import Row
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import DECODE, IDLE, PADDING, PREEMPTED, PROMPT, Copied, Work
from jaxserve.scheduler.request import Lease


def measure(rows: Collection[Row], copied: Copied, shapes: Shapes, drafts: int) -> Work:
    decodes = [row.start for row in rows if row.count + row.padding + row.drafts == 1]
    chunks = [(row.start, row.size) for row in rows if row.size > 1] if len(decodes) < len(rows) else []
    return shapes.work(decodes, chunks, copied, drafts)


def activities(rows: Mapping[Lease, Row], slots: int) -> str:
    letters = [IDLE] * slots
    for lease, row in rows.items():
        if not row.count:
            letters[row.slot] = PADDING
        elif row.count == 1 and row.samples and row.start >= len(row.spec.prompt):
            letters[row.slot] = DECODE
        else:
            letters[row.slot] = PREEMPTED if lease.resumed else PROMPT
    return "".join(letters).rstrip(IDLE)
