"""One server in two processes, each with a CPU device."""

import os
import signal
from contextlib import ExitStack, closing
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxserve import Client, Error, InvalidArgument, SamplingParams
from jaxserve.config.cluster import Hosts, check_cluster
from jaxserve.config.options import Options
from jaxserve.core.outputs import collect, join
from jaxserve.runtime import devices, jax_internals
from tests import tiny
from tests.distributed.groups import begin_hosts, hosts
from tests.server.helpers import health, http

FLAGS = tiny.flags(tiny.OPTIONS | {"max_num_seqs": 1})
LONG = SamplingParams(max_tokens=120, ignore_eos=True, n=128)
PROMISED_SECONDS = 30


def scores(client):
    (output,) = client.generate([tiny.PROMPT], SamplingParams(max_tokens=2, prompt_logprobs=0, regex="a+"))
    return [entry.logprob for entry in output.prompt_logprobs[1:]]


def check_a_paused_sample_goes_on_with_the_new_weights(client, path):
    with closing(client.stream([5], replace(LONG, logprobs=0))) as stream:
        chunks = [next(stream)]
        version = client.update_weights(path, pause=True)
        while not (chunks[-1].finish_reason and chunks[-1].weights_version == version):
            chunks.append(next(stream))
    sample = join([chunk for chunk in chunks if chunk.index == chunks[-1].index])
    (scored,) = client.generate([[5, *sample.token_ids]], SamplingParams(max_tokens=1, prompt_logprobs=0))
    found, wanted = ([one.logprob for one in entries] for entries in (sample.logprobs, scored.prompt_logprobs[1:]))
    assert np.isclose(found, wanted, atol=2e-3, rtol=0)[sample.token_versions.index(version) :].all()


@pytest.mark.slow
def test_two_hosts_serve_as_one_take_new_weights_and_drain_together(tiny_llama, tmp_path):
    tiny.write_variant(tmp_path / "new", "tied_with_a_copy")
    (tmp_path / "new/config.json").unlink()
    tiny.write_variant(tmp_path / "other", "gpt2").joinpath("config.json").unlink()
    with (
        hosts(tiny_llama, *FLAGS, "--allow-weight-updates", tmp_path) as (leader, follower),
        Client(leader.address) as client,
    ):
        np.testing.assert_allclose(scores(client), tiny.expected_logprobs("untied"), atol=2e-3, rtol=0)
        assert client.info().devices == 2 and client.stats().compilations_after_warmup == 0
        with http(follower) as web:
            assert health(follower) == ("NOT_SERVING", 503) and web.get("/live").status_code == 200
        with Client(follower.address) as misled, pytest.raises(Error, match="send requests to host 0"):
            misled.generate("a")

        with pytest.raises(InvalidArgument, match="have no tensor"):
            client.update_weights("other")
        check_a_paused_sample_goes_on_with_the_new_weights(client, "new")
        np.testing.assert_allclose(scores(client), tiny.expected_logprobs("tied_with_a_copy"), atol=2e-3, rtol=0)

        stream = client.stream("a", SamplingParams(max_tokens=120, ignore_eos=True, n=2))
        chunks = [next(stream)]
        for server in follower, leader:
            server.process.terminate()
        assert [len(sample.token_ids) for sample in collect([*chunks, *stream]).samples] == [120, 120]
        assert [server.process.wait(60) for server in (leader, follower)] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "blow"),
    [
        (1, signal.SIGKILL),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.thorough),
        pytest.param(1, signal.SIGSTOP, marks=pytest.mark.thorough),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.thorough),
    ],
)
def test_a_lost_host_ends_the_streams_and_the_other_host(tiny_llama, victim, blow):
    with hosts(tiny_llama, *FLAGS) as servers, Client(servers[0].address) as client:
        next(stream := client.stream("a", LONG))
        for process in servers[victim].engine, servers[victim].process:
            os.kill(process.pid, blow)
        assert servers[1 - victim].process.wait(PROMISED_SECONDS) == 1
        assert "can start again" in servers[1 - victim].log.splitlines()[-1]
        servers[victim].process.kill()
        with pytest.raises(Error) as caught:
            list(stream)
        assert caught.value.code == "UNAVAILABLE"


@pytest.mark.slow
def test_hosts_with_other_options_all_stop_and_name_the_option(tiny_llama):
    with ExitStack() as stack:
        for server in begin_hosts(stack, tiny_llama, *FLAGS, of_follower=("--kv-cache-dtype", "int8")):
            assert server.process.wait(120) == 2
            assert "the hosts differ in --kv-cache-dtype: one has auto and another int8" in server.log
            assert "could not be compared" not in server.log


def test_hosts_with_another_version_of_jax_stop_and_name_it(monkeypatch):
    monkeypatch.setattr(jax_internals, "exchange", lambda name, own, *_: [own, own, "0.1"])
    with pytest.raises(InvalidArgument, match=f"JAX's version: one has {jax.__version__} and another 0.1"):
        devices._check_jax_versions(Hosts("127.0.0.1:1", 3, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinator": "a:1", "num_hosts": 2}, "give all three"),
        ({"coordinator": "a:1", "num_hosts": 2, "host_index": 2}, "below --num-hosts 2"),
        ({"coordinator": "a", "num_hosts": 2, "host_index": 0}, "--coordinator must be HOST:PORT"),
        ({"coordinator": "a:1", "num_hosts": 2, "host_index": 0, "data_parallel_size": 2}, "behind a proxy"),
        ({"role": "decode", "handoff_key": ("k",)}, "at least one --prefill-server"),
        ({"role": "decode", "handoff_key": ("k",), "prefill_server": ("http://a:1",)}, "must be HOST:PORT"),
        ({"prefill_server": ("a:1",)}, "are for --role decode"),
        ({"role": "prefill"}, "needs a --handoff-key"),
        ({"role": "prefill", "handoff_key": ("k",), "swap_space": 0}, "--swap-space above 0"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InvalidArgument, match=message):
        check_cluster(Options(**options))


def test_a_slice_needs_no_flags(monkeypatch):
    """GKE describes a slice in variables, so nothing is looked up."""
    monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.running_in_cloud_tpu_vm", True)
    monkeypatch.setattr("jax._src.clusters.cloud_tpu_cluster.get_metadata", lambda key: pytest.fail(key))
    monkeypatch.setattr(devices, "_may_use_tpus", lambda: True)
    variables = {"TPU_WORKER_HOSTNAMES": "localhost,b,c,d", "TPU_WORKER_ID": "2", "MEGASCALE_COORDINATOR_ADDRESS": ""}
    for name, value in (variables | {"MEGASCALE_NUM_SLICES": "", "MEGASCALE_SLICE_ID": ""}).items():
        monkeypatch.setenv(name, value)
    assert devices.find_hosts(Options()) == Hosts("localhost:8482", 4, 2)
    assert devices.find_hosts(Options(num_hosts=1)) is None
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    monkeypatch.delenv("MEGASCALE_NUM_SLICES")
    assert devices.find_hosts(Options()) is None


def test_hosts_that_meet_on_loopback_listen_only_there():
    addresses = "127.0.0.1:1", "localhost:1", "[::1]:1", "10.0.0.2:1", "leader:1"
    assert [Hosts(one, 2, 0).bind_host for one in addresses] == ["127.0.0.1", "127.0.0.1", "::1", "", ""]
