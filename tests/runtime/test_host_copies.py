import subprocess
import sys

import pytest

PROGRAM = """
import jax
from jaxserve.runtime.host_copies import copy_to_host_early

result = jax.numpy.ones((600, 600))
step = jax.jit(lambda x: x @ x @ x @ x)
for _ in range(10):
    result = copy_to_host_early(step(result))
"""


@pytest.mark.slow
def test_python_exits_cleanly_with_results_still_on_their_way():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=300).returncode == 0
