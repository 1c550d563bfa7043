"""The served model's small files, which vLLM's routers ask for. They are on disk already, so nothing is fetched."""

import io
import zipfile
from pathlib import Path
from typing import Any

from jaxserve.core.files import read_json_object, user_path
from jaxserve.core.options import Options

_CONFIGS = "config.json", "generation_config.json"
_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


def read_config(options: Options) -> dict[str, Any]:
    path = _find("config.json", options)
    return read_json_object(path) if path else {}


def zip_tokenizer(options: Options) -> bytes:
    """Slow. Its bytes depend on the files' content alone, so every replica gives the same digest."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in _TOKENIZER + _CONFIGS:
            if path := _find(name, options):
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _find(name: str, options: Options) -> Path | None:
    apart = options.tokenizer if name in _TOKENIZER else None
    source, revision = (apart, None) if apart else (options.model, options.revision)
    if (folder := user_path(source)).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(source, name, options.download_dir and user_path(options.download_dir), revision)
    return Path(found) if isinstance(found, str) else None
