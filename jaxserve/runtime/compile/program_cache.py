"""Keeps a whole set of programs in one file, so that a warm start traces nothing.

JAX's own cache finds a program by its lowered text, and making that text is most of a warm start. This one finds it by
all that the text follows from: the source, the settings, the versions and the devices.
"""

import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh
from jax.stages import Compiled

import pallas_kernels
from jaxserve.runtime.compile import jax_cache
from jaxserve.runtime.compile.cache_folder import read_entry, write_entry
from jaxserve.runtime.devices.hosts import gather
from jaxserve.runtime.devices.processor import processor_flags
from jaxserve.utils.errors import brief

logger = logging.getLogger(__name__)

SOURCES = [Path(__file__).parents[2], Path(pallas_kernels.__path__[0])]  # all of both packages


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
    with jax_cache.left_out():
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
