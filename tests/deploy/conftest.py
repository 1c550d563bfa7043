import sys

import pytest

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
    world.systemctl("stop", "jaxserve")
