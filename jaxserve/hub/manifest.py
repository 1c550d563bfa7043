"""The file that makes a folder a converted checkpoint. It is written last, so a folder that has it was once whole."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from jaxserve.config.model import Scaling, Scheme
from jaxserve.utils.checksums import CHECKSUM, file_checksums, json_checksum
from jaxserve.utils.errors import InvalidArgument

MANIFEST = "jaxserve.json"
WEIGHTS = "weights"
MTP = "mtp"  # the folder in `WEIGHTS` that has the prediction layer
CONTENT = "conversion-[0-9a-f]{12}"
FORMAT = 3  # format 2 has no 4-bit weights and no `int8_layers`, and format 1 no checksums either
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"
MODULES = "modules.json"
POOLING_FILES = (  # which sentence-transformers writes
    *(MODULES, "config_sentence_transformers.json", "sentence_bert_config.json"),
    *(f"{index}_{module}/config.json" for index in (1, 2, 3) for module in ("Pooling", "Normalize", "LogitScore")),
)
SMALL_FILES = (
    *("config.json", "generation_config.json", *TOKENIZER_FILES, "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    "additional_chat_templates/tool_use.jinja",
    *POOLING_FILES,
)

RelativeName = Annotated[str, msgspec.Meta(pattern=r"^(?!/|(?s:.*/)?\.\./)")]  # which cannot lead out of its folder


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    quantization: Scheme
    tied_head: bool
    files: dict[str, int]  # the size of each file that is under `WEIGHTS`
    content: Annotated[str, msgspec.Meta(pattern=f"^{CONTENT}$")] = ""  # the subfolder that has all else, if one does
    checksums: dict[RelativeName, str] = {}  # for each file under `WEIGHTS`
    small_checksums: dict[RelativeName, str] = {}  # for the configs and the tokenizer's files
    scaling: Scaling = Scaling()
    mtp_scaling: Scaling | None = None  # if it has a prediction layer

    def encode(self) -> bytes:
        values = msgspec.to_builtins(self)
        return msgspec.json.format(msgspec.json.encode(values | {CHECKSUM: json_checksum(values)})) + b"\n"


def parse_manifest(text: str | bytes, name: str) -> Manifest:
    try:
        stored = msgspec.json.decode(text, type=dict)
        if isinstance(version := stored.get("format_version"), int) and version > FORMAT:
            raise InvalidArgument(f"{name} has format version {version}, and this jaxserve reads {FORMAT}; upgrade it")
        if (version != 1 or CHECKSUM in stored) and stored.get(CHECKSUM) != json_checksum(stored):
            raise msgspec.ValidationError("its checksum is wrong")
        return msgspec.convert(stored, Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidArgument(f"the {MANIFEST} of {name} is damaged ({error}); copy or convert it again") from None


def check_whole(manifest: Manifest, sizes: Mapping[str, int], name: str) -> None:
    for file, size in manifest.files.items():
        if sizes.get(file) != size:
            found = f"has {sizes[file]} bytes of {size}" if file in sizes else "is missing"
            raise InvalidArgument(f"{name} is truncated: {WEIGHTS}/{file} {found}; copy or convert it again")


def check_intact(folder: str, checksums: Mapping[str, str]) -> None:
    """Raises, naming the file, unless each of these files under the folder is as `convert` wrote it."""
    try:
        found = file_checksums(folder, checksums)
    except OSError as error:
        raise InvalidArgument(f"cannot read {error.filename or folder}: {error.strerror}") from None
    for file, checksum in found.items():
        if checksum != checksums[file]:
            fault = "is missing" if checksum is None else "is damaged or was changed, since its checksum is wrong"
            raise InvalidArgument(f"{folder}/{file} {fault}; copy or convert the checkpoint again")
