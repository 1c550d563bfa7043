"""The shell scripts, the unit and the Dockerfile, by the tools that can read them here."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from scripts.deploy.bundle import ROOT
from tests.programs import program
from tests.server.helpers import scripted_server

UNIT = (ROOT / "scripts/deploy/jaxserve.service").read_text()


def is_shell(path):
    with open(path, "rb") as file:
        return path.suffix in (".sh", ".bash") or re.match(rb"#!.*\b(ba|da)?sh\b", file.readline(200))


@pytest.mark.slow
def test_every_shell_script_passes_shellcheck():
    names = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True).split("\0")
    scripts = [name for name in names if (ROOT / name).is_file() and is_shell(ROOT / name)]
    assert {".ci/run", "scripts/tpu-vm", "scripts/environment.sh"} <= set(scripts)
    command = program("shellcheck"), "-x", "--exclude=SC2119"  # which objects to a function's optional argument
    result = subprocess.run([*command, *scripts], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("text", "sound"), [(UNIT, True), (UNIT.replace("KillMode", "KilMode"), False)], ids=["as it is", "with a typo"]
)
def test_systemd_accepts_the_unit_and_would_notice_a_typo(tmp_path, text, sound):
    (tmp_path / "jaxserve.service").write_text(re.sub(r"ExecStart=\S+", "ExecStart=/bin/sh", text))
    command = [program("systemd-analyze"), "verify", "--recursive-errors=no", tmp_path / "jaxserve.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode == 0) == sound, result.stderr


def test_systemd_leaves_the_engine_to_the_front():
    assert {"KillMode=mixed", "OOMPolicy=continue"} <= set(UNIT.splitlines())


def test_systemd_starts_a_host_again_after_any_exit_and_never_gives_up():
    assert {"Restart=always", "StartLimitIntervalSec=0", "Type=exec"} <= set(UNIT.splitlines())
    assert "RestartPreventExitStatus" not in UNIT and UNIT.index("StartLimitIntervalSec") < UNIT.index("[Service]")


@pytest.mark.slow
def test_commands_that_ask_no_plan_wait_for_no_large_import():
    code = "import sys, scripts.deploy.__main__; print(*{name.split('.')[0] for name in sys.modules})"
    imported = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    others = {name for name in imported - sys.stdlib_module_names if not name.startswith(("_", "cython"))}
    small = {"fsspec", "google_crc32c", "msgspec", "yaml", "typing_extensions", "sitecustomize"}
    small.add("zstandard")  # which fsspec imports if it is there
    assert others <= {"jaxserve", "scripts", *small}


def instructions(word):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.removeprefix(word).strip() for line in lines if line.startswith(f"{word} ")]


def test_the_image_installs_the_extra_for_each_accelerator_and_refuses_others():
    def install(accelerator):
        script = 'pip() { echo "$3"; }; ' + re.sub(r"--mount=\S+", "", instructions("RUN")[0])
        result = subprocess.run(["/bin/sh", "-c", script], env={"ACCELERATOR": accelerator}, capture_output=True)
        return result.returncode, result.stdout.decode().strip()

    assert install("cpu") == (0, "/source") and install("gpu") == (2, "")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for name in "tpu", "cuda", "cuda12":
        assert name in extras and install(name) == (0, f"/source[{name}]")


@pytest.mark.slow
def test_the_images_context_is_enough_for_the_wheel(tmp_path):
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    for path in (path for name in kept for path in ROOT.glob(name)):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {"jaxserve", "pallas_kernels"} <= {Path(name).parts[0] for name in wheel.namelist()}


@pytest.mark.slow
def test_the_images_health_check_follows_the_server(tiny_llama):
    _, *words = json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])
    with scripted_server(tiny_llama) as server:
        check = {"args": [sys.executable, *words], "env": {"JAXSERVE_HTTP_PORT": server.http_address.split(":")[1]}}
        assert subprocess.run(**check).returncode == 0
    assert subprocess.run(**check, capture_output=True).returncode == 1
