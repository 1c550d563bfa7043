"""Reading a file that the user named."""

import json
from pathlib import Path
from typing import Any

from jaxserve.core.errors import InvalidArgument


def read_text(path: str | Path) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{path} is not UTF-8 text; save it again as UTF-8") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InvalidArgument(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold a JSON object")
    return content


def plain_name(name: object) -> str:
    """A key or column name in one spelling: "Max-Tokens " becomes "max_tokens"."""
    return "_".join(str(name).lower().replace("-", " ").split())
