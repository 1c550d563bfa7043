"""However a prompt is cut into chunks, cached, preempted and resumed, each of its states is pooled exactly once."""

import random

import numpy as np
import pytest

from jaxserve.config.options import Options
from jaxserve.core.messages import Cancel, RequestSpec, Start, Weights
from jaxserve.core.pooling import Pooling
from tests import scripted, tiny

WAYS = {
    "cls": lambda states, first: states[first],
    "lasttoken": lambda states, first: states[-1],
    "mean": lambda states, first: states[first:].mean(axis=0),
    "max": lambda states, first: states[first:].max(axis=0),
}


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("preemption", [{}, {"preemption": "swap", "swap_space": 0.02}], ids=["recompute", "swap"])
def test_a_vector_does_not_depend_on_the_schedule(preemption, overlap):
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "page_size": 4, "num_pages": 16}
    options = Options(**sizes, **preemption, async_scheduling=overlap)
    engine = scripted.build_engine(Start(options, tiny.spec_of(tiny.LLAMA), tiny.VOCAB, Weights()))
    draw = random.Random(0)
    specs, cancelled, ended = {}, set(), {}
    while len(specs) < 120 or not engine.idle:
        if len(specs) < 120 and draw.random() < 0.3:
            prompt = [7] * draw.randrange(20) + [draw.randrange(9) for _ in range(draw.randrange(1, 20))]
            pooling = Pooling(tuple(draw.sample(list(WAYS), draw.choice([1, 1, 2]))), draw.randrange(len(prompt)))
            pooling = pooling if draw.random() < 0.8 else None
            total = len(prompt) + (1 if pooling else 12)
            id = len(specs)
            specs[id] = RequestSpec(id, prompt, total, priority=draw.randrange(4), pooling=pooling)
            engine.handle(specs[id])
        if specs and draw.random() < 0.03:
            cancelled.add(id := max(specs))
            engine.handle(Cancel(id))
        ended |= {output.id: output for output in engine.step().outputs if output.ending}
    assert ended.keys() | cancelled == specs.keys()
    pooled = [(specs[id], output) for id, output in ended.items() if specs[id].pooling]
    for spec, output in pooled:
        states = np.array([scripted.state_after(spec.prompt[: end + 1]) for end in range(len(spec.prompt))])
        wanted = np.concatenate([WAYS[mode](states, spec.pooling.first) for mode in spec.pooling.modes])
        np.testing.assert_allclose(np.frombuffer(output.pooled, np.float32), wanted, atol=1e-5)
        assert not output.tokens
    stats = engine.scheduler.stats()
    assert stats.preemptions > 10 and stats.pages_used == 0 and any(output.cached_tokens for _, output in pooled)


def test_a_prompt_that_is_half_pooled_at_an_update_gets_the_new_weights_vector(monkeypatch):
    engine = scripted.build_engine(Start(Options(max_num_batched_tokens=8), tiny.spec_of(tiny.LLAMA), 9, Weights()))
    engine.handle(RequestSpec(0, [7] * 30, 31, pooling=Pooling(("mean",))))
    assert not (engine.step().outputs or engine.step().outputs)
    engine.replace_weights(lambda: monkeypatch.setattr(scripted, "state_after", lambda ids: np.ones(32)), 1)
    (output,) = [output for _ in range(9) for output in engine.step().outputs]
    np.testing.assert_allclose(np.frombuffer(output.pooled, np.float32), 1, atol=1e-6)
    assert output.weights_version == 1
