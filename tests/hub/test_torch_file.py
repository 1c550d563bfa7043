"""That the tensors' values are right is in `tests/runtime/test_draft_heads.py`."""

import pickle
import tracemalloc
import zipfile

import pytest

from jaxserve.hub.torch_file import from_torch_file
from jaxserve.utils.errors import InvalidArgument
from tests import heads

SAVED = heads.FOLDER / "safeailab/pytorch_model.bin"


def rewritten(file, change):
    with zipfile.ZipFile(SAVED) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return str(file)


def test_each_tensor_has_its_shape_and_type():
    tensors = from_torch_file(str(SAVED))
    assert [tensors[name][:2] for name in ("fc.weight", "d2t")] == [((32, 96), "F16"), ((61,), "I64")]
    assert tensors["fc.weight"].read().shape == (32, 96)


def test_a_pickle_that_names_a_function_is_refused_and_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    content = pickle.dumps({"fc.weight": MakesAFile()})
    file = rewritten(tmp_path / "file", lambda name, old: content if name.endswith(".pkl") else old)
    with pytest.raises(InvalidArgument, match="open, which is no tensor"):
        from_torch_file(file)
    assert not (tmp_path / "made").exists()


def test_a_file_or_a_storage_that_is_cut_short_is_refused(tmp_path):
    (tmp_path / "cut").write_bytes(SAVED.read_bytes()[:2000])
    with pytest.raises(InvalidArgument, match="fetch it again"):
        from_torch_file(str(tmp_path / "cut"))
    tensors = from_torch_file(rewritten(tmp_path / "file", lambda name, old: old[:-2] if "/data/" in name else old))
    with pytest.raises(InvalidArgument, match="fetch it again"):
        tensors["fc.weight"].read()


def test_an_empty_storage_is_refused(tmp_path):
    tensors = from_torch_file(rewritten(tmp_path / "file", lambda name, old: b"" if "/data/" in name else old))
    with pytest.raises(InvalidArgument, match="outside its storage"):
        tensors["fc.weight"].read()


def one_tensor(shape, strides):
    """Returns a pickle as `torch.save` writes it, of a tensor that looks into the first storage."""

    def pushed(*values):
        return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)

    storage = b"(" + pushed("storage") + b"ctorch\nHalfStorage\n" + pushed("0", "cpu", 1) + b"tQ"
    return b"}" + pushed("a") + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + pushed(0, shape, strides) + b"tRs."


def read_with_pickle(content, folder):
    file = rewritten(folder / "file", lambda name, old: content if name.endswith(".pkl") else old)
    return [tensor.read() for tensor in from_torch_file(file).values()]


def test_a_view_is_read_by_its_strides(tmp_path):
    (rows,) = read_with_pickle(one_tensor((2, 3), (3, 1)), tmp_path)
    (columns,) = read_with_pickle(one_tensor((3, 2), (1, 3)), tmp_path)
    assert rows.shape == (2, 3) and rows.T.tolist() == columns.tolist()


@pytest.mark.parametrize(
    "content",
    [
        one_tensor((2**13, 2**13), (0, 0)),
        one_tensor((2**24,), ((0,),)),
        b"Nr" + (2**23).to_bytes(4, "little") + b".",
        b"\x96" + (2**27).to_bytes(8, "little") + b".",
        b"}Nq\0" + b"h\0\x86q\0" * 22 + b"Ns.",
    ],
    ids=["a repeated value", "a stride that is a tuple", "a far memo", "a long bytearray", "a name of nested tuples"],
)
def test_a_short_pickle_that_asks_for_much_memory_is_refused_without_it(tmp_path, content):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgument, match="cannot read"):
            read_with_pickle(content, tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**24
