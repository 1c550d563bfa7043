"""Local copies of a bucket's config and tokenizer, which transformers reads from a folder only."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.storage import read_whole

logger = logging.getLogger(__name__)


def copy_here(url: str, names: Iterable[str], download_dir: Path | None) -> Path:
    """They are fetched every time, and their folder is named after their content.

    So it is never stale, never changes under a server that uses it, and is shared by all the steps of a training run.
    """
    contents = {name: read_whole(f"{url}/{name}") for name in sorted(names)}
    digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()]
    root = (download_dir or user_cache_path("jaxserve")) / "from-buckets"
    folder = root / hashlib.sha256(repr(digests).encode()).hexdigest()[:24]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root) as draft:
            for name, content in contents.items():
                (folder / name).parent.mkdir(exist_ok=True)
                Path(draft, "file").write_bytes(content)
                Path(draft, "file").replace(folder / name)
    except OSError as error:
        raise InvalidArgument(f"cannot write to {root}: {error.strerror}; set --download-dir") from None
    logger.info("The config and tokenizer of %s are in %s", url, folder)
    return folder
