import os
from pathlib import Path

import pytest

from tests import scripted, tiny

# Set before JAX or libtpu loads. With these, libtpu compiles for a described slice and asks no metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

ROOT = Path(__file__).parent.parent
for name in [name for name in os.environ if name.startswith("JAXSERVE_")]:
    del os.environ[name]
os.environ["JAXSERVE_COMPILATION_CACHE_DIR"] = str(ROOT / ".jax_cache")  # many tests run the same shapes


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def scripted_engine(monkeypatch):
    """Makes `LLM` run on the scripted device."""
    monkeypatch.setattr("jaxserve.llm.build_engine", scripted.build_engine)
