"""The choice of the rotating tests follows the commit, and a changed script brings back all of its tests."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.schedule import ROOT, SCRIPTS, current_commit, has_its_turn

CONFTEST = "from tests.schedule import pytest_addoption, pytest_configure"
TESTS = """
import os, pytest

@pytest.mark.rotating
@pytest.mark.parametrize("case", range(8))
def test_case(case):
    assert "FAIL" not in os.environ
"""


def test_each_commit_runs_its_share_and_every_case_gets_a_turn():
    samples = [[index for index in range(28) if has_its_turn(seed, "file", index, 14)] for seed in range(100)]
    assert {len(sample) for sample in samples} == {2}
    assert set().union(*samples) == set(range(28))


def test_the_seed_follows_the_commit_or_without_git_the_source(tmp_path):
    (tmp_path / "jaxserve").mkdir()
    seeds = []
    for text in "ab":
        (tmp_path / "jaxserve/module.py").write_text(text)
        seeds.append(current_commit(tmp_path))
    for message in "ab":
        script = f"git init -q && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m {message}"
        subprocess.run(script, shell=True, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True)
        seeds.append(current_commit(tmp_path))
    assert len(set(seeds)) == 4 and current_commit(tmp_path) == seeds[-1]


def test_the_scripts_that_are_watched_exist():
    assert [name for folder, names in SCRIPTS.items() for name in (folder, *names) if not (ROOT / name).exists()] == []


@pytest.mark.slow
def test_all_of_a_script_s_tests_run_until_a_whole_run_that_passed_is_recorded(tmp_path):
    files = {"tests/conftest.py": CONFTEST, "tests/deploy/test_a.py": TESTS, "scripts/tpu-vm": "first"}
    files |= {"tests/schedule.json": '{"passed": {}, "seconds": {}}', "pytest.ini": "[pytest]\npythonpath = ."}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copy(Path(__file__).with_name("schedule.py"), tmp_path / "tests")

    def count_run(*arguments, **variables):
        command = [sys.executable, "-m", "pytest", "tests", "-m", "not thorough", *arguments]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
        output = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout
        return int(re.search(r"(\d+) (passed|failed)", output.splitlines()[-1])[1])

    assert count_run("--record", FAIL="1") == 8
    assert count_run("--record", "-k", "not 0") == 7
    assert count_run("--record") == 8
    assert count_run() == 2
    assert list(json.loads((tmp_path / "tests/schedule.json").read_text())["seconds"]) == ["tests/deploy/test_a.py"]
    (tmp_path / "scripts/tpu-vm").write_text("second")
    assert count_run() == 8
