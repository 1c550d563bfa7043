"""The files of the compile cache. They hold code that this process will run, so each is checked before it is used."""

import grp
import logging
import os
import pwd
import stat
from pathlib import Path
from tempfile import NamedTemporaryFile

from jaxserve.utils.checksums import checksum
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import make_writable
from jaxserve.utils.storage import BUCKET, filesystem, write_whole

logger = logging.getLogger(__name__)


class NotPrivate(Exception):
    """Someone other than this process's user and root could have written a file or a folder."""


def make_private(folder: Path) -> None:
    """Creates the folder if need be. Raises `NotPrivate` if others can write to it."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        make_writable(folder)
    except OSError as error:
        raise InvalidArgument(f"cannot write to {folder}: {error.strerror}") from None
    _check_private(folder.stat())


def read_entry(path: str) -> bytes | None:
    """Returns what `write_entry` was given. Returns None if there is no such file, or with a warning if it is unfit."""
    try:
        stored = bytes(filesystem(path).cat_file(path)) if path.startswith(BUCKET) else _read_private(path)
        header, _, content = stored.partition(b"\n")
        if header == _header(path, content):
            return content
        reason = "it is damaged, and fails its checksum"
    except FileNotFoundError:
        return None
    except Exception as error:  # the bucket clients' errors have no common base
        reason = brief(error)
    logger.warning("Compiling again in place of %s: %s", path, reason)
    return None


def write_entry(path: str, content: bytes) -> None:
    """Replaces the file in one step. A failure, such as a full disk, costs only time, and so is a warning."""
    stored = _header(path, content) + b"\n" + content
    try:
        if path.startswith(BUCKET):
            write_whole(path, stored)
            return
        with NamedTemporaryFile(dir=Path(path).parent, delete_on_close=False) as file:  # only its owner may open it
            file.write(stored)
            file.close()
            Path(file.name).replace(path)
    except (OSError, InvalidArgument) as error:
        logger.warning("The next start will be slower, since %s could not be saved: %s", path, brief(error))


def _header(path: str, content: bytes) -> bytes:
    """Returns a file's first line. The name is in it, so that one program cannot be renamed to stand for another."""
    return f"{os.path.basename(path)} crc32c={checksum(content)}".encode()


def _read_private(path: str) -> bytes:
    """Checks the file once it is open, so that it does no harm if others can replace a folder above it."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        _check_private(os.fstat(file.fileno()))
        return file.read()


def _check_private(status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), 0):
        raise NotPrivate(f"it belongs to another user, number {status.st_uid}")
    if status.st_mode & stat.S_IWOTH:
        raise NotPrivate("every user can write to it")
    if status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid):
        raise NotPrivate(f"the members of group {status.st_gid} can write to it")


def _is_own_group(gid: int) -> bool:
    """Whether the group has the user's name and no other member. Many systems let it write to all the user makes."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return (gid, group.gr_name) == (user.pw_gid, user.pw_name) and set(group.gr_mem) <= {user.pw_name}
