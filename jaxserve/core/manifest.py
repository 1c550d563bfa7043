"""The file that makes a folder a converted checkpoint. It is written last, so a folder that has it was once whole."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.files import read_json_object
from jaxserve.core.model_spec import Scheme

MANIFEST, WEIGHTS = "jaxserve.json", "weights"
FORMAT = 1


class Manifest(msgspec.Struct, frozen=True):
    format_version: int
    quantization: Scheme
    tied_head: bool
    files: dict[str, int]  # the size of each that is under `WEIGHTS`


def read_manifest(folder: Path, name: str) -> Manifest | None:
    if not (folder / MANIFEST).exists():
        return None
    stored = read_json_object(folder / MANIFEST)
    if isinstance(version := stored.get("format_version"), int) and version > FORMAT:
        raise InvalidArgument(f"{name} has format version {version}, and this jaxserve reads {FORMAT}; upgrade it")
    try:
        return msgspec.convert(stored, Manifest)
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"the {MANIFEST} of {name} is damaged ({error}); copy or convert it again") from None


def check_whole(manifest: Manifest, sizes: Mapping[str, int], name: str) -> None:
    for file, size in manifest.files.items():
        if sizes.get(file) != size:
            found = f"has {sizes[file]} bytes of {size}" if file in sizes else "is missing"
            raise InvalidArgument(f"{name} is truncated: {WEIGHTS}/{file} {found}; copy or convert it again")
