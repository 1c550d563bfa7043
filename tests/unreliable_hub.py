"""For the few tests that need a model which the hub, or a mirror of it, does not always give out."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from jaxserve.hub.repository import SMALL_FILES, WEIGHTS


def download_or_skip(model, weights=True):
    """Fills the cache with what a server reads. Skips the test on a 403 or a 404, and fails it on any other error."""
    try:
        folder = Path(snapshot_download(model, allow_patterns=SMALL_FILES))
        if weights:
            hf_hub_download(model, WEIGHTS, revision=folder.name)
        return folder
    except Exception as error:
        if (status := _status(error)) in (403, 404):
            pytest.skip(f"the hub answers {status} for {model}")
        raise


def _status(error):
    """The hub's client wraps some refusals in an error about its cache."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error and error.response.status_code
