"""Packs a plan's rows into one int32 array, so that a step has one upload."""

from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.core.shapes import Shapes


class PackedBatch(NamedTuple):
    """Views of the array, all equally long. A spare entry names a slot past the end, so its writes are dropped."""

    # One entry a row.
    slot: Any
    size: Any  # padding and drafts included
    advance: Any
    drafts: Any
    offset: Any  # from the cursor to its first token
    samples: Any
    # One entry for each page that is new to a slot: page_tables[:, table_slot, table_index] = pages.
    table_slot: Any
    table_index: Any
    pages: Any  # [tables, entries]

    @classmethod
    def of(cls, packed: Any) -> "PackedBatch":
        return cls._make([*packed[:FLAT_FIELDS], packed[FLAT_FIELDS:]])


FLAT_FIELDS = len(PackedBatch._fields) - 1


def pages_per_token(shapes: Shapes) -> int:
    """Returns the most pages that a row names for each of its tokens. A draft model writes beyond them."""
    return 1 + shapes.pages_for(shapes.drafts)


def _empty(shapes: Shapes) -> tuple[np.ndarray, PackedBatch]:
    # A fresh buffer each time: on a CPU the device reads this very memory, some time after the call returns.
    entries = shapes.max_num_batched_tokens * pages_per_token(shapes)
    packed = np.zeros((FLAT_FIELDS + len(shapes.windows), entries), np.int32)
    batch = PackedBatch.of(packed)
    batch.slot[:] = batch.table_slot[:] = shapes.slots
    return packed, batch


def pack_draft_pass(slots: list[int], offset: int, shapes: Shapes) -> np.ndarray:
    """Packs a draft model's pass: one token of each slot, which moves no cursor."""
    packed, batch = _empty(shapes)
    batch.slot[: len(slots)] = slots
    batch.offset[:] = offset
    batch.size[: len(slots)] = batch.drafts[: len(slots)] = 1
    return packed


def pack(plan: Plan, shapes: Shapes) -> np.ndarray:
    packed, batch = _empty(shapes)
    # A field at a time, since NumPy reads a flat list many times faster than a list of tuples.
    rows = plan.rows
    batch.slot[: len(rows)] = [row.slot for row in rows]
    batch.size[: len(rows)] = [row.count + row.padding + row.drafts for row in rows]
    batch.drafts[: len(rows)] = [row.drafts for row in rows]
    batch.advance[: len(rows)] = [row.count for row in rows]
    batch.samples[: len(rows)] = [row.samples for row in rows]
    if entries := [(row.slot, *entry) for row in rows for entry in row.pages]:
        packed[PackedBatch._fields.index("table_slot") :, : len(entries)] = np.transpose(entries)
    return packed
