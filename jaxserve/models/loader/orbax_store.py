"""Saves and reads the weights of a converted checkpoint: an Orbax checkpoint for the stem and one for each layer.

Each tensor is as a `Source` gives it, which depends on no mesh. Its name is "MODULE.weight", "MODULE.bias", or for
a weight's scales "MODULE.scale" and "MODULE.input_scale". A 4-bit weight has "MODULE.FIELD" for each field of its
`Codes` instead. These names and shapes are the format, so a change to them needs a new version and a way to read the
old.
"""

import logging
import sys
import time
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import groupby

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxserve.hub.manifest import check_intact
from jaxserve.models.codes import Codes
from jaxserve.models.loader.sources import Name, Shape
from jaxserve.models.stored import Held, Stored
from jaxserve.utils.errors import InvalidArgument, brief
from jaxserve.utils.storage import BUCKET, filesystem, refusal

LATE_WRITE_SECONDS = 2
SCALES = Stored._fields[1:]

# Each of Orbax's threads logs a long traceback for the error that a failed save then raises.
logging.getLogger("absl").addFilter(lambda record: "_SignalingThread.run() raised" not in record.getMessage())
_report_unraisable = sys.unraisablehook


def _drop_late_callbacks(event: "sys.UnraisableHookArgs") -> None:
    """When one tensor fails, Orbax closes its event loop, and TensorStore prints a traceback for each of the others."""
    if not (event.object is None and repr(event.exc_value) == "RuntimeError('Event loop is closed')"):
        _report_unraisable(event)


sys.unraisablehook = _drop_late_callbacks


def save(folder: str, tensors: Iterable[tuple[Name, Held]]) -> None:
    """Writes to `folder`, which is absolute or in a bucket. A layer's tensors come together."""
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        for layer, entries in groupby(tensors, lambda entry: entry[0].layer):
            tree = {}
            for name, held in entries:
                kinds = Codes._fields if isinstance(held, Codes) else (name.kind, *SCALES)
                for kind, array in zip(kinds, held, strict=True):
                    if array is not None:
                        tree[_key(name._replace(kind=kind))] = np.ascontiguousarray(array)
            try:
                checkpointer.save(_part(folder, layer), tree)
            except Exception:
                # Nothing can wait for the other tensors' writes, which would make the folder again once it is removed.
                time.sleep(LATE_WRITE_SECONDS)
                raise


class Converted:
    """Reads a converted checkpoint one layer at a time, each only after its files' checksums have been compared."""

    def __init__(self, folder: str, checksums: Mapping[str, str]) -> None:
        filesystem(folder)  # which sets up Orbax's clients too
        self._folder = folder
        self._handler = ocp.PyTreeCheckpointHandler()
        self._checksums = checksums
        self._checkpointer = ocp.Checkpointer(self._handler)
        self._shapes = cache(self._list)
        self._tensors = lru_cache(1)(self._restore)

    def check(self, name: Name, shape: Shape) -> None:
        shapes = self._shapes(name.layer)
        if name.kind == "weight" and _key(name._replace(kind="codes")) in shapes:
            name = name._replace(kind="codes")
            shape = *shape[:-1], -(-shape[-1] // 2)
        if (found := shapes.get(_key(name))) != shape:
            self._check_files(name.layer)
            where = _part(self._folder, name.layer)
            raise InvalidArgument(f"{_key(name)} in {where} has the shape {found}, but config.json implies {shape}")

    def read(self, name: Name, shape: Shape) -> Held:
        tensors = self._tensors(name.layer)
        if _key(name) not in tensors:
            inputs, group, *arrays = (tensors.get(_key(name._replace(kind=kind))) for kind in Codes._fields)
            return Codes(inputs.item(), group.item(), *arrays)  # type: ignore[union-attr, arg-type]
        kinds = SCALES if name.kind == "weight" else ()
        return Stored(tensors[_key(name)], *(tensors.get(_key(name._replace(kind=kind))) for kind in kinds))

    def _list(self, layer: int | None) -> dict[str, Shape]:
        try:  # the checkpointer's own `metadata` hides why it failed
            tree = self._handler.metadata(epath.Path(_part(self._folder, layer))).tree
            return {key: tuple(entry.shape) for key, entry in tree.items()}
        except Exception as error:  # Orbax and TensorStore have no common base for theirs
            self._check_files(layer)
            raise self._damaged(layer, error) from None

    def _restore(self, layer: int | None) -> dict[str, np.ndarray]:
        as_numpy = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in self._shapes(layer)}
        self._check_files(layer)  # which leaves them in the page cache, so the disk delivers them once
        try:
            return dict(self._checkpointer.restore(_part(self._folder, layer), restore_args=as_numpy))
        except Exception as error:
            raise self._damaged(layer, error) from None

    def _check_files(self, layer: int | None) -> None:
        part = _part(self._folder, layer) + "/"
        own = {
            name: checksum for name, checksum in self._checksums.items() if f"{self._folder}/{name}".startswith(part)
        }
        check_intact(self._folder, own)

    def _damaged(self, layer: int | None, error: Exception) -> InvalidArgument:
        where = _part(self._folder, layer)
        if where.startswith(BUCKET) and (reason := refusal(error, "read")):
            return InvalidArgument(f"cannot read {where}: {reason}")
        return InvalidArgument(f"{where} is missing or damaged; copy or convert it again ({brief(error, 160)})")


def _part(folder: str, layer: int | None) -> str:
    return f"{folder}/{'stem' if layer is None else f'layer-{layer}'}"


def _key(name: Name) -> str:
    return f"{name.module}.{name.kind}"
