"""Packs what is sent to the VM."""

import hashlib
import io
import subprocess
import tarfile
from pathlib import Path
from typing import NamedTuple

from jaxserve.utils.errors import InvalidArgument, brief
from scripts.deploy import say
from scripts.deploy.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = (
    *("pyproject.toml", "README.md", "LICENSE*", "jaxserve", "pallas_kernels"),
    *("scripts/environment.sh", "scripts/deploy"),
)


class Source:
    """The files that git tracks and the server needs, as they are on disk. So a stray `.env` or key stays here."""

    def __init__(self) -> None:
        paths = {name: ROOT / name for name in _git("ls-files", "-z", "--", *SHIPPED)}
        if "pyproject.toml" not in paths:
            raise InvalidArgument(f"git does not track {ROOT}; deploy from a clone")
        if links := [name for name, path in paths.items() if path.is_symlink()]:
            raise InvalidArgument(f"{links[0]} is a link, and only plain files are sent; put the file in its place")
        if new := _git("ls-files", "-z", "--others", "--exclude-standard", "--", *SHIPPED):
            say(f"not sending what git does not track (`git add` changes that): {brief(', '.join(new))}")
        self.files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
        self.version = _git("describe", "--always")[0].strip()
        if _git("diff", "-z", "--name-only", "HEAD", "--", *SHIPPED):
            self.version += " with uncommitted changes"


class Bundle(NamedTuple):
    name: str
    archive: bytes


def pack(source: Source, settings: Settings) -> Bundle:
    """A release is named after its content, so that the VM knows one that it already runs."""
    files = {f"source/{name}": content for name, content in source.files.items()}
    files |= {f"settings/{name}": content for name, content in settings.folder().items()}
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()
    files |= {"name": digest[:16].encode(), "version": source.version.encode()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o640 if name.startswith("settings/") else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return Bundle(digest[:16], packed.getvalue())


def _git(*words: str) -> list[str]:
    try:
        result = subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True)
    except FileNotFoundError:
        raise InvalidArgument("git is not installed, and it tells which files to send") from None
    if result.returncode:
        raise InvalidArgument(f"cannot tell which files to send; deploy from a clone ({brief(result.stderr, 120)})")
    return [name for name in result.stdout.split("\0") if name]
