"""Finds a model's files, in a local folder or on the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.files import read_json_object, user_path

logger = logging.getLogger(__name__)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_SMALL_FILES = [
    *("config.json", "generation_config.json", INDEX, *TOKENIZER_FILES, "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
]


class Repository:
    """`folder` has every file but the weights, which are fetched only once the rest has been accepted."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None) -> None:
        self.name, self.folder = name, user_path(name)
        self._cache = download_dir and user_path(download_dir)
        self._remote = not self.folder.is_dir()
        if "://" in name:
            raise InvalidArgument(f"cannot load {name}: give a local folder or a Hugging Face id, not a URL")
        if self.folder.is_file():
            raise InvalidArgument(f"{name} is a file; give the folder that holds the model's config.json")
        if self._remote and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise InvalidArgument(f"there is no folder {name}; give a model's folder or its Hugging Face id")
        if self._remote:
            from huggingface_hub import snapshot_download

            logger.info("Fetching the config and tokenizer of %s", name)
            with self._downloading("its config and tokenizer"):
                found = snapshot_download(name, revision=revision, cache_dir=self._cache, allow_patterns=_SMALL_FILES)
            self.folder = Path(found)

    def shards(self) -> list[str]:
        """The weight files. With an index, exactly those that it lists."""
        names = [WEIGHTS]
        if (self.folder / INDEX).exists():
            weight_map = read_json_object(self.folder / INDEX).get("weight_map")
            if not isinstance(weight_map, dict):
                raise InvalidArgument(f"{self.folder / INDEX} has no weight_map")
            names = sorted(set(map(str, weight_map.values())))
        for number, name in enumerate(names, start=1):
            if (self.folder / name).exists():
                continue
            if not self._remote:
                remedy = (
                    "weights must be safetensors, or use --load-format dummy" if name == WEIGHTS else "fetch it again"
                )
                raise InvalidArgument(f"{self.name} has no {name}; {remedy}")
            from huggingface_hub import hf_hub_download

            logger.info("Downloading %s (%d of %d) from %s", name, number, len(names), self.name)
            with self._downloading(name):  # a snapshot's folder is named after its commit
                hf_hub_download(self.name, name, revision=self.folder.name, cache_dir=self._cache)
        return [str(self.folder.resolve() / name) for name in names]

    @contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise InvalidArgument(
                f"{self.name} is gated: accept its terms on huggingface.co and set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise InvalidArgument(f"{self.name} has no such revision; check --revision") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InvalidArgument(
                f"{self.name} is neither a folder nor a Hugging Face model; check the name, or HF_TOKEN if private"
            ) from None
        except Exception as error:  # the network's errors have no common base
            raise InvalidArgument(
                f"{self.name} is not a folder here, and downloading {what} failed; check the name and the network "
                f"({brief(error, 160)})"
            ) from None
