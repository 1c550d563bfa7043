import io
import zipfile

from jaxserve.compat.model_files import zip_tokenizer
from jaxserve.core.options import Options
from jaxserve.front.model import open_model
from tests import tiny


def test_files_come_from_the_served_model_and_the_tokenizer_that_is_named(tmp_path):
    served, other = tiny.write_model(tmp_path / "served"), tiny.write_model(tmp_path / "other", tiny.GPT2)
    (served / "tokenizer.json").write_text("{}")
    model = open_model(Options(model=str(served), tokenizer=str(other)))
    archive = zipfile.ZipFile(io.BytesIO(zip_tokenizer(model.tokenizer.folder, model.folder)))
    expected = other / "tokenizer.json", other / "tokenizer_config.json", served / "config.json"
    assert {name: archive.read(name) for name in archive.namelist()} == {one.name: one.read_bytes() for one in expected}
