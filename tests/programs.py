"""Outside programs that some tests drive. `scripts/test` fetches those that the machine lacks, where it can."""

import os
import shutil
from pathlib import Path

import pytest

FETCHED = Path(__file__).parent.parent / ".tools/programs/bin"


def program(name):
    """Its path. Without it the test skips, but not in CI, where a skip would go unseen."""
    if path := shutil.which(name) or shutil.which(name, path=FETCHED):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
