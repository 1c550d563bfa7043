"""Renting, refusing and remembering. The commands run in this process, and an install only keeps what it was sent."""

import json
import shutil
import socket
from pathlib import Path

import pytest
import yaml

from jaxserve.config.sources import load_options
from scripts.bench.configs import LLAMA_70B
from tests.deploy.hub import TOKEN
from tests.ports import free_ports

pytestmark = pytest.mark.slow

CREATE = "create demo --tpu v6e-4 --model acme/open"
KEEP = 'rm -rf "$DESTDIR/opt/jaxserve/current"; cp -a . "$DESTDIR/opt/jaxserve/current"'


@pytest.fixture
def run(world, run_here):
    world.clone(["pyproject.toml", "scripts/deploy/install.sh"])
    (world.checkout / "scripts/deploy/install.sh").write_text(KEEP)
    return run_here


def sent(world, name="options.yaml"):
    text = (world.home / "current/settings" / name).read_text()
    return yaml.safe_load(text) if name == "options.yaml" else text


def call(world, command):
    return next(call for call in reversed(world.calls()) if command in call).split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{CREATE} --tpu v6e-256", "not a TPU type"),
        (f"{CREATE} --tpu v6e-16 --num-hosts 4", "leave out --num-hosts"),
        (f"{CREATE} --tpu v6e-16 --data-parallel-size 2", "works on one host"),
        (f"{CREATE} --tpu v6e-16 --disk-gb 500", "a slice has none"),
        (f"{CREATE} --tpu v6e-16 --model acme/70b", "would download 131 GiB, and has room for 70"),
        ("create demo --tpu h100", "not a TPU type"),
        ("create Demo;ls --tpu v6e-4", "small letters"),
        ("create demo --tpu v6e-4", "give --model"),
        (f"{CREATE} --zone us-east5", "not a zone"),
        (f"{CREATE} --max-num-seqs 0", "--max-num-seqs cannot be"),
        (f"{CREATE} --host 0.0.0.0", "leave out --host"),
        (f"{CREATE} --internal", "needs a key"),
        (f"{CREATE} --port 80", "1024 or more"),
        (f"{CREATE} --api-key={TOKEN}", "variable JAXSERVE_API_KEY"),
        (f"{CREATE} --handoff-key={TOKEN}", "variable JAXSERVE_HANDOFF_KEY"),
        (f"{CREATE} --role prefill", "or JAXSERVE_HANDOFF_KEY"),
        (f"{CREATE} --role decode", "at least one --prefill-server"),
        (f"{CREATE} --tls-cert absent.pem", "cannot read absent.pem"),
        (f"{CREATE} --tls-cert cloud.json", "TLS needs --tls-key"),
        (f"{CREATE} --bucket gs://weights/llama", "no folder"),
        (f"{CREATE} --model s3://weights/llama", "cannot deploy s3://"),
        (f"{CREATE} --model ./mine", "cannot deploy ./mine"),
        (f"{CREATE} --model /data/mine", "a new VM has no folder"),
        (f"{CREATE} --model acme/typo", "has no model acme/typo"),
        (f"{CREATE} --model acme/gated", "is gated: accept its terms on huggingface.co and set HF_TOKEN"),
        (f"{CREATE} --tokenizer acme/gated", "is gated"),
        (f"{CREATE} --model acme/mamba", "mamba"),
        (f"{CREATE} --model acme/70b", "would with --quantization int8. The smallest slice that would is v6e-8"),
        (f"{CREATE} --tpu v6e-1 --tensor-parallel-size 4", "takes 4 devices"),
        (f"{CREATE} --tensor-parallel-size 3", "cannot split"),
        (f"{CREATE} --data-parallel-size 3", "must divide the chips"),
        (f"{CREATE} --max-model-len 100000", "--max-model-len must be from 2 to"),
        (f"{CREATE} --tpu v6e-1 --model acme/8b --max-model-len 131072", "the KV pool holds a context of"),
        (f"{CREATE} --tpu v6e-1 --model acme/8b --speculative acme/8b", "does not fit v6e-1"),
        ("deploy demo", "there is no demo in us-east5-b of acme"),
        ("deploy demo --tpu v6e-8", "type cannot change"),
        ("deploy demo --queued", "type cannot change"),
        ("logs demo --model acme/open", "unrecognized"),
    ],
)
def test_a_mistake_is_told_briefly_and_rents_nothing(world, run, line, words):
    output = run(line, status=2)
    assert words in output and len(output.splitlines()) <= 2 and TOKEN not in output
    assert world.changes() == []


def test_a_dry_run_asks_plan_too(run):
    output = run(f"{CREATE} --tpu v6e-1 --tensor-parallel-size 4 --dry-run", status=2)
    assert "It would without --tensor-parallel-size" in output and " create " not in output


