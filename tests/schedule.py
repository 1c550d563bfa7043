"""Decides which rotating tests a commit runs and in what order the files start, and records what both rest on.

`schedule.json` has each file's seconds, and a digest of each group of scripts as it was when its tests last passed.
`./scripts/test --record` refreshes it.
"""

import hashlib
import json
import subprocess
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "tests/schedule.json"
ONE_IN = 4  # a commit runs this share of the rotating tests, unless their mark gives another
UNRECORDED_SECONDS = 30  # a new file starts early enough not to be the last one running
# The rotating tests in these folders all run while the folder, or a script that it tests, differs from the record.
SCRIPTS = {
    "tests/deploy": ["scripts/deploy", "scripts/tpu-vm", "scripts/environment.sh", "scripts/traefik"],
    "tests/ops": ["scripts/ghz", "scripts/loadtest"],
}


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="SEED", help="choose the rotating tests by this, and not by the commit")
    parser.addoption("--record", action="store_true", help="refresh tests/schedule.json from this run")


def pytest_configure(config):
    config.pluginmanager.register(Schedule(config))


def digest(root, names):
    """Returns a digest of the names and contents of these files and folders."""
    paths = [path for name in names for path in [root / name, *sorted((root / name).rglob("*"))]]
    total = hashlib.sha256()
    for path in paths:
        if path.is_file() and "__pycache__" not in path.parts:
            total.update(repr((path.relative_to(root).as_posix(), path.read_bytes())).encode())
    return total.hexdigest()[:12]


def current_commit(root):
    """Returns the commit's name, or a digest of the source in a copy that has no history."""
    if (root / ".git").exists():
        try:
            return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True)[:12]
        except (OSError, subprocess.CalledProcessError):
            pass
    return digest(root, ["jaxserve", "pallas_kernels"])


def has_its_turn(seed, file, index, one_in):
    """Returns whether a file's rotating test runs. Every `one_in` neighbours hold one that does."""
    return (zlib.crc32(f"{seed} {file}".encode()) + index) % one_in == 0


def file_of(test):
    return test.nodeid.partition("::")[0]


class Schedule:
    """The pytest plugin."""

    def __init__(self, config):
        self._config = config
        self._seed = config.getoption("sample") or current_commit(ROOT)
        self._record = json.loads(RECORD.read_text())
        self._digests = {folder: digest(ROOT, [folder, *scripts]) for folder, scripts in SCRIPTS.items()}
        self._changed = [folder for folder in SCRIPTS if self._digests[folder] != self._record["passed"].get(folder)]
        self._seconds = defaultdict(float)
        self._skipped = set()

    def pytest_report_header(self):
        changed = [f"all of {folder}, which has changed since the last --record" for folder in self._changed]
        return "rotating tests: " + "; ".join([f"--sample={self._seed}", *changed])

    @pytest.hookimpl(tryfirst=True)  # `-m` must see the new marks
    def pytest_collection_modifyitems(self, items):
        """Leaves the rotating tests that are out of turn to `--all`, and starts the longest files first."""
        seen = Counter()
        for item in items:
            file = file_of(item)
            if (mark := item.get_closest_marker("rotating")) and not file.startswith(tuple(self._changed)):
                if not has_its_turn(self._seed, file, seen[file], mark.kwargs.get("one_in", ONE_IN)):
                    item.add_marker("thorough")
                seen[file] += 1
        items.sort(key=lambda item: -self._record["seconds"].get(file_of(item), UNRECORDED_SECONDS))

    def pytest_runtest_logreport(self, report):
        self._seconds[file_of(report)] += report.duration
        if report.skipped:
            self._skipped.add(file_of(report))

    def pytest_sessionfinish(self, exitstatus):
        if not self._config.getoption("record") or hasattr(self._config, "workerinput"):
            return
        seconds = self._record["seconds"] | {file: round(total) for file, total in self._seconds.items()}
        seconds = {file: seconds[file] for file in sorted(seconds) if (ROOT / file).exists()}
        passed = {folder: self._digests[folder] for folder in SCRIPTS if exitstatus == 0 and self._ran_whole(folder)}
        record = {"passed": self._record["passed"] | passed, "seconds": seconds}
        RECORD.write_text(json.dumps(record, indent=2) + "\n")

    def _ran_whole(self, folder):
        option = self._config.option
        narrowed = option.keyword or option.deselect or any("::" in name for name in self._config.args)
        narrowed = narrowed or getattr(option, "lf", False) or option.markexpr not in ("", "not thorough")
        files = {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).glob("test_*.py")}
        return not narrowed and files <= self._seconds.keys() - self._skipped
