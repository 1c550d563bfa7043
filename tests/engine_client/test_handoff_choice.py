"""Which requests a decode server computes by itself, though it has a prefill server."""

from types import SimpleNamespace

import pytest

from jaxserve.config.options import Options
from jaxserve.core.messages import RequestSpec, Sampling, Start, Weights
from jaxserve.core.pooling import Pooling
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.kv_transfer import KVTransferClient
from tests import tiny

SHAPES = Shapes(context=64, slots=2, max_num_batched_tokens=8, page_size=4, pages=16, ridge_tokens=8)


@pytest.mark.parametrize("needs", [{"pooling": Pooling(("mean",))}, {"sampling": Sampling(prompt_logprobs=0)}])
def test_a_request_that_needs_more_of_its_prompt_than_the_kv_goes_straight_to_the_engine(needs):
    sent = []
    start = Start(Options(), tiny.spec_of(tiny.LLAMA), tiny.VOCAB, Weights())
    client = KVTransferClient(SimpleNamespace(send=sent.append), ["a prefill server"], start, SHAPES)
    client.send(spec := RequestSpec(0, [1] * 40, 41, **needs))
    assert sent == [spec] and client.outcomes["unneeded"] == 1 and not client.busy
