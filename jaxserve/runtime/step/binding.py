"""Puts a step's new requests into their slots with one upload, whose size follows what they hold.

The upload is int32 `[segments, 3 + WIDTH]`. A segment has a slot, a field, the index of its first value within that
field, and the values. The segments of settings come first, one for each request, and each also empties its slot.

The device builds what is as long as the vocabulary. For example, each token of the prompt sets its flag in `in_prompt`.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.step.slots import Settings, Slots, encode_settings

HEADER = 3  # words of a segment, before its values
WIDTH = 32  # values in a segment
UNUSED = np.iinfo(np.int32).max  # fills the rest. As a slot or a token it is out of range, so its write is dropped
SETTINGS = len(Settings._fields)
DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Field(IntEnum):
    SETTINGS = 0  # and after them the cursor
    PROMPT = 1
    OUTPUT = 2
    STOP = 3
    BIAS = 4  # tokens and their biases in turn
    PAGES = 5  # of the first table; the other tables follow


class Form(NamedTuple):
    """What an upload can hold. Each form has a program, which spends a little on every unused entry."""

    segments: int
    requests: int


SMALL = Form(segments=2**7, requests=16)
LARGE = Form(segments=2**11, requests=2**11)


def upload_forms(shapes: Shapes) -> list[Form]:
    """Returns the small form, and the large one too unless the small one holds a full context for every slot."""
    small, large = (form._replace(requests=min(form.requests, shapes.slots)) for form in (SMALL, LARGE))
    is_enough = small.requests == shapes.slots and shapes.slots * shapes.context <= small.segments * WIDTH
    return [small] if is_enough else [small, large]


def pack_binds(binds: Sequence[Bind], forms: Sequence[Form], vocab_size: int) -> Iterator[tuple[Form, np.ndarray]]:
    """Yields the smallest upload that holds all of `binds`, or as many as it takes if none does."""
    settings = [_segments(bind.slot, *_settings(bind, vocab_size)) for bind in binds]
    segments = np.concatenate(settings + [_segments(bind.slot, *part) for bind in binds for part in _parts(bind)])
    form = next((form for form in forms if len(segments) <= form.segments and len(binds) <= form.requests), forms[-1])
    for start in range(0, len(segments), form.segments):
        upload = empty_upload(form)
        upload[: len(segments) - start] = segments[start : start + form.segments]
        yield form, upload


def empty_upload(form: Form) -> np.ndarray:
    """Returns an upload that changes nothing."""
    # A fresh buffer each time: on a CPU the device reads this very memory, some time after the call returns.
    return np.full((form.segments, HEADER + WIDTH), UNUSED, np.int32)


def _settings(bind: Bind, vocab_size: int) -> tuple[int, int, Any]:
    return Field.SETTINGS, 0, [*encode_settings(bind.spec, vocab_size), bind.cursor]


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
            yield Field.PAGES + table, 0, np.maximum(pages, 0)  # an entry behind a window must still name a page


def _segments(slot: int, field: int, first: int, values: Any) -> np.ndarray:
    segments = np.full((-(-len(values) // WIDTH), HEADER + WIDTH), UNUSED, np.int32)
    segments[:, :2] = slot, field
    segments[:, 2] = range(first, first + len(values), WIDTH)
    segments[:, HEADER:].flat[: len(values)] = np.asarray(values, np.int32)
    return segments


def bind(slots: Slots, upload: Array, *, requests: int, branches: bool) -> Slots:
    """Writes an upload into the slots. No segment of settings comes after the first `requests`."""
    slots = _start_afresh(slots, upload[:requests], branches=branches)
    slot, field, first, values = jnp.split(upload, [1, 2, HEADER], axis=1)
    index = jnp.where(values == UNUSED, UNUSED, first + jnp.arange(WIDTH))

    def entries(array: Array, wanted: Array, column: Array) -> Any:
        return array.at[jnp.where(wanted, slot, UNUSED), column]

    is_prompt = field == Field.PROMPT
    is_output = field == Field.OUTPUT
    biases = lax.bitcast_convert_type(values[:, 1::2], jnp.float32)
    return slots._replace(
        tokens=entries(slots.tokens, is_prompt | is_output, index).set(values, **DROP),
        page_tables=[
            entries(table, field == Field.PAGES + number, index).set(values, **DROP)
            for number, table in enumerate(slots.page_tables)
        ],
        is_stop=entries(slots.is_stop, field == Field.STOP, values).set(True, **DROP),
        in_prompt=entries(slots.in_prompt, is_prompt, values).set(True, **DROP),
        in_output=entries(slots.in_output, is_output, values).add(1, **DROP),
        bias=entries(slots.bias, field == Field.BIAS, values[:, ::2]).set(biases, **DROP),
    )


def _start_afresh(slots: Slots, segments: Array, *, branches: bool) -> Slots:
    """Empties the slot of each segment of settings, and gives it those settings and its cursor."""
    is_new = segments[:, 1] == Field.SETTINGS

    def contents(segment: Array) -> Slots:
        zeros: Slots = jax.tree.map(lambda array: jnp.zeros(array.shape[1:], array.dtype), slots)
        return zeros._replace(settings=segment[HEADER : HEADER + SETTINGS], cursor=segment[HEADER + SETTINGS])

    def write_one(number: Array, slots: Slots) -> Any:
        segment = segments[number]
        write = partial(lax.dynamic_update_index_in_dim, index=segment[0], axis=0)
        return jax.tree.map(write, slots, contents(segment))

    def write_all(array: Array, new: Array) -> Array:
        return array.at[jnp.where(is_new, segments[:, 0], UNUSED)].set(new, **DROP)

    # For `write_all` a CPU would make the zeros of every segment, used or not.
    if branches:
        return cast(Slots, lax.fori_loop(0, is_new.sum(), write_one, slots))
    return cast(Slots, jax.tree.map(write_all, slots, jax.vmap(contents)(segments)))
