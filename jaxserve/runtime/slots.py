"""What the device knows of each running request, so that a step needs no token from the host."""

from typing import Any, NamedTuple

import numpy as np

from jaxserve.core.messages import RequestSpec
from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes

_SAFE = 1e-15, 1e15  # divisors in this range keep float32 logits finite


class Slots(NamedTuple):
    """On the device each field has a leading `[slots]` axis. `fill_slot` makes one slot's values, without it."""

    tokens: Any  # [context]
    cursor: Any  # how many of them have KV
    page_tables: Any  # a list; each is [pages of a full context]
    key: Any  # [2], the halves of the seed
    temperature: Any  # 0 is greedy
    top_k: Any  # 0 is off
    top_p: Any
    min_p: Any
    logprobs: Any  # how many alternatives, or -1 for no logprobs at all
    constrained: Any  # by a grammar
    adjusted: Any  # whether any field below has an effect
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    stops_from: Any  # the first position at which a stop token may stand
    is_stop: Any  # [vocab]
    in_prompt: Any  # [vocab]
    in_output: Any  # [vocab], a count
    bias: Any  # [vocab]


EMPTY = Bind(slot=0, spec=RequestSpec(id=0, prompt=[], limit=0), tokens=())


def fill_slot(bind: Bind, shapes: Shapes, vocab_size: int) -> Slots:
    spec, sampling = bind.spec, bind.spec.sampling
    tokens = _array(shapes.context, np.int32, slice(len(bind.tokens)), bind.tokens)
    prompt, output = np.split(tokens[: len(bind.tokens)], [len(spec.prompt)])
    return Slots(
        tokens=tokens,
        cursor=np.int32(bind.cursor),
        page_tables=[  # whatever stands behind a window must still name a page
            _array(shapes.pages_for(shapes.context), np.int32, slice(len(pages)), pages).clip(0)
            for pages in bind.pages or [()] * len(shapes.windows)
        ],
        key=np.array(divmod(sampling.seed, 2**32), np.uint32),
        temperature=np.float32(0 if sampling.greedy else min(sampling.temperature, _SAFE[1])),
        top_k=np.int32(sampling.top_k if sampling.top_k < vocab_size else 0),
        top_p=np.float32(sampling.top_p),
        min_p=np.float32(sampling.min_p),
        logprobs=np.int32(-1 if sampling.logprobs is None else sampling.logprobs),
        constrained=np.bool_(bool(sampling.grammar)),
        adjusted=np.bool_(sampling.adjusts_logits),
        repetition_penalty=np.float32(np.clip(sampling.repetition_penalty, *_SAFE)),
        presence_penalty=np.float32(sampling.presence_penalty),
        frequency_penalty=np.float32(sampling.frequency_penalty),
        stops_from=np.int32(len(spec.prompt) + sampling.min_tokens),
        is_stop=_array(vocab_size, np.bool_, list(spec.stop_ids), True),
        in_prompt=_array(vocab_size, np.bool_, prompt, True),
        in_output=np.bincount(output, minlength=vocab_size).astype(np.int32),
        bias=_array(vocab_size, np.float32, list(sampling.logit_bias), list(sampling.logit_bias.values())),
    )


def _array(size: int, dtype: type, where: Any, values: Any) -> np.ndarray:
    array: np.ndarray = np.zeros(size, dtype)
    array[where] = values
    return array
