import subprocess
import sys
from unittest.mock import Mock

import pytest

from jaxserve.runtime.host_copies import host_copier

PROGRAM = """
import jax
from jaxserve.runtime.host_copies import host_copier

result = jax.numpy.ones((600, 600))
step = jax.jit(lambda x: x @ x @ x @ x)
for _ in range(10):
    host_copier("cpu")(result := step(result))
"""


@pytest.mark.parametrize(("platform", "copies"), [("cpu", 0), ("gpu", 2), ("tpu", 2)])
def test_only_an_accelerator_s_results_are_copied_early(platform, copies):
    array = Mock()
    host_copier(platform)((array, [array]))
    assert array.copy_to_host_async.call_count == copies


@pytest.mark.slow
def test_python_exits_cleanly_with_results_still_on_their_way():
    assert subprocess.run([sys.executable, "-c", PROGRAM], timeout=300).returncode == 0
