from contextlib import ExitStack

import pytest
from huggingface_hub import constants

from tests.deploy.hub import serve_hub


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Gives a function that makes a folder the model "acme/open" of a stand-in hub, and returns its downloads."""

    def serve(folder):
        hub = stack.enter_context(serve_hub(folder))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        return hub.downloads

    with ExitStack() as stack:
        yield serve
