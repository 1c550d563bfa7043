"""What the device knows of each running request, so that a step needs no token from the host."""

import struct
from typing import Any, NamedTuple

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jaxserve.core.messages import RequestSpec
from jaxserve.core.shapes import Shapes

_SAFE = 1e-15, 1e15  # divisors in this range keep float32 logits finite


class Settings(NamedTuple):
    """A request's sampling values. They are stored as one row of words, since a program pays for each argument."""

    seed_high: Any
    seed_low: Any
    temperature: Any  # 0 is greedy
    top_k: Any  # 0 is off
    top_p: Any
    min_p: Any
    logprobs: Any  # how many alternatives, or -1 for no logprobs at all
    constrained: Any  # 1 if it obeys the masks
    adjusted: Any  # 1 if there is a bias, or if any field below has an effect
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    stops_from: Any  # the first position at which a stop token may stand
    prompt_size: Any


_TYPES = "IIfiffiiifffii"  # of the fields of `Settings`, in the letters that `struct` and NumPy share


class Slots(NamedTuple):
    """The state of every slot. Each field has a leading `[slots]` axis."""

    tokens: Any  # [context]
    cursor: Any  # how many of them have KV
    page_tables: Any  # a list; each is [pages of a full context]
    settings: Any  # [fields of `Settings`]
    is_stop: Any  # [vocab]
    in_prompt: Any  # [vocab]
    in_output: Any  # [vocab], a count
    bias: Any  # [vocab]

    def settings_of(self, slot: Array) -> Settings:
        """Returns the values of the slots listed in `slot`, each field as `[rows]`."""
        words = self.settings[slot]
        return Settings._make(lax.bitcast_convert_type(words[:, at], np.dtype(kind)) for at, kind in enumerate(_TYPES))


def describe_slots(shapes: Shapes, vocab_size: int) -> Slots:
    """Returns the shape and type of every field. All start as zeros."""

    def field(dtype: type, *shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((shapes.slots, *shape), dtype)

    return Slots(
        tokens=field(np.int32, shapes.context),
        cursor=field(np.int32),
        page_tables=[field(np.int32, shapes.pages_for(shapes.context)) for _ in shapes.windows],
        settings=field(np.int32, len(Settings._fields)),
        is_stop=field(np.bool_, vocab_size),
        in_prompt=field(np.bool_, vocab_size),
        in_output=field(np.int32, vocab_size),
        bias=field(np.float32, vocab_size),
    )


def encode_settings(spec: RequestSpec, vocab_size: int) -> np.ndarray:
    """Returns a request's row of `Slots.settings`."""
    sampling = spec.sampling
    settings = Settings(
        seed_high=sampling.seed >> 32,
        seed_low=sampling.seed % 2**32,
        temperature=0 if sampling.greedy else min(sampling.temperature, _SAFE[1]),
        top_k=sampling.top_k if sampling.top_k < vocab_size else 0,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
        constrained=sampling.masked,
        adjusted=sampling.adjusts_logits,
        repetition_penalty=min(max(sampling.repetition_penalty, _SAFE[0]), _SAFE[1]),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        stops_from=len(spec.prompt) + sampling.min_tokens,
        prompt_size=len(spec.prompt),
    )
    return np.frombuffer(struct.pack(_TYPES, *settings), np.int32)