def test_plan_is_asked_about_a_model_in_a_bucket_too(world, run):
    buckets = world.folder / "buckets"
    shutil.copytree(Path(__file__).parents[1] / "data/format-2", buckets / "weights/converted")
    (buckets / "weights/large").mkdir()
    (buckets / "weights/large/config.json").write_text(json.dumps(LLAMA_70B))
    assert "gs://weights/large does not fit v6e-4" in run(f"{CREATE} --model gs://weights/large", status=2)
    assert "cannot split" in run(f"{CREATE} --model gs://weights/converted --tensor-parallel-size 3", status=2)
    assert "take 8 chips" in run(f"{CREATE} --model gs://weights/unreadable --tensor-parallel-size 8", status=2)
    (buckets / "weights/large/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    assert "W4A8_AWQ" in run(f"{CREATE} --model gs://weights/large", status=2)
    assert set(world.changes()) == {"storage cat"}
    assert "`plan` was not asked" in run(f"{CREATE} --model gs://weights/large --dry-run")


def test_a_token_without_access_rents_nothing(world, run):
    assert "the account of your token" in run(f"{CREATE} --model acme/gated", status=2, HF_TOKEN="hf_other")
    assert world.changes() == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{CREATE} --model acme/gated --internal", "compute instances create"),
        ("deploy demo --model acme/gated", "install.sh"),
        ("status demo --tpu v5e-8", "compute tpus tpu-vm ssh"),
        ("logs demo -f -n 5", "--lines=5 --follow"),
        ("delete demo --tpu v5e-8", "queued-resources delete"),
        ("delete demo --queued", "queued-resources delete"),
        (f"{CREATE} --tpu v5p-8 --queued", "--accelerator-type=v5p-8 --runtime-version=v2-alpha-tpuv5 --data-disk="),
    ],
)
def test_a_dry_run_shows_the_commands_but_no_secret_and_starts_no_gcloud(world, run, line, words):
    output = run(f"{line} --dry-run", HF_TOKEN=TOKEN, JAXSERVE_API_KEY="sesame")
    assert words in output and TOKEN not in output and "sesame" not in output
    assert world.calls() == []


@pytest.mark.rotating
@pytest.mark.parametrize(("tpu", "kind"), [("v6e-4", "instances"), ("v5e-4", "queued-resources")])
def test_a_preempted_vm_is_made_again_round_its_disk(world, run, tpu, kind):
    create = f"create demo --tpu {tpu} --spot"
    run(f"{create} --model acme/8b --max-num-seqs 8")
    assert "--size=80GB" in call(world, "disks create")
    with world.cloud() as cloud:
        cloud["instances"].clear()
        for request in cloud["queued-resources"].values():
            request["state"]["state"] = "SUSPENDED"
    (world.vm / "run/mounted").unlink()
    assert "brings it back" in run("status demo", status=1)

    run(create)
    assert sent(world) == {"model": "acme/8b", "max_num_seqs": 8}
    assert len(world.done_as_root("mkfs")) == 1 and len((world.vm / "etc/fstab").read_text().splitlines()) == 1
    assert "already a spot" in run(f"create demo --tpu {tpu}", status=2)
    again = [f"{kind} delete"] * (kind != "instances") + [f"{kind} create"]
    assert world.changes() == ["disks create", f"{kind} create", *again]


@pytest.mark.rotating
def test_a_decode_server_is_sent_its_handoff_key_and_its_prefill_servers_authority(world, run):
    (world.folder / "ca.pem").write_text("authority")
    flags = "--role decode --prefill-server 10.0.0.2:50051 --prefill-tls-ca ca.pem"
    output = run(f"{CREATE} {flags}", JAXSERVE_HANDOFF_KEY="sesame")
    assert "a handoff key" in output and "sesame" not in output
    assert (sent(world)["handoff_key"], sent(world, "prefill_tls_ca")) == (["sesame"], "authority")

    assert "needs --internal" in run("deploy demo --role prefill", status=2)
    run("deploy demo --role both", JAXSERVE_HANDOFF_KEY="sesame")
    assert sent(world).keys() == {"model"}


@pytest.mark.rotating
def test_a_deploy_keeps_what_it_does_not_name(world, run, monkeypatch):
    for name, text in ("c.pem", "certificate"), ("k.pem", "key"), ("serve.toml", "max-num-seqs = 8\nrevision = '07'"):
        (world.folder / name).write_text(text)
    flags = "--model acme/gated --config serve.toml --tls-cert c.pem --tls-key k.pem --no-prefix-caching --internal"
    run(f"{CREATE} {flags}", HF_TOKEN=TOKEN, JAXSERVE_API_KEY="a,b", JAXSERVE_DTYPE="float32")
    run("deploy demo --max-model-len 64", HF_TOKEN="hf_ofAColleagueWithNoAccess")
    assert (sent(world, "hf-token"), sent(world, "tls_key")) == (TOKEN, "key")
    options = load_options({"config": world.home / "current/settings/options.yaml"}, serving=True)
    assert (options.revision, options.max_num_seqs, options.max_model_len, options.dtype) == ("07", 8, 64, "auto")
    assert (options.host, options.api_key, options.prefix_caching) == ("0.0.0.0", ("a", "b"), False)

    # Another model needs more disk, and neither the old revision nor the token.
    run("deploy demo --model acme/32b --no-internal", HF_TOKEN=TOKEN)
    assert "--size=170GB" in call(world, "disks resize") and sent(world, "hf-token") == ""
    assert not {"revision", "host"} & sent(world).keys()

    run("deploy demo --reset --model acme/open")
    assert sent(world) == {"model": "acme/open"} and not (world.home / "current/settings/tls_key").exists()


