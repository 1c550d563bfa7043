"""Asks Hugging Face about a model, so that one that cannot be served costs no rent and no downtime."""

import math
import tempfile
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.storage import BUCKET

BASE_GB = 50  # for the environments and the compile cache


class Needs(NamedTuple):
    disk_gb: int = BASE_GB
    token: str | None = None  # only if a repository asks for it
    download_gb: int = 0


class _Answer(NamedTuple):
    stored_bytes: int
    token: str | None


def check_model(options: Options, earlier_token: str | None) -> Needs:
    from huggingface_hub import get_token

    tokens, needed = list(filter(None, [get_token(), earlier_token])), None
    if options.tokenizer and not on_the_vm(options.tokenizer):
        needed = _ask(options.tokenizer, None, "tokenizer_config.json", tokens).token
    if options.draft_model and not on_the_vm(options.draft_model):
        needed = _ask(options.draft_model, None, "config.json", tokens).token or needed
    if on_the_vm(options.model):
        return Needs(token=needed)

    stored, used = _ask(options.model, options.revision, "config.json", tokens)
    if options.load_format == "dummy":
        stored = 0
    elif not stored:
        raise InvalidArgument(f"{options.model} has no weights in safetensors")

    disk_gb = BASE_GB + math.ceil(2 * stored / 2**30)  # room for the next revision too
    return Needs(disk_gb, used or needed, math.ceil(stored / 2**30))


def on_the_vm(name: str) -> bool:
    return name.startswith(("/", BUCKET))


def _ask(repository: str, revision: str | None, file: str, tokens: list[str]) -> _Answer:
    """With no token first. A gated model describes itself to anyone, so only a download proves access."""
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    for token in None, *tokens:
        api = HfApi(token=token or False)
        try:
            api.model_info(repository, revision=revision, timeout=30)  # the one call that takes a time limit
            files = api.list_repo_tree(repository, revision=revision)
            stored = sum(getattr(entry, "size", 0) for entry in files if fnmatchcase(entry.path, "model*.safetensors"))
            with tempfile.TemporaryDirectory() as folder:
                api.hf_hub_download(repository, file, revision=revision, cache_dir=folder)
            return _Answer(stored, token)
        except errors.GatedRepoError:
            remedy = "with the account of your token" if token else "and set HF_TOKEN"
            problem = f"{repository} is gated: accept its terms on huggingface.co {remedy}"
        except errors.RevisionNotFoundError:
            problem = f"{repository} has no revision {revision}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = f"Hugging Face has no model {repository}; check the name, or HF_TOKEN if it is private"
        except errors.RemoteEntryNotFoundError:
            problem = f"{repository} has no {file}"
        except Exception as error:  # the network's errors have no common base, and one may quote a header
            cause = str(error).replace(token, "...") if token else error
            problem = f"could not check {repository} on Hugging Face: {brief(cause, 160)}"
    raise InvalidArgument(problem)
