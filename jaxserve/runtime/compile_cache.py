"""Keeps compiled programs between starts, and counts compilations."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from platformdirs import user_cache_path

from jaxserve.core.errors import InvalidArgument
from jaxserve.core.files import make_writable, user_path
from jaxserve.core.storage import bucket_url, check_writable

logger = logging.getLogger(__name__)
_compilations = 0


def compilations() -> int:
    """How many programs this process has compiled or read from the cache."""
    return _compilations


def _count(event: str, duration_secs: float, **_: Any) -> None:
    global _compilations
    _compilations += event.endswith("/backend_compile_duration")


jax.monitoring.register_event_duration_secs_listener(_count)


def use_cache(folder: str | None) -> None:
    """`folder` is the option's value: a place, "off", or None for the default."""
    place = None
    if folder != "off":
        try:
            place = _writable(folder or os.environ.get("JAX_COMPILATION_CACHE_DIR"))
        except InvalidArgument as error:
            if folder:
                raise InvalidArgument(f"--compilation-cache-dir: {error}") from None
            logger.warning("Every start will compile, so set --compilation-cache-dir: %s", error)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # by default, quick compiles are not kept
    _move_to(place)


def _writable(name: str | None) -> str:
    """JAX would go on without a word."""
    if name and (url := bucket_url(name)):
        check_writable(url)
        return url
    path = user_path(name) if name else user_cache_path("jaxserve") / "compiled"
    try:
        make_writable(path)
    except OSError as error:
        raise InvalidArgument(f"cannot write to {path}: {error.strerror}") from None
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
