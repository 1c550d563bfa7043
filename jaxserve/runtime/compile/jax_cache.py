"""Points JAX's own cache of single programs at a checked folder or bucket, and counts compilations."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from platformdirs import user_cache_path

from jaxserve.runtime import jax_internals
from jaxserve.runtime.compile.cache_folder import NotPrivate, make_private, read_entry, write_entry
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import user_path
from jaxserve.utils.storage import bucket_url, check_writable

logger = logging.getLogger(__name__)
_compilations = 0


def compilations() -> int:
    """Returns how many programs this process has compiled or read from the cache."""
    return _compilations


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _compilations
    _compilations += event.endswith("/backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_count)


class _CheckedCache:
    """Stores JAX's cache of single programs. JAX's own store trusts every file, and never replaces a damaged one."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._path = Path(location)  # which JAX logs

    def get(self, key: str) -> bytes | None:
        return read_entry(f"{self._location}/{key}-program")

    def put(self, key: str, value: bytes) -> None:
        write_entry(f"{self._location}/{key}-program", value)


def use_cache(folder: str | None) -> None:
    """Opens the cache that `--compilation-cache-dir` names: a folder, a bucket, "off", or None for the default."""
    location = None
    if folder != "off":
        try:
            location = _open(folder or os.environ.get("JAX_COMPILATION_CACHE_DIR"))
        except InvalidArgument as error:
            if folder:
                raise InvalidArgument(f"--compilation-cache-dir: {error}") from None
            logger.warning("Every start will compile, so set --compilation-cache-dir: %s", error)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # by default, quick compiles are not kept
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA would read their files unchecked
    _move_to(location)


def _open(name: str | None) -> str | None:
    """Raises if the location takes no files, where JAX would go on without a word. Returns None if it is unsafe."""
    if name and (url := bucket_url(name)):
        check_writable(url)
        return url
    path = user_path(name) if name else user_cache_path("jaxserve") / "compiled"
    try:
        make_private(path)
    except NotPrivate as reason:
        message = "The compile cache %s is not used, since it holds code and %s; %s"
        logger.warning(message, path, reason, "give --compilation-cache-dir a folder that is yours alone")
        return None
    return str(path.resolve())


@contextmanager
def left_out() -> Iterator[None]:
    """Turns the cache off for a while, so that everything is compiled afresh."""
    location = jax.config.jax_compilation_cache_dir
    _move_to(None)
    try:
        yield
    finally:
        _move_to(location)


def _move_to(location: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", location)
    reset_cache()
    try:
        if location:
            jax_internals.set_cache_store(_CheckedCache(location))
    except jax_internals.CHANGED as error:
        logger.warning("Every start will compile, since this JAX cannot have its cache checked: %s", brief(error))
        _move_to(None)
