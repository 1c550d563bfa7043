"""Lists the tensors of a file that `torch.save` wrote, with no torch and without running any code that it names.

The file is a zip archive, with a pickled dictionary of views and an entry for each storage that they look into.
"""

import math
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxserve.hub.tensors import READABLE, Tensor
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.utils.storage import filesystem, reaching

TORCH_WEIGHTS = "pytorch_model.bin"
LONGEST_PICKLE = 2**20  # bytes, which describe thousands of tensors
STORAGES = {"BFloat16": "BF16", "Half": "F16", "Float": "F32", "Double": "F64"}
STORAGES |= {"Int": "I32", "Long": "I64", "Bool": "BOOL"}
# What a pickle gets for each name that it may have. A function takes its arguments as one list.
STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": lambda arguments: {},
    "torch._utils._rebuild_tensor_v2": lambda arguments: arguments,  # which begin with the fields of a `_View`
    "torch._utils._rebuild_parameter": lambda arguments: arguments[0],
    **{f"torch.{name}Storage": dtype for name, dtype in STORAGES.items()},
}
LITERALS = "BINUNICODE", "SHORT_BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "NONE", "NEWTRUE", "NEWFALSE"
OPERANDS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "SETITEM": 2}  # the others have a mark

Count = Annotated[int, msgspec.Meta(ge=0)]
ByAxis = Annotated[tuple[Count, ...], msgspec.Meta(max_length=8)]


class _Storage(msgspec.Struct, array_like=True):
    kind: str
    dtype: str
    entry: str


class _View(msgspec.Struct, array_like=True):
    storage: _Storage
    offset: Count  # in elements, as the strides are
    shape: ByAxis
    strides: ByAxis


def from_torch_file(path: str) -> dict[str, Tensor]:
    with _archive(path) as archive:
        (entry,) = (one for one in archive.infolist() if one.filename.endswith("/data.pkl"))
        if entry.file_size > LONGEST_PICKLE or any(one.compress_type for one in archive.infolist()):
            raise ValueError("it is not as torch.save writes a model")
        folder = entry.filename.removesuffix(".pkl")
        views = msgspec.convert(_unpickle(archive.read(entry)), dict[str, _View])
    return {
        name: Tensor(view.shape, view.storage.dtype, partial(_read, path, folder, view)) for name, view in views.items()
    }


def _unpickle(content: bytes) -> Any:
    """Follows only the operations that a dictionary of tensors needs, in memory that is linear in the pickle's size.

    Python's unpickler allocates gigabytes if a few bytes ask it to. Tuples become lists, which cannot be keys, since
    hashing nested ones can take any time.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    argument: Any

    def pop_operands(operation: str) -> list[Any]:
        count = OPERANDS[operation] if operation in OPERANDS else len(stack) - marks.pop()
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(content):
        match opcode.name:
            case name if name in LITERALS:
                stack.append(argument)
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE":
                stack.append(pop_operands(opcode.name))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = pop_operands(opcode.name)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(_stand_in(*argument.split(" ")))
            case "STACK_GLOBAL":
                stack[-2:] = [_stand_in(*stack[-2:])]
            case "REDUCE":
                stack[-2:] = [stack[-2](stack[-1])]
            case "BUILD":  # which would give a state dict its modules' versions
                stack.pop()
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":  # a persistent id already has the fields of a `_Storage`
                pass
            case name:
                raise ValueError(f"its pickle has the operation {name}, which no dictionary of tensors needs")
    return stack.pop()


def _stand_in(*path: str) -> Any:
    if (name := ".".join(path)) not in STAND_INS:
        raise ValueError(f"it holds {name}, which is no tensor")
    return STAND_INS[name]


def _read(path: str, folder: str, view: _View) -> np.ndarray:
    with _archive(path) as archive:
        dtype = np.dtype(READABLE[view.storage.dtype])
        content = archive.read(f"{folder}/{view.storage.entry}")
        # NumPy's own check passes any view of an empty buffer, and may overflow.
        last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        if (last + 1) * dtype.itemsize > len(content):
            raise ValueError("a tensor reaches outside its storage")
        if math.prod(view.shape) * dtype.itemsize > len(content):  # as it can be with a stride of 0
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * dtype.itemsize for stride in view.strides]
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
