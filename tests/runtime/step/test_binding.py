"""A step's new requests reach their slots whole, in one upload that grows with neither vocabulary nor context."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import NO_PAGE, Bind
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.step.binding import pack_binds, upload_forms
from tests.slots import bound

VOCAB = 301
SHAPES = Shapes(context=4001, slots=20, max_num_batched_tokens=32, page_size=4, pages=9000, windows=(None, 64))
LLAMA = Shapes(context=131072, slots=256, max_num_batched_tokens=2048, page_size=16, pages=30000)


def random_bind(random, slot, length):
    """Of a request that was preempted after some output, and has every part."""

    def some_tokens(count):
        return random.integers(VOCAB, size=count).tolist()

    tokens, cursor = some_tokens(length), int(random.integers(length))
    bias = {token: random.normal() for token in some_tokens(40)}
    prompt = tokens[: random.integers(length) + 1]
    spec = RequestSpec(slot, prompt, SHAPES.context, Sampling(logit_bias=bias), frozenset(some_tokens(40)))
    pages = random.integers(NO_PAGE, 20, (2, SHAPES.pages_for(cursor))).tolist()
    return Bind(slot, spec, tuple(tokens), cursor, pages)


def assert_holds(slots, bind):
    own = jax.tree.map(lambda field: np.asarray(field)[bind.slot], slots)
    prompt, output = bind.spec.prompt, bind.tokens[len(bind.spec.prompt) :]
    assert own.tokens.tolist() == [*bind.tokens] + [0] * (SHAPES.context - len(bind.tokens))
    assert own.cursor == bind.cursor
    for table, pages in zip(own.page_tables, bind.pages or [[], []], strict=True):
        assert table.tolist() == [max(page, 0) for page in pages] + [0] * (len(table) - len(pages))
    assert set(np.flatnonzero(own.is_stop)) == bind.spec.stop_ids
    assert set(np.flatnonzero(own.in_prompt)) == set(prompt)
    assert own.in_output.tolist() == [output.count(token) for token in range(VOCAB)]
    assert own.bias.tolist() == [np.float32(bind.spec.sampling.logit_bias.get(token, 0)) for token in range(VOCAB)]


def uploads(binds, shapes, vocab_size):
    return [upload for _, upload in pack_binds(binds, upload_forms(shapes), vocab_size)]


@pytest.mark.parametrize(
    ("lengths", "count"), [([1, 31, 32, 33, 64], 1), ([2] * 17, 1), ([SHAPES.context] * 2, 1), ([4000] * 19, 2)]
)
@pytest.mark.parametrize("branches", [True, False])
def test_new_requests_replace_all_of_the_old_ones_and_spare_the_other_slots(lengths, count, branches):
    random = np.random.default_rng(0)
    old = [random_bind(random, slot, 3000) for slot in range(SHAPES.slots)]
    places = random.permutation(SHAPES.slots).tolist()
    new = [random_bind(random, slot, length) for slot, length in zip(places, lengths, strict=False)]
    new.append(Bind(places[-1], RequestSpec(0, [0], 2), (0,)))
    assert len(uploads(new, SHAPES, VOCAB)) == count
    slots = bound(new, SHAPES, VOCAB, bound(old, SHAPES, VOCAB), branches)
    for bind in {bind.slot: bind for bind in old + new}.values():
        assert_holds(slots, bind)


def test_every_sampling_value_arrives():
    values = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "logprobs": 3}
    values |= {"repetition_penalty": 1.5, "presence_penalty": -2.0, "frequency_penalty": 0.75}
    sampling = Sampling(seed=2**64 - 2**31 - 1, min_tokens=5, grammar="g", **values)
    slots = bound([Bind(3, RequestSpec(0, [1, 2], 9, sampling), (1, 2))], SHAPES, VOCAB)
    found = {name: value.item() for name, value in slots.settings_of(np.array([3]))._asdict().items()}
    derived = {"seed_high": 2**32 - 1, "seed_low": 2**31 - 1, "stops_from": 7, "constrained": 1, "adjusted": 1}
    assert found == values | derived | {"prompt_size": 2}


@pytest.mark.parametrize(
    ("requests", "length", "most_bytes"),
    [(1, 1, 18_000), (1, 3900, 18_000), (16, 128, 18_000), (256, 128, 290_000), (1, 65_000, 290_000)],
)
def test_a_step_has_one_upload_whose_size_follows_its_requests_alone(requests, length, most_bytes):
    spec = RequestSpec(0, [5] * length, length + 9, Sampling(logit_bias={7: 1.0}), frozenset({1, 2}))
    binds = [Bind(slot, spec, spec.prompt) for slot in range(requests)]
    [upload] = uploads(binds, LLAMA, 128256)
    assert upload.nbytes <= most_bytes
    [other] = uploads(binds, replace(LLAMA, context=2**20), 262144)
    assert other.nbytes == upload.nbytes
