import os
import sys
from unittest import mock

import jax
import pytest
from huggingface_hub import close_session, constants

from jaxserve.processing.model_config import any_config
from scripts.deploy import bundle, machines
from scripts.deploy.__main__ import main
from tests.deploy.hub import serve_hub
from tests.deploy.world import World


@pytest.fixture(scope="session")
def hub(tiny_llama):
    with serve_hub(tiny_llama) as server:
        yield server


@pytest.fixture
def world(tmp_path, hub):
    if sys.platform != "linux":
        pytest.skip("the stand-in VM needs Linux")
    world = World(tmp_path, hub)
    yield world
    for host in range(len(world.hosts)):
        world.systemctl("stop", "jaxserve", host=host)


@pytest.fixture
def run_here(world, hub, monkeypatch, capfd):
    """Runs a line of `scripts/tpu-vm` in this process, checks its status and gives its output."""
    # JAX and transformers start while the variables that set them up are still there.
    jax.devices()
    any_config({}, "")
    monkeypatch.chdir(world.folder)
    monkeypatch.setattr(bundle, "ROOT", world.checkout)
    monkeypatch.setattr(machines, "pauses", lambda: iter([0] * 10))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(world.folder / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def run(line, status=0, **variables):
        with mock.patch.dict(os.environ, world.env | variables, clear=True):
            ended = main(line.split())
        output = "".join(capfd.readouterr())
        assert ended == status, output
        return output

    # The hub's client keeps the certificates and proxies that the variables named when it was made.
    close_session()
    yield run
    close_session()
