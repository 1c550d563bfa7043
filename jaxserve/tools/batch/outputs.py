"""Writes the results to a file from which a later run resumes, or to standard output.

Each line has its row's `index`, a `fingerprint` of the model and of the request, and a `checksum` of the rest. So the
file is all the state there is. Memory holds only where each row's line starts.
"""

import fcntl
import json
import logging
import os
import shutil
import sys
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO, Any

from jaxserve.tools.batch.results import Json, is_failure
from jaxserve.utils.checksums import CHECKSUM, json_checksum
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import user_path

logger = logging.getLogger(__name__)

ABSENT = -1
LINE_START = b'{"index": '

type ResultWriter = StandardOutput | OutputFile


def make_line(index: int, result: Json, model: str, digest: int) -> bytes:
    record = {"index": index, **result, "fingerprint": f"{model}-{digest:016x}"}
    return json.dumps(record | {CHECKSUM: json_checksum(record)}).encode() + b"\n"


class _Lines:
    """Keeps lines in a file, in any order, and knows where the line of each row starts."""

    def __init__(self, file: IO[bytes], rows: int) -> None:
        self.file = file
        self.offsets = array("q", [ABSENT]) * rows

    def add(self, index: int, line: bytes) -> None:
        offset = self.file.seek(0, os.SEEK_END)
        self.file.write(line)
        self.offsets[index] = offset

    def get(self, index: int) -> bytes:
        self.file.seek(self.offsets[index])
        return self.file.readline().removeprefix(BOM_UTF8).rstrip() + b"\n"

    def indices(self, start: int = 0) -> Iterator[int]:
        return (index for index in range(start, len(self.offsets)) if self.offsets[index] != ABSENT)

    def close(self) -> None:
        with suppress(OSError):  # a write that failed has been reported, and would fail again here
            self.file.close()


@contextmanager
def _writing(name: str, kind: type[Error] = Error) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise kind(f"cannot write {name}: {error.strerror}") from None


class StandardOutput:
    """Prints lines in the order of the input. One that is early waits in a temporary file."""

    def __init__(self, rows: int) -> None:
        self._early = _Lines(TemporaryFile(), rows)  # noqa: SIM115 - closed by `close`
        self._next = self._waiting = 0

    def resume(self, *models: str) -> int:
        return 0

    def has(self, index: int) -> bool:
        return False

    def add(self, index: int, line: bytes) -> None:
        with _writing("the results"):
            self._early.add(index, line)
            self._waiting += 1
            while self._waiting and self._early.offsets[self._next] != ABSENT:
                self._print(self._next)
            if not self._waiting:
                self._early.file.truncate(0)

    def finish(self) -> None:
        pass

    def close(self) -> None:
        """Prints what has been added, however the run ended."""
        try:
            with _writing("the results"):
                for index in self._early.indices(self._next):
                    self._print(index)
        finally:
            self._early.close()

    def _print(self, index: int) -> None:
        self._next = index + 1
        self._waiting -= 1
        sys.stdout.write(self._early.get(index).decode())
        sys.stdout.flush()


