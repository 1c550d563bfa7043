"""That the tensors' values are right is in `tests/runtime/test_draft_heads.py`."""

import pickle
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
