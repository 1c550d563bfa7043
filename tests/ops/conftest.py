import pytest

from tests import tiny


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """Its tokens are bytes, so the payloads need more room in it than in a real model."""
    return tiny.write_model(tmp_path_factory.mktemp("roomy"), tiny.LLAMA | {"max_position_embeddings": 1024})
