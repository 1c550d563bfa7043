"""Models, checkpoints and the compile cache under gs://. `test_buckets.py` runs these, cut off from every network."""

import json
import os
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from safetensors.numpy import save_file

from jaxserve import Client, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.hub.tensors import from_safetensors
from jaxserve.models.loader import orbax_store
from jaxserve.processing.served_model import open_model
from jaxserve.runtime.compile import program_cache
from jaxserve.tools.convert import convert
from scripts.bench.server import Server
from tests import tiny
from tests.hub import isolation
from tests.hub.emulator import Emulator

isolation.require_isolation()

VERSION_1 = Path(__file__).parent.parent / "data/format-1"
OUT = "gs://models/out"
WEIGHTS = tiny.make_weights()
ONE_LAYER = tiny.LLAMA | {"num_hidden_layers": 1}


@pytest.fixture(scope="module")
def emulator():
    with Emulator(isolation.EMULATOR_PORT) as server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def bucket(emulator, tmp_path, monkeypatch):
    emulator.reset()
    (tmp_path / "disk").mkdir()
    for name in "HOME", "XDG_CACHE_HOME", "TMPDIR":
        monkeypatch.setenv(name, str(tmp_path / "disk"))
    return emulator


@pytest.fixture
def sharded(bucket, tmp_path):
    folder = tiny.write_model(tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(WEIGHTS)}
    for shard in set(places.values()):
        save_file({name: WEIGHTS[name] for name in WEIGHTS if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    bucket.put("sharded/", b"")  # as Google's console marks a folder
    return bucket.put_folder("sharded", folder)


@pytest.fixture
def small(tmp_path):
    return Options(model=str(tiny.write_model(tmp_path / "small", ONE_LAYER)))


def opened(name, **options):
    return open_model(Options(model=str(name), **options))


def stem(name):
    weights = opened(name).start.weights
    return orbax_store.Converted(weights.orbax, weights.checksums)._restore(None)


def refusal(call, *arguments, **options):
    with pytest.raises(InvalidArgument) as caught:
        call(*arguments, **options)
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 400
    return str(caught.value)


def test_a_server_takes_its_model_tokenizer_cache_and_updates_from_a_bucket(bucket, sharded, tmp_path):
    def scores():
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        return [entry.logprob for entry in client.generate([tiny.PROMPT[:8]], params)[0].prompt_logprobs[1:]]

    tied = tiny.make_weights(stored="copy")
    source = bucket.put_folder("single", tiny.write_model(tmp_path / "tied", weights=tied))
    convert(Options(model=source), "gs://models/run/1", overwrite=False)
    for name in "tokenizer.json", "tokenizer_config.json":
        bucket.put(f"words/{name}", bucket.objects.pop(f"sharded/{name}"))
    options = tiny.OPTIONS | {"max_num_seqs": 1, "max_num_batched_tokens": 1, "tensor_parallel_size": 1}
    options |= {"tokenizer": "gs://models/words", "compilation_cache_dir": "gs://models/cache/"}
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with (
        Server(sharded, *tiny.flags(options), "--allow-weight-updates", "gs://models/run", env=env) as server,
        Client(server.address) as client,
    ):
        np.testing.assert_allclose(scores(), tiny.expected_logprobs("untied")[:7], atol=2e-3)
        assert client.generate("abc", SamplingParams(max_tokens=1))[0].usage.prompt_tokens == 3
        assert "there is no folder gs://models/run/2" in refusal(client.update_weights, "2")
        client.update_weights("1")
        np.testing.assert_allclose(scores(), tiny.expected_logprobs("tied_with_a_copy")[:7], atol=2e-3)
        assert "WARNING" not in server.log and "Traceback" not in server.log
    kinds = {re.sub(r"-\w{64}$|^.*-(?=program$)", "", name[6:]) for name in bucket.objects if name.startswith("cache/")}
    assert kinds == {"programs", "program"}
    on_disk = {path.name for path in (tmp_path / "disk").rglob("*") if path.is_file()}
    assert "config.json" in on_disk and all(name.endswith((".json", ".jinja")) for name in on_disk)


def test_each_tensor_is_one_range_and_none_touches_the_disk(bucket, sharded):
    shards, written, watching = opened(sharded).start.weights.shards, [], [True]
    assert not [name for name, _ in bucket.reads if name.endswith(".safetensors")]
    tensors = from_safetensors(shards)
    bucket.reads.clear()
    sys.addaudithook(lambda event, facts: watching and event == "open" and facts[2] & 3 and written.append(facts[0]))
    found = {name: tensor.read() for name, tensor in tensors.items()}
    watching.clear()
    np.testing.assert_equal(found, WEIGHTS)
    assert [size for _, size in bucket.reads] == [values.nbytes for values in found.values()] and not written


def test_a_shard_that_is_replaced_during_a_load_is_not_mixed_in(bucket, sharded):
    tensors = from_safetensors([f"{sharded}/part-0.safetensors"])
    bucket.put("sharded/part-0.safetensors", bytes(len(bucket.objects["sharded/part-0.safetensors"])))
    assert "removed or replaced meanwhile" in refusal(next(iter(tensors.values())).read)


def test_small_files_follow_the_bucket_and_leave_an_open_model_alone(bucket, sharded):
    bucket.put("sharded/generation_config.json", b'{"temperature": 0.25}')
    first = opened(sharded)
    assert opened(sharded + "/").folder == first.folder
    bucket.put("sharded/generation_config.json", b'{"temperature": 0.75}')
    assert opened(sharded).defaults.temperature == 0.75
    del bucket.objects["sharded/generation_config.json"]
    assert opened(sharded).defaults.temperature is None
    assert "0.25" in (first.folder / "generation_config.json").read_text()


def test_overwriting_needs_asking_survives_a_failure_and_leaves_only_the_new(bucket, small, tmp_path, caplog):
    bucket.put_folder("out", VERSION_1)
    bucket.put("out/notes.txt", b"mine")
    before = dict(bucket.objects)
    assert "add --overwrite" in refusal(convert, small, OUT, overwrite=False)
    assert "no converted checkpoint" in refusal(convert, small, "gs://models", overwrite=True)
    bucket.refuse = lambda method, name: method == "POST" and "/stem/ocdbt" in name and 403
    assert "access is denied" in refusal(convert, small, OUT, overwrite=True)
    assert bucket.objects == before and "Traceback" not in caplog.text
    bucket.refuse = lambda method, name: None
    np.testing.assert_equal(stem(OUT), stem(VERSION_1))

    content = convert(small, OUT, overwrite=True).content
    assert {name.split("/")[1] for name in bucket.objects} == {"jaxserve.json", "notes.txt", content}
    for name, data in bucket.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    for place in OUT, tmp_path / "out":
        assert opened(place).tokenizer.describe()["chat_template"] == tiny.TEMPLATE
        np.testing.assert_equal(stem(place)["head.weight"], tiny.make_weights(ONE_LAYER)["lm_head.weight"])


def test_an_unfinished_conversion_is_not_served_and_is_no_obstacle(bucket, small):
    bucket.refuse = lambda method, name: name == "out/jaxserve.json" and 403
    assert "access is denied" in refusal(convert, small, OUT, overwrite=False)
    bucket.refuse = lambda method, name: None
    assert "truncated: jaxserve.json is missing" in refusal(opened, OUT)
    content = convert(small, OUT, overwrite=False).content
    assert {name.split("/")[1] for name in bucket.objects} == {"jaxserve.json", content}


def test_of_two_conversions_at_once_the_first_to_finish_stays(bucket, small, monkeypatch):
    monkeypatch.setattr(orbax_store, "save", lambda *_: bucket.put("out/jaxserve.json", b"theirs"))
    assert "another conversion" in refusal(convert, small, OUT, overwrite=True)
    assert bucket.objects["out/jaxserve.json"] == b"theirs"


def test_truncated_newer_and_foreign_checkpoints_are_named(bucket, sharded):
    bucket.put_folder("out", VERSION_1)
    for name, content, url, reason in (
        ("out/weights/stem/_METADATA", b"{", OUT, "truncated: weights/stem/_METADATA has 1 bytes of"),
        ("out/jaxserve.json", b'{"format_version": 99}', OUT, "format version 99"),
        ("out/jaxserve.json", b"{", OUT, "jaxserve.json of gs://models/out is damaged"),
        ("maxtext/0/items/_METADATA", b"{}", "gs://models/maxtext", "to_huggingface"),
        ("sharded/model.safetensors.index.json", b'{"weight_map": {"a": "b"}}', sharded, "has no b; fetch it again"),
    ):
        bucket.put(name, content)
        assert reason in refusal(opened, url)
    for length in 5000, 4, 0:
        bucket.put("cut", bucket.objects["sharded/part-0.safetensors"][:length])
        assert "damaged or incomplete" in refusal(from_safetensors, ["gs://models/cut"])


def test_damage_in_a_bucket_is_named_and_the_checksums_cost_no_download(bucket):
    bucket.put_folder("out", VERSION_1)
    stem(OUT)
    unchecked = sum(size for name, size in bucket.reads if "/weights/" in name)
    bucket.reset()
    bucket.put_folder("out", VERSION_1.with_name("format-2"))
    stem(OUT)
    assert 0 < sum(size for name, size in bucket.reads if "/weights/" in name) < 1.5 * unchecked
    largest = max((name for name in bucket.objects if "/stem/" in name), key=lambda name: len(bucket.objects[name]))
    for name in largest, "out/tokenizer.json":
        bucket.put(name, bucket.objects[name][:2000] + bytes(64) + bucket.objects[name][2064:])
        assert f"gs://models/{name} is damaged" in refusal(stem, OUT)


def test_wrong_names_and_refusals_take_one_line(bucket, sharded, small, caplog):
    for name, reason in (
        ("gs://absent/a", "no such bucket"),
        ("gs://models/shard", "there is no folder gs://models/shard:"),
        (f"{sharded}/config.json", "is a file"),
        *((name, "write gs://BUCKET/FOLDER") for name in ("gs://", "gs://Models/a", "gs://models/a#1")),
        ("s3://models/a", "the only kind of URL"),
    ):
        assert reason in refusal(opened, name)
    assert "no such bucket" in refusal(convert, small, "gs://absent/a", overwrite=False)
    assert "the only kind of URL" in refusal(convert, small, "s3://models/a", overwrite=False)
    bucket.put_folder("out", VERSION_1)
    for status, reason in (401, "gcloud auth application-default login"), (403, "roles/storage.objectViewer"):
        bucket.refuse = lambda method, name, status=status: status
        assert reason in refusal(opened, sharded)
        assert reason in refusal(from_safetensors, [f"{sharded}/part-0.safetensors"])
        bucket.refuse = lambda method, name, status=status: name.endswith(".ocdbt") and status  # TensorStore's alone
        assert reason in refusal(stem, OUT)
    assert not [record for record in caplog.records if record.exc_info]


def test_programs_come_back_from_a_bucket():
    built, x = [], jnp.ones(2)

    def build():
        built.append(True)
        return {"double": jax.jit(lambda x: 2 * x).lower(x).compile()}

    program_cache.use_cache("gs://models/cache")
    try:
        for _ in range(2):
            assert program_cache.kept("usual", Mesh([x.device], "all"), build)["double"](x).tolist() == [2, 2]
    finally:
        program_cache.use_cache("off")
    assert len(built) == 1


def test_a_bucket_that_only_reads_is_named_before_any_work(bucket, monkeypatch, caplog):
    bucket.refuse = lambda method, name: method != "GET" and 403
    assert re.search("--compilation-cache-dir.*storage-rw", refusal(program_cache.use_cache, "gs://models/cache"))
    assert "storage-rw" in refusal(convert, Options(model="/absent"), OUT, overwrite=False)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "gs://models/cache")
    program_cache.use_cache(None)
    assert "storage-rw" in caplog.text and not jax.config.jax_compilation_cache_dir
