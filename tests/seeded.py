"""Requests and logits whose tokens must never change. `data/seeded_tokens.json` has those of release 0b95fbc."""

import numpy as np

from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes

VOCAB, POSITIONS = 1500, 32
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {7: 3.0}}
# Each case has the cheapest sampler that serves it on a GPU.
CASES = [
    ("argmax", {"temperature": 0}),
    ("argmax", {"temperature": 0, "top_p": 0.1, "top_k": 100}),
    ("draw", {}),
    ("draw", {"temperature": 0.6, "top_p": 0.9}),
    ("draw", {"temperature": 3.0, "top_p": 0.5}),
    ("draw", {"top_k": 1}),
    ("draw", {"temperature": 2.0, "top_k": 64}),
    ("draw", {"top_k": VOCAB}),
    ("draw", {"min_p": 0.1}),
    ("draw", {"temperature": 1.5, "top_k": 20, "top_p": 0.6, "min_p": 0.05}),
    ("adjust", {"temperature": 0, **PENALTIES}),
    ("adjust", {"temperature": 0.7, "top_p": 0.8, "top_k": 20, **PENALTIES}),
    ("adjust", {"top_p": 0.7, "logprobs": 5}),
    ("adjust", {"top_p": 0.7, "grammar": "g"}),
    ("adjust", {"min_tokens": 9}),
    ("sample", {"top_p": 0.49}),
    ("sample", {"temperature": 4.0, "top_p": 0.02}),
    ("sample", {"temperature": 2.0, "top_k": 65}),
    ("sample", {"temperature": 2.0, "top_k": 500, "top_p": 0.3, "min_p": 0.01, **PENALTIES}),
]
SHAPES = Shapes(context=512, slots=len(CASES), max_num_batched_tokens=4, page_size=4, pages=4)


def binds():
    tokens, stop_ids = tuple(range(500)), frozenset(range(0, VOCAB, 2))
    samplings = [Sampling(seed=3**slot * 2**31 + slot, **values) for slot, (_, values) in enumerate(CASES)]
    specs = [RequestSpec(0, list(tokens[:300]), 512, sampling, stop_ids) for sampling in samplings]
    return [Bind(slot, spec, tokens) for slot, spec in enumerate(specs)]


def rows():
    """Returns the logits, and the fields of `Picks`. Rows run from flat to peaked, and every third is full of ties."""
    random = np.random.RandomState(0)  # whose numbers NumPy promises to keep
    slot, position = np.divmod(np.arange(len(CASES) * POSITIONS, dtype=np.int32), POSITIONS)
    logits = random.normal(size=(len(slot), VOCAB)) * (0.25 + position[:, None] / 8)
    logits[::3] = np.round(logits[::3] * 4) / 4 + 8
    allowed = random.randint(-(2**31), 2**31, (len(slot), -(-VOCAB // 32)), np.int32)
    return logits.astype(np.float32), (slot, position, slot >= 0, np.zeros((len(slot), 0), np.int32), allowed)
