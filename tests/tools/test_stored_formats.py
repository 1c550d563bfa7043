"""A checkpoint of each format gives logprobs that were recorded apart from today's code."""

import json

import numpy as np
import pytest

from tests import families, four_bit, tiny
from tests.tools.test_convert import SIZES, scores

# What the release that wrote format 1 computed for its fixture. That of format 2 has the same weights.
RELEASED = [
    *(-8.31223, -7.34446, -5.16306, -8.39493, -6.84760, -7.59661, -3.57173, -7.34098, -5.13758, -7.83369),
    *(-6.55816, -8.03550, -7.85845, -4.39364, -7.52412, -5.83624, -5.65638, -7.37216, -8.31616, -7.31736),
    *(-3.89215, -7.72849, -6.02688, -6.56134, -7.05015, -8.32526, -7.06057, -4.73686),
]
CASES = {
    1: (families.PROMPTS[0], RELEASED),
    2: (families.PROMPTS[0], RELEASED),
    3: (four_bit.PROMPT, four_bit.expected("gptq_v2")["logprobs"]),  # from transformers
}


@pytest.mark.slow
@pytest.mark.parametrize("version", CASES)
def test_a_checkpoint_of_each_format_keeps_its_logprobs(version):
    folder = tiny.DATA / f"format-{version}"
    prompt, expected = CASES[version]
    assert json.loads((folder / "jaxserve.json").read_text())["format_version"] == version
    np.testing.assert_allclose(scores(folder, prompt, **SIZES, tensor_parallel_size=2), expected, atol=2e-4)
