"""`scripts/programs.sh`, on a machine that has only the basic commands and stand-ins for the package managers."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NAMES = {"prometheus", "promtool", "shellcheck", "systemd-analyze", "chromium", "grpcurl", "traefik"}

# A package is a file that names what unpacking it makes: a program that prints its library path.
APT_GET = """
echo "$*" >>"$HOME/calls"
case $* in *' install '*)
    cd "$HOME/.tools/programs/apt/archives"
    echo usr/lib/chromium/chromium >chromium_1.deb
    echo usr/lib/x86_64-linux-gnu/libopus.so >libopus0_1.deb
    echo usr/lib/x86_64-linux-gnu/libc.so.6 >libc6_1.deb
esac
"""
DPKG_DEB = """made=$3/$(cat "$2"); mkdir -p "${made%/*}"; echo 'echo "$LD_LIBRARY_PATH"' >"$made"; chmod +x "$made" """
MICROMAMBA = """
while [ "$1" != --prefix ]; do shift; done
made=$2/bin/${2##*/}; mkdir -p "$2/bin"; chmod +x package; mv package "$made"
"""


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in "environment.sh", "programs.sh":
        shutil.copy(ROOT / "scripts" / name, tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for name in "bash", "cat", "chmod", "dirname", "ln", "mkdir", "mv", "realpath", "rm":
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def fetch(machine, lacking, **commands):
    for name, body in (dict.fromkeys(NAMES - lacking, "") | commands).items():
        (path := machine / "bin" / name.replace("_", "-")).write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    script = "set -euo pipefail; source scripts/environment.sh; source scripts/programs.sh; fetch_programs"
    env = {"PATH": str(machine / "bin"), "HOME": str(machine)}
    return subprocess.run(
        ["bash", "-c", script], cwd=machine, env=env, stderr=subprocess.PIPE, text=True, check=True
    ).stderr


def test_machine_that_has_them_all_fetches_nothing(machine):
    assert fetch(machine, set(), apt_get=APT_GET) == "" and not (machine / "calls").exists()


@pytest.mark.parametrize("managers", [{}, {"apt_get": "exit 100", "micromamba": "exit 1"}])
def test_program_that_cannot_be_had_is_named_and_is_no_error(machine, managers):
    said = fetch(machine, NAMES, **managers)
    assert all(f"could not fetch {name} " in said for name in NAMES)
    assert list((machine / ".tools/programs/bin").iterdir()) == []


def test_debian_package_is_unpacked_once_with_its_libraries_and_never_installed(machine):
    assert "could not" not in fetch(machine, {"chromium"}, apt_get=APT_GET, dpkg_deb=DPKG_DEB)
    libraries = subprocess.check_output(machine / ".tools/programs/bin/chromium", text=True).split(":")[0]
    assert [path.name for path in Path(libraries).iterdir()] == ["libopus.so"]
    (install,) = (line for line in (machine / "calls").read_text().splitlines() if " install " in line)
    assert "--download-only" in install and fetch(machine, {"chromium"}) == ""


@pytest.mark.parametrize(("name", "word"), [("grpcurl", "--version"), ("traefik", "version")])
def test_what_debian_lacks_comes_from_conda_forge_once(machine, name, word):
    (machine / "package").write_text(f'#!/bin/sh\n[ "$1" = {word} ] && echo fetched\n')
    assert "could not" not in fetch(machine, {name}, micromamba=MICROMAMBA)
    assert subprocess.check_output([machine / ".tools/programs/bin" / name, word], text=True) == "fetched\n"
    assert fetch(machine, {name}) == ""
