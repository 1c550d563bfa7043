"""Finds a model's files, in a local folder or on the Hugging Face Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxserve.core import manifest
from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.files import read_json_object, user_path
from jaxserve.core.manifest import MANIFEST, check_whole, read_manifest
from jaxserve.core.messages import Weights
from jaxserve.core.storage import file_sizes

logger = logging.getLogger(__name__)

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
SMALL_FILES = [
    *("config.json", "generation_config.json", INDEX, *TOKENIZER_FILES, "merges.txt", "added_tokens.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
]
MAXTEXT = (
    "{} is an Orbax checkpoint that `jaxserve convert` did not write. If it is MaxText's, whose weights are stacked "
    "and permuted, convert it with `python -m maxtext.checkpoint_conversion.to_huggingface model_name=NAME "
    "load_parameters_path=CHECKPOINT/0/items base_output_directory=DIR hardware=cpu`, and serve DIR"
)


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
                found = snapshot_download(name, revision=revision, cache_dir=self._cache, allow_patterns=SMALL_FILES)
            self.folder = Path(found)
        self._refuse_others_orbax()
        self.manifest = read_manifest(self.folder, name)

    def _refuse_others_orbax(self) -> None:
        """Its root, a step's folder or that one's `items` may be given. A config.json beside it does not help."""
        marks = (f"{above}{mark}" for above in ("", "*/", "*/*/") for mark in ("_CHECKPOINT_METADATA", "_METADATA"))
        ours = any((self.folder / name).exists() for name in (MANIFEST, WEIGHTS, INDEX))
        if ours or not any(path for mark in marks for path in self.folder.glob(mark)):
            return
        if (self.folder / manifest.WEIGHTS / "stem").exists():
            raise InvalidArgument(f"{self.name} is truncated: {MANIFEST} is missing; copy or convert it again")
        raise InvalidArgument(MAXTEXT.format(self.name))

    def weights(self) -> Weights:
        if self.manifest is None:
            return Weights(shards=self._shards())
        folder = str(self.folder.resolve() / manifest.WEIGHTS)
        check_whole(self.manifest, file_sizes(folder), self.name)
        return Weights(orbax=folder)

    def _shards(self) -> list[str]:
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
