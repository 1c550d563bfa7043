import io
import zipfile

from jaxserve.config.options import Options
from jaxserve.processing.served_model import open_model
from jaxserve.server.grpc_api.model_files import zip_tokenizer
from tests import tiny


def files_of(**options):
    model = open_model(Options(**options))
    zipped = zip_tokenizer(model.tokenizer.folder, model.folder, model.tokenizer.changed_files())
    archive = zipfile.ZipFile(io.BytesIO(zipped))
    return {name: archive.read(name) for name in archive.namelist()}


def test_a_router_gets_the_chat_template_that_is_in_use(tiny_llama):
    assert files_of(model=str(tiny_llama), chat_template="{{ messages }}")["chat_template.jinja"] == b"{{ messages }}"


def test_files_come_from_the_served_model_and_the_tokenizer_that_is_named(tmp_path):
    served, other = tiny.write_model(tmp_path / "served"), tiny.write_model(tmp_path / "other", tiny.GPT2)
    (served / "tokenizer.json").write_text("{}")
    expected = other / "tokenizer.json", other / "tokenizer_config.json", served / "config.json"
    assert files_of(model=str(served), tokenizer=str(other)) == {one.name: one.read_bytes() for one in expected}
