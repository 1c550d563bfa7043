"""Writes a converted checkpoint atomically. Readers find the old one or the new one, and never a part of either."""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import msgspec

from jaxserve.hub.manifest import CONTENT, MANIFEST, SMALL_FILES, WEIGHTS, Manifest
from jaxserve.utils import storage
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import user_path

logger = logging.getLogger(__name__)

type Fill = Callable[[Path, str], Manifest]  # takes a local folder for the small files, and the path for the weights


class LocalFolder:
    """The checkpoint is written to a temporary folder, which is then renamed."""

    def __init__(self, name: str, overwrite: bool) -> None:
        self._target = user_path(name).resolve()
        self._overwrite = overwrite
        self._check()

    def _check(self) -> None:
        target = self._target
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            _check_replaceable(str(target), (target / MANIFEST).exists(), self._overwrite)

    def write(self, fill: Fill) -> Manifest:
        target = self._target
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            new = Path(scratch, "new")
            old = Path(scratch, "old")
            new.mkdir()
            manifest = fill(new, str(new / WEIGHTS))
            (new / MANIFEST).write_bytes(manifest.encode())
            self._check()  # it may have been made meanwhile
            try:
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
        return manifest


class BucketFolder:
    """A bucket cannot rename, so each conversion fills a subfolder of its own, and then the manifest names that."""

    def __init__(self, url: str, overwrite: bool) -> None:
        self._url = url
        self._before = storage.file_sizes(url)
        if not all(re.match(f"{CONTENT}/", name) for name in self._before):  # which failed conversions left
            _check_replaceable(url, MANIFEST in self._before, overwrite)
        self._system = storage.filesystem(url)
        self._generation = 0  # the number that stands for no object
        if MANIFEST in self._before:
            with storage.reaching(url, "read"):
                self._generation = int(self._system.info(f"{url}/{MANIFEST}")["generation"])
        storage.check_writable(url)

    def write(self, fill: Fill) -> Manifest:
        content = f"conversion-{uuid4().hex[:12]}"
        with storage.reaching(self._url, "write to"):
            manifest = msgspec.structs.replace(self._upload(f"{self._url}/{content}", fill), content=content)
            self._commit(manifest)  # one that seems to fail may have arrived, so the files stay
        # A conversion that is still at work on one of these began before this manifest, so it cannot write its own.
        ours = (name for name in self._before if re.match(f"({CONTENT}|{WEIGHTS})/", name) or name in SMALL_FILES)
        self._remove(self._url, ours)
        return manifest

    def _upload(self, folder: str, fill: Fill) -> Manifest:
        try:
            with TemporaryDirectory() as small:
                manifest = fill(Path(small), f"{folder}/{WEIGHTS}")
                for path in filter(Path.is_file, Path(small).rglob("*")):
                    storage.write_whole(f"{folder}/{path.relative_to(small)}", path.read_bytes())
        except BaseException:
            with suppress(Error):
                self._remove(folder, storage.file_sizes(folder))
            raise
        return manifest

    def _commit(self, manifest: Manifest) -> None:
        from gcsfs.retry import GenerationMismatchError

        try:
            self._system.pipe_file(f"{self._url}/{MANIFEST}", manifest.encode(), if_generation_match=self._generation)
        except (FileExistsError, GenerationMismatchError):
            raise InvalidArgument(f"another conversion wrote {self._url} meanwhile, and it stays") from None

    def _remove(self, folder: str, names: Iterable[str]) -> None:
        try:
            with storage.reaching(folder, "write to"):
                for name in names:
                    with suppress(FileNotFoundError):
                        self._system.rm_file(f"{folder}/{name}")
        except Error as error:
            logger.warning("Files that nothing uses are left in %s: %s", folder, error)


def open_destination(name: str, overwrite: bool) -> LocalFolder | BucketFolder:
    """Refuses a destination that cannot be used before the conversion starts, since that takes long."""
    url = storage.bucket_url(name)
    return BucketFolder(url, overwrite) if url else LocalFolder(name, overwrite)


def _check_replaceable(name: str, converted: bool, overwrite: bool) -> None:
    """Raises unless the folder may be replaced. Even with `--overwrite`, only a converted checkpoint may be."""
    if not converted:
        raise InvalidArgument(f"{name} exists and is no converted checkpoint; name a new folder")
    if not overwrite:
        raise InvalidArgument(f"{name} already holds a checkpoint; name a new folder, or add --overwrite")
