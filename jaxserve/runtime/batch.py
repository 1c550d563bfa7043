"""A plan's rows as one int32 array, for one upload a step."""

from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.core.shapes import Shapes


class Batch(NamedTuple):
    """The lines of the array, each `[budget]`. A spare entry names a slot past the end, so its writes are dropped."""

    # One entry a row.
    slot: Any
    count: Any  # padding included
    advance: Any
    samples: Any
    # One entry for each page that a row writes to: page_table[table_slot, table_index] = page.
    table_slot: Any
    table_index: Any
    page: Any


def pack(plan: Plan, shapes: Shapes) -> np.ndarray:
    # A fresh buffer each time: on a CPU the device reads this very memory, some time after the call returns.
    packed = np.zeros((len(Batch._fields), shapes.budget), np.int32)
    batch = Batch(*packed)
    batch.slot[:] = batch.table_slot[:] = shapes.slots
    if plan.rows:
        rows = [(row.slot, row.count + row.padding, row.count, row.samples) for row in plan.rows]
        pages = [
            (row.slot, index, page)
            for row in plan.rows
            for index, page in enumerate(row.pages, row.start // shapes.page_size)
        ]
        packed[:4, : len(rows)] = np.transpose(rows)
        packed[4:, : len(pages)] = np.transpose(pages)
    return packed
