"""An LLM serving engine in JAX. The names below and `jaxserve.tunix` are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxserve.core.chat import Chat
from jaxserve.core.outputs import Chunk, Output
from jaxserve.core.params import SamplingParams
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.version import VERSION as __version__

if TYPE_CHECKING:
    from jaxserve.client import AsyncClient, Client
    from jaxserve.llm import LLM

__all__ = [
    "LLM",
    "AsyncClient",
    "Chat",
    "Chunk",
    "Client",
    "Error",
    "InvalidArgument",
    "Output",
    "SamplingParams",
    "__version__",
]

_LAZY = {"LLM": "llm", "Client": "client", "AsyncClient": "client"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxserve' has no attribute {name!r}")
    return getattr(import_module(f"jaxserve.{_LAZY[name]}"), name)
