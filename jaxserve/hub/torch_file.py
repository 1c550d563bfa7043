"""Lists the tensors of a file that `torch.save` wrote, with no torch and without running any code that it names.

The file is a zip archive, with a pickled dictionary of views and an entry for each storage that they look into.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxserve.hub.tensors import READABLE, Tensor
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.utils.storage import filesystem, reaching

TORCH_WEIGHTS = "pytorch_model.bin"
LONGEST_PICKLE = 2**20  # bytes, which describe thousands of tensors
STORAGES = {"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Double": "F64"}
STORAGES |= {"Int": "I32", "Long": "I64", "Bool": "BOOL"}


class _View(NamedTuple):
    dtype: str
    storage: str
    offset: int  # in elements, as the strides are
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Knows only the names that a dictionary of tensors needs, and gives its own stand-in for each."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View._make((*storage, offset, shape, strides))
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name.removesuffix("Storage") in STORAGES:
                return STORAGES[name.removesuffix("Storage")]
        raise ValueError(f"it holds {module}.{name}, which is no tensor")

    def persistent_load(self, pid: Any) -> Any:
        _, dtype, storage, *_ = pid
        return dtype, storage


def from_torch_file(path: str) -> dict[str, Tensor]:
    with _archive(path) as archive:
        (entry,) = (one for one in archive.infolist() if one.filename.endswith("/data.pkl"))
        if entry.file_size > LONGEST_PICKLE or any(one.compress_type for one in archive.infolist()):
            raise ValueError("it is not as torch.save writes a model")
        folder = entry.filename.removesuffix(".pkl")
        views = _Unpickler(io.BytesIO(archive.read(entry))).load()
        return {
            str(name): Tensor(tuple(map(int, view.shape)), str(view.dtype), partial(_read, path, folder, view))
            for name, view in views.items()
        }


def _read(path: str, folder: str, view: _View) -> np.ndarray:
    with _archive(path) as archive:
        dtype = np.dtype(READABLE[view.dtype])
        strides = [stride * dtype.itemsize for stride in view.strides]
        content = archive.read(f"{folder}/{view.storage}")
        # NumPy's own check passes any view of an empty buffer, and may overflow.
        last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if min((view.offset, *view.strides)) < 0 or (last + 1) * dtype.itemsize > len(content):
            raise ValueError("a tensor reaches outside its storage")
        return np.ascontiguousarray(np.ndarray(view.shape, dtype, content, view.offset * dtype.itemsize, strides))


@contextmanager
def _archive(path: str) -> Iterator[zipfile.ZipFile]:
    try:
        with reaching(path, "read"), filesystem(path).open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except Error:
        raise
    except Exception as error:  # unpickling may raise anything
        raise InvalidArgument(
            f"cannot read {path}; fetch it again, or save it as safetensors ({brief(error)})"
        ) from None
