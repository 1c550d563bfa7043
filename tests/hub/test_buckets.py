"""Runs `cases.py` in a network namespace of its own. No test outside that file may give the product a bucket."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
ISOLATED = "unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.hub.isolation"


@pytest.mark.slow
def test_buckets_work_against_an_emulator(tmp_path):
    try:
        subprocess.run(ISOLATED, cwd=ROOT, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
        pytest.skip(f"Google's clients run only in a network namespace with loopback alone, and none opens: {reason}")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "GOOGLE_", "FSSPEC_"))}
    env["HOME"] = str(tmp_path)  # where the clients would look for credentials
    words = HERE / "cases.py", "--basetemp", tmp_path / "cases", "-p", "no:cacheprovider", "--timeout", "180"
    result = subprocess.run([*ISOLATED, *words], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
