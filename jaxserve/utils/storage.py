"""Files on this machine or in a Google Cloud Storage bucket. Google's clients are imported at a bucket's first use."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Literal
from uuid import uuid4

import fsspec

from jaxserve.utils import files
from jaxserve.utils.errors import Error, InvalidArgument, brief

BUCKET = "gs://"

type Action = Literal["list", "read", "write to"]


def bucket_url(name: str) -> str | None:
    """Returns a bucket's URL in one spelling, or None if the name is no URL."""
    if "://" not in name:
        return None
    if not name.startswith(BUCKET):
        raise InvalidArgument(f"cannot use {name}: the only kind of URL that works is {BUCKET}BUCKET/FOLDER")
    parts = [part for part in name.removeprefix(BUCKET).split("/") if part not in ("", ".")]
    # Orbax would cut a path short at ? or #, and write elsewhere.
    if not parts or not re.fullmatch(r"[a-z0-9][-_.a-z0-9]*", parts[0]) or ".." in parts or {*"?#"} & {*name}:
        raise InvalidArgument(f"cannot use {name}: write {BUCKET}BUCKET/FOLDER, with no capitals in BUCKET, ?, # or ..")
    return BUCKET + "/".join(parts)


def filesystem(path: str) -> fsspec.AbstractFileSystem:
    if not path.startswith(BUCKET):
        return fsspec.filesystem("file")
    _set_up_clients()
    return fsspec.filesystem("gs")


@cache
def _set_up_clients() -> None:
    """Configures Google's clients, including those that Orbax and JAX make for themselves."""
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # its entries never expire
    # These keep all of them to the JSON API, with no look-up of the bucket's kind over gRPC.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    os.environ.setdefault("EPATH_USE_TF", "0")
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it logs each error that it raises


def file_sizes(folder: str) -> dict[str, int]:
    """Returns the size of every file under a folder, by relative name."""
    with reaching(folder, "list"):
        system = filesystem(folder)
        root = system._strip_protocol(folder).rstrip("/")
        found = system.find(folder, detail=True)
    if root in found:
        raise InvalidArgument(f"{folder} is a file, not a folder")
    # Google's console marks a folder with an empty object whose name ends in a slash.
    return {name.removeprefix(root + "/"): entry["size"] for name, entry in found.items() if not name.endswith("/")}


def read_whole(path: str) -> bytes:
    with reaching(path, "read"):
        return bytes(filesystem(path).cat_file(path))


def write_whole(path: str, content: bytes) -> None:
    """Writes a file atomically: a reader finds the old one or the new one, and never a part."""
    if path.startswith(BUCKET):
        with reaching(path, "write to"):
            filesystem(path).pipe_file(path, content)
    else:
        files.write_whole(Path(path), content)


def check_writable(url: str) -> None:
    probe = f"{url}/.jaxserve-probe-{uuid4().hex}"
    with reaching(url, "write to"):
        filesystem(url).pipe_file(probe, b"")
        filesystem(url).rm_file(probe)


@contextmanager
def reaching(path: str, action: Action) -> Iterator[None]:
    """Turns a bucket's errors into short ones. A local path's pass through."""
    try:
        yield
    except Exception as error:  # the clients' errors have no common base
        if isinstance(error, Error) or not path.startswith(BUCKET):
            raise
        if isinstance(error, FileNotFoundError):
            reason = "it was removed or replaced meanwhile" if action == "read" else "there is no such bucket"
        else:
            reason = refusal(error, action) or brief(error, 200) or type(error).__name__
        raise InvalidArgument(f"cannot {action} {path}: {reason}") from None


def refusal(error: Exception, action: Action) -> str | None:
    """Returns what the user should do, if Google turned the caller away."""
    status = _http_status(error)
    if status == HTTPStatus.UNAUTHORIZED:
        remedy = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        return f"there are no valid Google credentials; {remedy}"
    if status != HTTPStatus.FORBIDDEN:
        return None
    if action == "write to":
        needs = "roles/storage.objectUser, and a VM the scope storage-rw, since its default one only reads"
    else:
        needs = "roles/storage.objectViewer"
    return f"access is denied; the account needs {needs}"


def _http_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of Google's clients, or behind the one that caused it."""
    from gcsfs.retry import HttpError
    from google.auth.exceptions import DefaultCredentialsError, RefreshError

    if isinstance(error, HttpError):
        return error.code
    if isinstance(error, DefaultCredentialsError | RefreshError):
        return HTTPStatus.UNAUTHORIZED
    # Only text tells the rest: TensorStore raises a bare ValueError, and gcsfs a bare OSError for a 403.
    if re.search("Anonymous caller|Invalid Credentials|UNAUTHENTICATED", str(error)):  # the first may come with a 403
        return HTTPStatus.UNAUTHORIZED
    if found := re.search(r"http_response_code='(\d+)'", str(error)):
        return int(found[1])
    if re.search("Forbidden: |PERMISSION_DENIED", str(error)):
        return HTTPStatus.FORBIDDEN
    return _http_status(error.__cause__) if error.__cause__ else None
