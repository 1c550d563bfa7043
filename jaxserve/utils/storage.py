"""Files on this machine or in a Google Cloud Storage bucket. Google's clients are imported at a bucket's first use."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal
from uuid import uuid4

import fsspec

from jaxserve.utils import files
from jaxserve.utils.errors import Error, InvalidArgument, brief

BUCKET = "gs://"

type Action = Literal["list", "read", "write to"]


def bucket_url(name: str) -> str | None:
    """In one spelling, or None for what is no URL."""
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
    """For Orbax and JAX too, which make clients of their own."""
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # its entries never expire
    # These keep all of them to the JSON API, with no look-up of the bucket's kind over gRPC.
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    os.environ.setdefault("TENSORSTORE_GCS_BACKEND", "gcs")
    os.environ.setdefault("EPATH_USE_TF", "0")
    logging.getLogger("gcsfs").addFilter(lambda record: not record.exc_info)  # it logs each error that it raises


def file_sizes(folder: str) -> dict[str, int]:
    """Of all that is under a folder, by relative name."""
    with reaching(folder, "list"):
        system = filesystem(folder)
        root, found = system._strip_protocol(folder).rstrip("/"), system.find(folder, detail=True)
    if root in found:
        raise InvalidArgument(f"{folder} is a file, not a folder")
    # Google's console marks a folder with an empty object whose name ends in a slash.
    return {name.removeprefix(root + "/"): entry["size"] for name, entry in found.items() if not name.endswith("/")}


def read_whole(path: str) -> bytes:
    with reaching(path, "read"):
        return bytes(filesystem(path).cat_file(path))


def write_whole(path: str, content: bytes) -> None:
    """A reader finds the old file or the new one, and never a part."""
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
    """What to do, if Google turned the caller away. gcsfs, google-auth and TensorStore each have their own words."""
    text = f"{type(error).__name__} {error}"
    if re.search("Anonymous caller|Invalid Credentials|UNAUTHENTICATED|RefreshError|DefaultCredentialsError", text):
        remedy = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
        return f"there are no valid Google credentials; {remedy}"
    if not re.search("Forbidden: |PERMISSION_DENIED", text):
        return None
    if action == "write to":
        needs = "roles/storage.objectUser, and a VM the scope storage-rw, since its default one only reads"
    else:
        needs = "roles/storage.objectViewer"
    return f"access is denied; the account needs {needs}"
