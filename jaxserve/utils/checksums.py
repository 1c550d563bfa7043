"""Checksums of the files that jaxserve writes and reads back. They find accidental damage, and not tampering.

They are CRC32C, which a processor computes as fast as memory delivers, and which Cloud Storage keeps for every object.
"""

import json
from base64 import b64decode
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

import google_crc32c

from jaxserve.utils.storage import file_sizes, filesystem, reaching

CHECKSUM = "checksum"  # the key under which a JSON object holds the checksum of the rest of it
CHUNK_BYTES = 2**22
READERS = 8


def checksum(content: bytes) -> str:
    return f"{google_crc32c.value(content):08x}"


def json_checksum(content: Mapping[str, Any]) -> str:
    """Returns the checksum of a JSON object's values but its own checksum, however the file is spaced or ordered."""
    values = {key: value for key, value in content.items() if key != CHECKSUM}
    return checksum(json.dumps(values, sort_keys=True).encode())


def file_checksums(folder: str, names: Iterable[str]) -> dict[str, str | None]:
    """Returns the checksum of each named file under a folder, or None for one that is missing."""
    names = sorted(names)
    with ThreadPoolExecutor(READERS) as threads:
        return dict(zip(names, threads.map(_file_checksum, (f"{folder}/{name}" for name in names)), strict=True))


def folder_checksums(folder: str) -> dict[str, str]:
    """Returns the checksum of every file under a folder, by relative name."""
    return {name: found for name, found in file_checksums(folder, file_sizes(folder)).items() if found}


def _file_checksum(path: str) -> str | None:
    """A bucket knows the answer, so its objects are not downloaded for this."""
    with reaching(path, "read"):
        system = filesystem(path)
        try:
            if path.endswith(".ocdbt"):  # TensorStore ends these with their own CRC32C, after which all have the same
                return sha256(system.cat_file(path)).hexdigest()
            if known := system.info(path).get("crc32c"):
                return b64decode(known).hex()
            value = 0
            with system.open(path) as file:
                while chunk := file.read(CHUNK_BYTES):
                    value = google_crc32c.extend(value, chunk)
        except FileNotFoundError:
            return None
    return f"{value:08x}"
