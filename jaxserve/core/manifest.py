"""The file that makes a folder a converted checkpoint. It is written last, so a folder that has it was once whole."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.model_spec import Scheme

MANIFEST, WEIGHTS = "jaxserve.json", "weights"
CONTENT = "conversion-[0-9a-f]{12}"
FORMAT = 1
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
SMALL_FILES = (
    *("config.json", "generation_config.json", *TOKENIZER_FILES, "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    quantization: Scheme
    tied_head: bool
    files: dict[str, int]  # the size of each that is under `WEIGHTS`
    content: Annotated[str, msgspec.Meta(pattern=f"^{CONTENT}$")] = ""  # the subfolder that has all else, if one does

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def parse_manifest(text: str | bytes, name: str) -> Manifest:
    try:
        stored = msgspec.json.decode(text, type=dict)
        if isinstance(version := stored.get("format_version"), int) and version > FORMAT:
            raise InvalidArgument(f"{name} has format version {version}, and this jaxserve reads {FORMAT}; upgrade it")
        return msgspec.convert(stored, Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"the {MANIFEST} of {name} is damaged ({error}); copy or convert it again") from None


def check_whole(manifest: Manifest, sizes: Mapping[str, int], name: str) -> None:
    for file, size in manifest.files.items():
        if sizes.get(file) != size:
            found = f"has {sizes[file]} bytes of {size}" if file in sizes else "is missing"
            raise InvalidArgument(f"{name} is truncated: {WEIGHTS}/{file} {found}; copy or convert it again")
