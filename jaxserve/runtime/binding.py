"""Puts a step's new requests into their slots with one upload, whose size follows what they hold.

The upload is int32 `[lines, 3 + WIDTH]`. A line has a slot, a field, the index of its first value within that field,
and the values. The lines of settings come first, one for each request, and each also empties its slot.

The device builds what is as long as the vocabulary: a token of the prompt, for one, marks its place in `in_prompt`.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.slots import Settings, Slots, encode_settings

HEADER = 3  # words of a line, before its values
WIDTH = 32  # values in a line
UNUSED = np.iinfo(np.int32).max  # fills the rest. As a slot or a token it is out of range, so its write is dropped
SETTINGS = len(Settings._fields)


class Field(IntEnum):
    SETTINGS = 0  # and after them the cursor
    PROMPT = 1
    OUTPUT = 2
    STOP = 3
    BIAS = 4  # tokens and their biases in turn
    PAGES = 5  # of the first table; the other tables follow


class Form(NamedTuple):
    """What an upload can hold. Each form has a program, which spends a little on every line and request unused."""

    lines: int
    requests: int


SMALL = Form(lines=2**7, requests=16)
LARGE = Form(lines=2**11, requests=2**11)


def upload_forms(shapes: Shapes) -> list[Form]:
    """Returns the small form, and the large one too unless the small one holds a full context for every slot."""
    small, large = (form._replace(requests=min(form.requests, shapes.slots)) for form in (SMALL, LARGE))
    is_enough = small.requests == shapes.slots and shapes.slots * shapes.context <= small.lines * WIDTH
    return [small] if is_enough else [small, large]


def pack_binds(binds: Sequence[Bind], forms: Sequence[Form], vocab_size: int) -> Iterator[tuple[Form, np.ndarray]]:
    """Yields the smallest upload that holds all of `binds`, or as many as it takes if none does."""
    settings = [
        _lines(bind.slot, Field.SETTINGS, 0, [*encode_settings(bind.spec, vocab_size), bind.cursor]) for bind in binds
    ]
    lines = np.concatenate(settings + [_lines(bind.slot, *part) for bind in binds for part in _parts(bind)])
    form = next((form for form in forms if len(lines) <= form.lines and len(binds) <= form.requests), forms[-1])
    for start in range(0, len(lines), form.lines):
        upload = empty_upload(form)
        upload[: len(lines) - start] = lines[start : start + form.lines]
        yield form, upload


def empty_upload(form: Form) -> np.ndarray:
    """Returns an upload that changes nothing."""
    # A fresh buffer each time: on a CPU the device reads this very memory, some time after the call returns.
    return np.full((form.lines, HEADER + WIDTH), UNUSED, np.int32)


def _parts(bind: Bind) -> Iterator[tuple[int, int, Any]]:
    """Yields the field, first index and values of each part that the request has besides its settings."""
    spec = bind.spec
    yield Field.PROMPT, 0, bind.tokens[: len(spec.prompt)]
    if output := bind.tokens[len(spec.prompt) :]:
        yield Field.OUTPUT, len(spec.prompt), output
    if spec.stop_ids:
        yield Field.STOP, 0, list(spec.stop_ids)
    if bias := spec.sampling.logit_bias:
        yield Field.BIAS, 0, np.array(list(bias.items()), "i4,f4").view(np.int32)
    for table, pages in enumerate(bind.pages):
        if pages:
            yield Field.PAGES + table, 0, np.maximum(pages, 0)  # whatever stands behind a window must still name a page


def _lines(slot: int, field: int, first: int, values: Any) -> np.ndarray:
    lines = np.full((-(-len(values) // WIDTH), HEADER + WIDTH), UNUSED, np.int32)
    lines[:, :2] = slot, field
    lines[:, 2] = range(first, first + len(values), WIDTH)
    lines[:, HEADER:].flat[: len(values)] = np.asarray(values, np.int32)
    return lines


def bind(slots: Slots, upload: Array, *, requests: int) -> Slots:
    """Write an upload into the slots. No line of settings comes after the first `requests`."""
    slot, field, first, values = jnp.split(upload, [1, 2, HEADER], axis=1)
    index = jnp.where(values == UNUSED, UNUSED, first + jnp.arange(WIDTH))

    def slots_of(wanted: Array) -> Array:
        return jnp.where(wanted, slot, UNUSED)

    def write(array: Array, where: Any, new: Any) -> Array:
        return array.at[where].set(new, mode="drop", wrap_negative_indices=False)

    new = slots_of(field == Field.SETTINGS)[:requests, 0]
    empty = jax.tree.map(lambda array: write(array, new, jnp.zeros((), array.dtype)), slots)
    is_prompt = field == Field.PROMPT
    is_output = field == Field.OUTPUT
    biases = lax.bitcast_convert_type(values[:, 1::2], jnp.float32)
    return Slots(
        tokens=write(empty.tokens, (slots_of(is_prompt | is_output), index), values),
        cursor=write(slots.cursor, new, values[:requests, SETTINGS]),
        page_tables=[
            write(table, (slots_of(field == Field.PAGES + number), index), values)
            for number, table in enumerate(empty.page_tables)
        ],
        settings=write(slots.settings, new, values[:requests, :SETTINGS]),
        is_stop=write(empty.is_stop, (slots_of(field == Field.STOP), values), True),
        in_prompt=write(empty.in_prompt, (slots_of(is_prompt), values), True),
        in_output=empty.in_output.at[slots_of(is_output), values].add(1, mode="drop", wrap_negative_indices=False),
        bias=write(empty.bias, (slots_of(field == Field.BIAS), values[:, ::2]), biases),
    )
