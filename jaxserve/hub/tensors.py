"""Lists the tensors of safetensors files or of arrays, with their shapes, before any is read."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.utils.storage import filesystem, reaching

FLOATS = {"BF16": bfloat16, "F16": "float16", "F32": "float32", "F64": "float64"}
DTYPES = FLOATS | {"I8": "int8", "F8_E4M3": float8_e4m3fn, "F8_E8M0": float8_e8m0fnu}  # the last is for scales
READABLE = DTYPES | {"U8": "uint8", "I32": "int32", "I64": "int64"}  # the rest only as parts of 4-bit weights
_LABELS = {np.dtype(dtype): label for label, dtype in READABLE.items()}
LONGEST_HEADER = 100_000_000  # the format's own limit
CONNECTIONS = 8  # over which a large tensor comes from a bucket


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], np.ndarray]
    array: Any = None  # the caller's own, if it is no file's; `read` gives a copy on the host


def from_arrays(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    for name, array in arrays.items():
        if not isinstance(name, str) or not isinstance(getattr(array, "dtype", None), np.dtype):
            raise InvalidArgument(f"{brief(name)} must name a JAX or NumPy array, not a {type(array).__name__}")
    return {
        name: Tensor(array.shape, _LABELS.get(array.dtype, str(array.dtype)), partial(np.array, array), array)
        for name, array in arrays.items()
    }


def from_safetensors(shards: Iterable[str]) -> dict[str, Tensor]:
    """Lists the shards' tensors. Each is read as a range of bytes, so the host never holds or copies a shard.

    The safetensors library reads local files only, and gives NumPy no 8-bit floats.
    """
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        try:
            tensors |= _list(shard)
        except Error:
            raise
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise InvalidArgument(f"{shard} is damaged or incomplete; fetch it again ({brief(error)})") from None
    return tensors


def _list(shard: str) -> dict[str, Tensor]:
    with reaching(shard, "read"):
        system = filesystem(shard)
        info = system.info(shard)
    # Naming the object's generation keeps an upload meanwhile from mixing two models.
    how = {"generation": info["generation"], "concurrency": CONNECTIONS} if "generation" in info else {}

    def fetch(start: int, end: int) -> bytes:
        with reaching(shard, "read"):
            return system.cat_file(shard, start=start, end=end, **how)

    size = info["size"]
    body = 8 + int.from_bytes(fetch(0, min(size, 8)), "little")
    if body > min(size, LONGEST_HEADER):
        raise ValueError("its header runs past its end")

    def read(start: int, end: int, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(fetch(body + start, body + end), READABLE[dtype]).reshape(shape)

    tensors = {}
    for name, entry in json.loads(fetch(8, body)).items():
        if name == "__metadata__":
            continue
        start, end = entry["data_offsets"]
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        length = math.prod(shape) * np.dtype(READABLE[dtype]).itemsize if dtype in READABLE else end - start
        if not 0 <= start <= start + length == end <= size - body:
            raise ValueError(f"it does not hold all of {name}")
        tensors[name] = Tensor(shape, dtype, partial(read, start, end, dtype, shape))
    return tensors
