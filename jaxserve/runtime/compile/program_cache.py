"""The compile cache, which keeps an engine's whole set of programs in one file, so that a warm start traces nothing.

JAX's own cache finds a program by its lowered text, and making that text is most of a warm start. `kept` finds the set
by all that the text follows from: the source, the settings, the versions and the devices. The few programs outside the
set use JAX's cache, in the same folder and with the same checks.
"""

import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh
from jax.stages import Compiled
from platformdirs import user_cache_path

import pallas_kernels
from jaxserve.runtime import jax_internals
from jaxserve.runtime.compile.cache_folder import NotPrivate, make_private, read_entry, write_entry
from jaxserve.runtime.devices import gather, processor_flags
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.files import user_path
from jaxserve.utils.storage import bucket_url, check_writable

logger = logging.getLogger(__name__)

SOURCES = [Path(__file__).parents[2], Path(pallas_kernels.__path__[0])]  # all of both packages
_compilations = 0


def kept[K](settings: object, mesh: Mesh, build: Callable[[], dict[K, Compiled]]) -> dict[K, Compiled]:
    """Returns what `build` would, from the cache if it can. `build` must depend only on the `repr` of `settings`."""
    folder = jax.config.jax_compilation_cache_dir
    devices = list(mesh.devices.flat)
    path = folder and f"{folder}/programs-{_fingerprint(settings, devices)}"
    programs: dict[K, Compiled] | None = _load(path, devices) if path else None
    if all(gather(bool(programs), mesh)) and programs:  # GPU hosts compile together, or wait for one another
        return programs
    if not path:
        return build()
    # A CPU program that came from JAX's cache is saved without its code, and fails only when it is run.
    with left_out():
        programs = build()
    try:
        write_entry(path, pickle.dumps({key: serialize(program) for key, program in programs.items()}))
    except Exception as error:  # such as a program that cannot be serialized
        logger.warning("The next start will be slower, since %s could not be saved: %s", path, brief(error))
    return programs


def _load(path: str, devices: list[jax.Device]) -> dict[Any, Compiled] | None:
    try:
        if content := read_entry(path):
            load = partial(deserialize_and_load, backend=devices[0].client, execution_devices=devices)
            return {key: load(*part) for key, part in pickle.loads(content).items()}
    except Exception as error:
        logger.warning("Compiling again, since %s is unreadable: %s", path, brief(error))
    return None


def _fingerprint(settings: object, devices: list[jax.Device]) -> str:
    facts = [
        settings,
        jax.process_index(),
        [version(name) for name in ("jax", "jaxlib", "flax", "numpy")],
        jax.config.values,
        [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
        [(device, device.device_kind, device.client.platform_version) for device in devices],
        processor_flags(),
        [file.read_bytes() for folder in SOURCES for file in sorted(folder.rglob("*.py"))],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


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
