"""Keeps compiled programs between starts, and counts compilations."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache  # JAX has no public way to choose how its cache is stored
from jax._src.compilation_cache_interface import CacheInterface
from platformdirs import user_cache_path

from jaxserve.runtime.compile.cache_folder import NotPrivate, make_private, read_entry, write_entry
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import user_path
from jaxserve.utils.storage import bucket_url, check_writable

logger = logging.getLogger(__name__)
_compilations = 0


def compilations() -> int:
    """How many programs this process has compiled or read from the cache."""
    return _compilations


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _compilations
    _compilations += event.endswith("/backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_count)


class _CheckedCache(CacheInterface):
    """Stores JAX's cache of single programs. JAX's own store trusts every file, and never replaces a damaged one."""

    def __init__(self, place: str) -> None:
        self._place, self._path = place, Path(place)  # JAX logs the second

    def get(self, key: str) -> bytes | None:
        return read_entry(f"{self._place}/{key}-program")

    def put(self, key: str, value: bytes) -> None:
        write_entry(f"{self._place}/{key}-program", value)


def use_cache(folder: str | None) -> None:
    """`folder` is the option's value: a place, "off", or None for the default."""
    place = None
    if folder != "off":
        try:
            place = _open(folder or os.environ.get("JAX_COMPILATION_CACHE_DIR"))
        except InvalidArgument as error:
            if folder:
                raise InvalidArgument(f"--compilation-cache-dir: {error}") from None
            logger.warning("Every start will compile, so set --compilation-cache-dir: %s", error)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # by default, quick compiles are not kept
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA would read their files unchecked
    _move_to(place)


def _open(name: str | None) -> str | None:
    """Raises if the place takes no files, where JAX would go on without a word. Returns None if it is unsafe."""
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
    """Compile afresh within this."""
    place = jax.config.jax_compilation_cache_dir
    _move_to(None)
    try:
        yield
    finally:
        _move_to(place)


def _move_to(place: str | None) -> None:
    jax.config.update("jax_compilation_cache_dir", place)
    compilation_cache.reset_cache()
    compilation_cache._cache = _CheckedCache(place) if place else None
