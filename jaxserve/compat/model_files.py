"""The served model's small files, which vLLM's routers ask for. They are on disk already, so nothing is fetched."""

import io
import zipfile
from pathlib import Path

_CONFIGS = "config.json", "generation_config.json"
_TOKENIZER = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)


def zip_tokenizer(tokenizer: Path, model: Path) -> bytes:
    """Slow. Its bytes depend on the content of the two folders alone, so every replica gives the same digest."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in *(tokenizer / name for name in _TOKENIZER), *(model / name for name in _CONFIGS):
            if path.is_file():
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
