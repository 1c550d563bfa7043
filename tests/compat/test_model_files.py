import io
import zipfile

from jaxserve.compat.model_files import read_config, zip_tokenizer
from jaxserve.core.options import Options


def test_files_come_from_the_served_revision_and_the_tokenizer_that_is_named(tmp_path):
    cached = tmp_path / "models--owner--name"
    (cached / "refs").mkdir(parents=True)
    for revision, commit in ("main", "a" * 40), ("old", "b" * 40):
        (cached / "refs" / revision).write_text(commit)
        (snapshot := cached / "snapshots" / commit).mkdir(parents=True)
        for name in "config.json", "tokenizer.json", "model.safetensors":
            (snapshot / name).write_text(f'{{"from": "{revision}"}}')
    options = Options(model="owner/name", revision="old", tokenizer="owner/name", download_dir=str(tmp_path))

    assert read_config(options) == {"from": "old"}
    archive = zipfile.ZipFile(io.BytesIO(zip_tokenizer(options)))
    expected = {"tokenizer.json": b'{"from": "main"}', "config.json": b'{"from": "old"}'}
    assert {name: archive.read(name) for name in archive.namelist()} == expected
