"""Finds a model's files, in a local folder, in a bucket or on the Hugging Face Hub."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

from jaxserve.config.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterConfig, parse_adapter_config
from jaxserve.config.model import Scaling
from jaxserve.core.messages import Adapter, Weights
from jaxserve.families.base import check_tensor_names
from jaxserve.families.quantization import MODELOPT_CONFIG, PACKED_PARTS
from jaxserve.hub import manifest
from jaxserve.hub.manifest import MANIFEST, Manifest, check_intact, check_whole, parse_manifest
from jaxserve.hub.torch_file import TORCH_WEIGHTS
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.utils.files import read_json_object, read_text, user_path
from jaxserve.utils.storage import bucket_url, file_sizes, read_whole

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = [*manifest.SMALL_FILES, INDEX, ADAPTER_CONFIG, MODELOPT_CONFIG]
MAXTEXT = (
    "{} is an Orbax checkpoint that `jaxserve convert` did not write. If it is MaxText's, whose weights are stacked "
    "and permuted, convert it with `python -m maxtext.checkpoint_conversion.to_huggingface model_name=NAME "
    "load_parameters_path=CHECKPOINT/0/items base_output_directory=DIR hardware=cpu`, and serve DIR"
)

type Opener = Callable[[str, str | None], Repository]  # given a name and a revision


class Repository:
    """A model's files. `folder` has all but the weights, which are fetched only once the rest has been accepted."""

    def __init__(
        self, name: str, revision: str | None, download_dir: str | None, open_base: Opener | None = None
    ) -> None:
        self._open_base = open_base or partial(Repository, download_dir=download_dir)
        self.name = name
        self._cache = user_path(download_dir) if download_dir else None
        self.manifest: Manifest | None = None
        self._remote = False  # whether it is on the Hub
        self._listed: dict[str, int] = {}  # the size of each file, if it is in a bucket
        if url := bucket_url(name):
            self._open_bucket(url)
        else:
            self._open_folder(revision)
        if self.manifest:
            check_intact(self._root, self.manifest.small_checksums)

    def _open_bucket(self, url: str) -> None:
        self._listed = file_sizes(url)
        if not self._listed:
            raise InvalidArgument(f"there is no folder {url}: its bucket has nothing under that name")
        self._refuse_others_orbax()
        self._root = url
        if MANIFEST in self._listed:
            self.manifest = parse_manifest(read_whole(f"{url}/{MANIFEST}"), self.name)
            if self.manifest.content:
                self._root = f"{url}/{self.manifest.content}"
                self._listed = file_sizes(self._root)  # the manifest may be newer than the first listing
        self.folder = copy_here(self._root, self._listed.keys() & SMALL_FILES, self._cache)

    def _open_folder(self, revision: str | None) -> None:
        name = self.name
        self.folder = user_path(name)
        self._remote = not self.folder.is_dir()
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
        if (self.folder / MANIFEST).exists():
            self.manifest = parse_manifest(read_text(self.folder / MANIFEST), name)
            self.folder /= self.manifest.content
        self._root = str(self.folder.resolve())

    def _has(self, *patterns: str) -> bool:
        if self._listed:
            return any(PurePosixPath("/", name).match(f"/{pattern}") for name in self._listed for pattern in patterns)
        return any(path for pattern in patterns for path in self.folder.glob(pattern))

    def _refuse_others_orbax(self) -> None:
        """Refuses an Orbax checkpoint that `convert` did not write, given its root, a step or a step's `items`."""
        if self._has(MANIFEST, WEIGHTS, INDEX):
            return
        if self._has(f"{manifest.WEIGHTS}/stem/*", f"conversion-*/{manifest.WEIGHTS}/stem/*"):
            raise InvalidArgument(f"{self.name} is truncated: {MANIFEST} is missing; copy or convert it again")
        marks = (f"{above}{mark}" for above in ("", "*/", "*/*/") for mark in ("_CHECKPOINT_METADATA", "_METADATA"))
        if self._has(*marks):
            raise InvalidArgument(MAXTEXT.format(self.name))

    @cached_property
    def _adapter(self) -> AdapterConfig | None:
        path = self.folder / ADAPTER_CONFIG
        return parse_adapter_config(read_json_object(path), self.name) if path.exists() else None

    @cached_property
    def base(self) -> "Repository":
        """The repository with the config and the weights, which is this one unless it is only an adapter.

        As in transformers, an adapter on the Hub always takes the base that it names, since any weights beside it
        usually have it merged in already.
        """
        is_whole = not self._remote and self._has("config.json") and (self.manifest or self._has(WEIGHTS, INDEX))
        if self._adapter is None or is_whole:
            return self
        if not (name := self._adapter.base_model_name_or_path):
            raise InvalidArgument(f"the {ADAPTER_CONFIG} of {self.name} has no base_model_name_or_path")
        try:
            return self._open_base(name, self._adapter.revision)
        except Error as error:
            raise InvalidArgument(f"cannot open the base that {ADAPTER_CONFIG} names, {brief(name)}: {error}") from None

    def adapter(self) -> Adapter:
        """Returns where the adapter is, once it has been fetched. Its base is not opened."""
        if self._adapter is None:
            raise InvalidArgument(f"{self.name} has no {ADAPTER_CONFIG}; give the folder that PEFT saved")
        return Adapter(self._fetch(ADAPTER_WEIGHTS, "an adapter must be safetensors"), self._adapter)

    def weights(self, scaling: Scaling) -> Weights:
        """Returns where the weights are, once they have been fetched. `scaling` is what their config says."""
        if self._adapter:
            if self._adapter.target_parameters:
                remedy = "give it to --lora-modules, or serve what PEFT's merge_and_unload saves"
                raise InvalidArgument(f"the adapter {self.name} sets target_parameters, and cannot be merged; {remedy}")
            if self.base.manifest:
                remedy = "give it the published model, and convert the two together"
                raise InvalidArgument(f"the base of the adapter {self.name} is a converted checkpoint; {remedy}")
            adapter = self.adapter()
            logger.info("Merging the adapter in %s into the weights of %s", self.name, self.base.name)
            return Weights(shards=self.base._shards(scaling), adapter=adapter, scaling=scaling)
        if self.manifest is None:
            return Weights(shards=self._shards(scaling), scaling=scaling)
        folder = f"{self._root}/{manifest.WEIGHTS}"
        check_whole(self.manifest, file_sizes(folder), self.name)
        return Weights(orbax=folder, checksums=self.manifest.checksums)

    def eagle3_weights(self, scaling: Scaling) -> Weights:
        """Returns where an EAGLE-3 head's weights are. Many are published only as PyTorch saves them."""
        if self._remote and not self._has(WEIGHTS, INDEX, TORCH_WEIGHTS):
            from huggingface_hub.errors import EntryNotFoundError

            logger.info("Downloading the weights of %s", self.name)
            for name in WEIGHTS, TORCH_WEIGHTS:
                with self._downloading(name), suppress(EntryNotFoundError):
                    return Weights(shards=[self._download(name)], scaling=scaling)
        if self._has(TORCH_WEIGHTS) and not self._has(WEIGHTS, INDEX):
            return Weights(shards=[f"{self._root}/{TORCH_WEIGHTS}"], scaling=scaling)
        return Weights(shards=self._shards(scaling), scaling=scaling)

    def _shards(self, scaling: Scaling) -> list[str]:
        """Returns the weight files. As in transformers, the index counts only if there is no single file."""
        if not (self.folder / INDEX).exists() or self._has(WEIGHTS):
            return [self._fetch(WEIGHTS, "weights must be safetensors, or use --load-format dummy")]
        weight_map = read_json_object(self.folder / INDEX).get("weight_map")
        if not isinstance(weight_map, dict):
            raise InvalidArgument(f"{self._root}/{INDEX} has no weight_map")
        check_tensor_names(name for name in weight_map if not name.endswith(PACKED_PARTS.get(scaling.packing, ())))
        names = sorted(set(map(str, weight_map.values())))
        if self._remote and not any((self.folder / name).exists() for name in names):
            from huggingface_hub.errors import EntryNotFoundError

            with self._downloading(WEIGHTS), suppress(EntryNotFoundError):
                return [self._download(WEIGHTS)]
        return [self._fetch(name, "fetch it again", number, len(names)) for number, name in enumerate(names, start=1)]

    def _fetch(self, name: str, remedy: str, number: int = 1, count: int = 1) -> str:
        """Returns the path of one of `count` weight files. `remedy` is for a folder that lacks it."""
        if name not in self._listed and not (self.folder / name).exists():
            if not self._remote:
                raise InvalidArgument(f"{self.name} has no {name}; {remedy}")
            logger.info("Downloading %s (%d of %d) from %s", name, number, count, self.name)
            with self._downloading(name):
                self._download(name)
        return f"{self._root}/{name}"

    def _download(self, name: str) -> str:
        from huggingface_hub import hf_hub_download

        commit = self.folder.name  # after which a snapshot's folder is named
        hf_hub_download(self.name, name, revision=commit, cache_dir=self._cache)
        return f"{self._root}/{name}"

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
        except errors.RemoteEntryNotFoundError:
            raise InvalidArgument(f"{self.name} has no {what}; weights must be safetensors") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InvalidArgument(
                f"{self.name} is neither a folder nor a Hugging Face model; check the name, or HF_TOKEN if private"
            ) from None
        except Exception as error:  # the network's errors have no common base
            raise InvalidArgument(
                f"{self.name} is not a folder here, and downloading {what} failed; check the name and the network "
                f"({brief(error, 160)})"
            ) from None


def copy_here(url: str, names: Iterable[str], download_dir: Path | None) -> Path:
    """Returns a local folder with a bucket's config and tokenizer, which transformers reads from a folder only.

    The files are fetched every time, and the folder is named after their content. So it is never stale, never changes
    under a server that uses it, and is shared by all the steps of a training run.
    """
    contents = {name: read_whole(f"{url}/{name}") for name in sorted(names)}
    digests = [(name, hashlib.sha256(content).hexdigest()) for name, content in contents.items()]
    root = (download_dir or user_cache_path("jaxserve")) / "from-buckets"
    folder = root / hashlib.sha256(repr(digests).encode()).hexdigest()[:24]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root) as scratch:
            for name, content in contents.items():
                (folder / name).parent.mkdir(exist_ok=True)
                Path(scratch, "file").write_bytes(content)
                Path(scratch, "file").replace(folder / name)
    except OSError as error:
        raise InvalidArgument(f"cannot write to {root}: {error.strerror}; set --download-dir") from None
    logger.info("The config and tokenizer of %s are in %s", url, folder)
    return folder