@pytest.mark.rotating
def test_a_stopped_vm_is_started_and_delete_asks_first(world, run):
    run(CREATE)
    with world.cloud() as cloud:
        cloud["instances"]["demo"]["status"] = "TERMINATED"
    run(CREATE)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "choose another with --port" in run(f"tunnel demo --port {busy.getsockname()[1]}", status=2)
    assert "made without --bucket" in run(f"{CREATE} --bucket results", status=2)
    assert "would delete demo and demo-data" in run("delete demo", status=2)
    assert "kept, and billed" in run("delete demo --yes --keep-disk")
    with world.cloud() as cloud:
        cloud["failures"]["compute tpus queued-resources list"] = "reason: SERVICE_DISABLED"
    run("delete demo --yes")
    assert "no demo to delete" in run("delete demo --yes")
    assert world.changes()[2:] == ["instances start", "instances delete", "disks delete"]


@pytest.mark.rotating
def test_a_bucket_gets_both_a_role_and_a_scope(world, run):
    run(f"{CREATE} --bucket gs://results/")
    member = "--member=serviceAccount:1-compute@developer.gserviceaccount.com"
    assert {"gs://results", member, "--role=roles/storage.objectUser"} <= set(call(world, "add-iam-policy-binding"))
    assert "--scopes=default,storage-rw" in call(world, "instances create")


@pytest.mark.parametrize(("flag", "kind"), [("", "instances"), ("--queued", "queued-resources")])
def test_a_refusal_leaves_no_disk_and_names_the_other_way_to_rent(world, run, flag, kind):
    with world.cloud() as cloud:
        for command in "compute instances create", "compute tpus queued-resources create":
            cloud["failures"][command] = "RESOURCE_EXHAUSTED"
    output = run(f"{CREATE} {flag}", status=1)
    assert "RESOURCE_EXHAUSTED" in output and ("add --queued" in output) == (not flag)
    assert world.changes() == ["disks create", f"{kind} create", "disks delete"]


@pytest.mark.rotating
def test_a_queued_v6e_is_found_by_every_later_command_without_the_flag(world, run):
    run(f"{CREATE} --queued --http-port {free_ports(1)[0]}")
    assert {"--accelerator-type=v6e-4", "--runtime-version=v2-alpha-tpuv6e"} <= set(call(world, "resources create"))
    assert "--type=hyperdisk-balanced" in call(world, "disks create") and len(world.done_as_root("mkfs")) == 1
    assert "already a v6e-4 queued resource; give the --tpu, --spot and --queued" in run(CREATE, status=2)
    run("deploy demo --max-num-seqs 8")
    assert sent(world)["max_num_seqs"] == 8
    assert "a v6e-4 queued resource, ACTIVE" in run("status demo", status=1)  # this install starts no server
    run("delete demo --yes")
    assert world.changes() == ["disks create", "queued-resources create", "queued-resources delete", "disks delete"]
    assert not [line for line in world.calls() if line.startswith("compute ssh")]


def test_a_failed_look_up_is_not_taken_for_nothing_there(world, run):
    with world.cloud() as cloud:
        cloud["failures"]["compute tpus queued-resources list"] = "Reauthentication required"
    assert "Reauthentication required" in run("delete demo --yes", status=2)


def test_what_someone_else_made_is_neither_formatted_nor_deleted(world, run):
    with world.cloud() as cloud:
        cloud["disks"]["demo-data"] = {"name": "demo-data", "sizeGb": "10", "type": "diskTypes/hyperdisk-balanced"}
    assert "did not make" in run(CREATE, status=2)
    with world.cloud() as cloud:
        theirs = {"status": "RUNNING", "machineType": "ct6e-standard-4t", "networkInterfaces": [{"network": "n"}]}
        cloud["instances"]["demo"] = theirs | {"name": "demo"}
    assert "delete it with gcloud" in run("delete demo --yes", status=2)
    world.home.mkdir(parents=True)
    run("deploy demo --model acme/32b")
    assert world.changes() == [] and world.done_as_root("mkfs") == []


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        ({}, True),
        ({"allowed": [{"IPProtocol": "all"}]}, True),
        ({"allowed": [{"IPProtocol": "tcp", "ports": ["22"]}]}, False),
        ({"sourceRanges": ["10.128.0.0/9"]}, False),
        ({"targetTags": ["web"]}, False),
    ],
)
def test_internal_is_refused_where_the_firewall_would_make_it_public(world, run, change, refused):
    rule = {"name": "wide", "network": "networks/default", "sourceRanges": ["0.0.0.0/0"]}
    with world.cloud() as cloud:
        cloud["firewall-rules"]["wide"] = rule | {"allowed": [{"IPProtocol": "tcp", "ports": ["7000-9000"]}]} | change
    output = run(f"{CREATE} --internal --model acme/typo", status=2, JAXSERVE_API_KEY="sesame")
    assert ("rule wide would open port" if refused else "has no model") in output
