"""Packs the served model's small files for vLLM's routers. They are on disk already, so nothing is fetched."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

_CONFIGS = "config.json", "generation_config.json"
_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


def zip_tokenizer(tokenizer: Path, model: Path, changed: Mapping[str, str]) -> bytes:
    """Returns a zip, slowly. Its bytes depend on the files' content alone, so every replica gives the same digest.

    `changed` has the text of each file that the server uses in place of the stored one.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in *(tokenizer / name for name in _TOKENIZER), *(model / name for name in _CONFIGS):
            if path.name in changed or path.is_file():
                content = changed.get(path.name) or path.read_bytes()
                archive.writestr(zipfile.ZipInfo(path.name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
