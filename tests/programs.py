"""Outside programs that some tests drive. `scripts/test` fetches those that the machine lacks, where it can."""

import os
import shutil
from pathlib import Path

import pytest

FETCHED = Path(__file__).parent.parent / ".tools/programs/bin"
NODE_MODULES = FETCHED.parent / "node/node_modules"


def program(name):
    """Its path. Without it the test skips, but not in CI, where a skip would go unseen."""
    if path := shutil.which(name) or shutil.which(name, path=FETCHED):
        return path
    return _missing(name)


def node_modules():
    """The folder of the packages that `tests/package.json` lists."""
    return NODE_MODULES if NODE_MODULES.exists() else _missing("what tests/package.json lists")


def _missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