class OutputFile:
    """Appends each line as it comes, and puts them in the order of the input at the end."""

    def __init__(self, name: str, digests: Sequence[int], discard_stale: bool) -> None:
        """Refuses now, before a model loads, whatever does not depend on the model."""
        self._name = name
        self._path = user_path(name).resolve()
        self._digests = digests
        self._discard_stale = discard_stale
        if self._path.exists() and not self._path.is_file():
            raise InvalidArgument(f"--output {name} must be an ordinary file; without --output, results are printed")
        with _writing(f"--output {name}", InvalidArgument):
            TemporaryFile(dir=self._path.parent).close()  # or the last step would be the one to fail
            self._lines = _Lines(self._open_locked("a+b"), len(digests))
        try:
            self._find_results(models=())
        except BaseException:
            self.close()
            raise

    def resume(self, *models: str) -> int:
        """Takes the fingerprints of the model and its adapters, and returns how many rows have results already."""
        damaged, stale = self._find_results(models)
        if damaged:
            logger.warning("Dropping lines of %s that are cut short or damaged: %d", self._name, damaged)
        if stale:
            logger.warning("Dropping stale lines of %s: %d", self._name, stale)
        self._rewrite()  # so that the file never holds two results of a row, or results of two models
        return sum(1 for _ in self._lines.indices())

    def has(self, index: int) -> bool:
        return self._lines.offsets[index] != ABSENT

    def add(self, index: int, line: bytes) -> None:
        with _writing(self._name):
            self._lines.add(index, line)
            self._lines.file.flush()

    def finish(self) -> None:
        """Completes the output, once every row has been added."""
        self._rewrite()

    def close(self) -> None:
        self._lines.close()

    def _open_locked(self, mode: str, suffix: str = "") -> IO[bytes]:
        path = self._path.with_name(self._path.name + suffix)
        file = path.open(mode)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its holder has just replaced it
                raise BlockingIOError
        except BlockingIOError:
            file.close()
            raise InvalidArgument(f"another run is writing {self._name}; let it end, or name another file") from None
        except OSError:  # some network file systems have no locks
            pass
        return file

    def _find_results(self, models: Sequence[str]) -> tuple[int, int]:
        """Notes the lines that need not be made again, and returns how many are damaged and how many stale."""
        self._lines = lines = _Lines(self._lines.file, len(self._digests))
        damaged = stale = end = 0
        is_ours = False
        first_stale = ""
        lines.file.seek(0)
        for number, line in enumerate(lines.file, 1):
            offset, end = end, end + len(line)
            if not line.strip():
                continue
            record = _parse(line)
            is_ours |= _looks_ours(line, record)
            if record is None or (CHECKSUM in record and record[CHECKSUM] != json_checksum(record)):
                damaged += 1
            elif CHECKSUM in record and is_failure(record):
                continue  # its row is tried again
            elif cause := self._why_stale(record, models):
                stale += 1
                first_stale = first_stale or f"line {number} {cause}"
            else:
                lines.offsets[record["index"]] = offset
        if (damaged or stale) and not is_ours:
            raise InvalidArgument(f"{self._name} exists, and holds no results to resume; remove it, or name a new file")
        if stale and not self._discard_stale:
            raise InvalidArgument(
                f"{self._name} has lines that this command would not make ({stale} in all): {first_stale}; "
                "name a new file, or add --discard-stale to drop those and keep the rest"
            )
        return damaged, stale

    def _why_stale(self, record: Json, models: Sequence[str]) -> str | None:
        if CHECKSUM not in record:
            return "has no checksum"
        index = record["index"]
        (made_by, _, digest) = record["fingerprint"].partition("-")
        if index >= len(self._digests) or digest != f"{self._digests[index]:016x}":
            return "is for another row of input, or other flags"
        if models and made_by not in models:
            return "is from other weights, or another tokenizer, template or model option"
        return None

    def _rewrite(self) -> None:
        """Replaces the file, in one step, by one that has only the noted lines, in order."""
        old = self._lines
        suffix = ".sorting"
        with _writing(self._name):
            new = _Lines(self._open_locked("w+b", suffix), len(self._digests))
            try:
                for index in old.indices():
                    new.add(index, old.get(index))
                new.file.flush()
                os.fsync(new.file.fileno())
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(self._path, new.file.name)
                os.replace(new.file.name, self._path)
            except BaseException:
                new.close()
                with suppress(FileNotFoundError):
                    os.unlink(new.file.name)
                raise
        self._lines = new
        old.close()


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return None


def _looks_ours(line: bytes, record: Json | None) -> bool:
    """Says whether an earlier run wrote the line. One that was cut short is known by its start."""
    if record is None:
        return LINE_START.startswith(line[: len(LINE_START)])
    return record.keys() >= {"fingerprint", CHECKSUM}
