"""The n-gram proposer's program, on text as tokens."""

import jax
import numpy as np
import pytest

from jaxserve.core.messages import RequestSpec
from jaxserve.core.plan import Bind
from jaxserve.core.shapes import Shapes
from jaxserve.runtime.step.drafts import propose_ngrams
from jaxserve.runtime.step.forward import DeviceBatch
from tests.slots import bound

SHAPES = Shapes(context=16, slots=1, max_num_batched_tokens=1, page_size=4, pages=4)
program = jax.jit(propose_ngrams, static_argnames=("rows", "count"))


def drafted(text, samples=True):
    """The slot's text after drafting."""
    tokens = list(text.encode())
    slots = bound([Bind(0, RequestSpec(0, tokens, 16), tokens, len(text) - 1)], SHAPES, 128)
    batch = DeviceBatch(*np.zeros((len(DeviceBatch._fields), 1), np.int32))._replace(
        samples=np.array([samples], np.int32)
    )
    return bytes(program(slots, batch, rows=1, count=3)[0].tokens[0].tolist()).rstrip(b"\0").decode()


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ("abcde.a", "bcd"),
        ("xab123b456ab", "123"),  # the longest match
        ("a123a456a", "456"),  # of equal ones, the latest
        ("..abab", "aba"),
        (".aa", "aaa"),
        ("abcdefghijklm.a", "b"),  # no further than the context
    ],
)
def test_ngram_drafts_what_followed_before(text, drafts):
    assert drafted(text) == text + drafts


def test_a_row_in_the_middle_of_its_prompt_keeps_its_tokens():
    assert drafted("abcde.a", samples=False) == "abcde.a"
