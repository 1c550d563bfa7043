"""Several engines behind one front."""

import asyncio
import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from jaxserve import Client, Error, InvalidArgument, SamplingParams
from jaxserve.core.messages import EngineOutputs, RequestSpec, Stats, Update, Weights
from jaxserve.core.outputs import collect
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.router import Router
from jaxserve.runtime import devices
from tests import tiny
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, health, metric, scripted_server

SHAPES = Shapes(context=256, slots=16, max_num_batched_tokens=8, page_size=4, pages=64)
TWO = "--data-parallel-size", 2


def spec(prompt, salt=""):
    return RequestSpec(0, prompt, 256, salt=salt)


def test_a_prompt_goes_where_its_start_went_unless_that_engine_is_much_busier_or_full():
    affinity, idle = Affinity(SHAPES), dict.fromkeys("abc", 0)
    assert [affinity.choose(spec([first] * 40), idle) for first in range(3)] == ["a", "b", "c"]
    again = spec([1] * 20 + [7] * 20)
    assert affinity.choose(again, idle | {"b": 4}) == "b"
    assert affinity.choose(spec(again.prompt, "another tenant"), idle | {"b": 1}) != "b"
    assert affinity.choose(spec([2] * 40), {"a": 3, "b": 0, "c": 5}) == "b"
    assert affinity.choose(spec([0] * 40), {"a": 16, "b": 15, "c": 16}) == "b"


def test_a_prompt_is_not_drawn_to_pages_that_another_adapter_made():
    affinity, prompt = Affinity(SHAPES), [1] * 40
    choices = [affinity.choose(RequestSpec(0, prompt, 256, adapter=name), dict.fromkeys("ab", 0)) for name in "xyxy"]
    assert choices == ["a", "b", "a", "b"]


def test_a_shared_header_draws_no_load_and_what_a_pool_has_lost_is_forgotten():
    affinity, generator, idle = Affinity(SHAPES), random.Random(0), dict.fromkeys("ab", 0)
    prompts = [[9] * 4 + generator.choices(range(9), k=60) for _ in range(20)]
    assert Counter(affinity.choose(spec(prompt), idle) for prompt in prompts) == {"a": 10, "b": 10}
    assert affinity.choose(spec(prompts[-1]), idle | {"b": 1}) == "b"
    assert affinity.choose(spec(prompts[1]), idle | {"b": 1}) == "a"


def test_each_replica_gets_its_own_chips():
    first, second = (devices.tpu_variables(list("01234567"), replica, 4) for replica in (0, 3))
    assert [one["TPU_VISIBLE_CHIPS"] for one in (first, second)] == ["0,1", "6,7"]
    assert first["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,2,1" and first["TPU_PROCESS_PORT"] != second["TPU_PROCESS_PORT"]
    with pytest.raises(InvalidArgument, match="3 cannot share 4 GPUs; use one of 1, 2, 4"):
        devices.share(list("0123"), 0, 3, "GPUs")


@pytest.mark.parametrize(("device", "functions"), [("0x006f", 1), ("0x0076", 2)], ids=["v6e", "tpu7x"])
def test_a_host_s_four_chips_are_shared_whole_however_many_pci_functions_each_has(
    device, functions, tmp_path, monkeypatch
):
    bus = {f"0000:00:0{4 + chip}.{function}": ("0x1ae0", device) for chip in range(4) for function in range(functions)}
    bus |= {"0000:00:02.0": ("0x1ae0", "0x0042"), "0000:00:03.0": ("0x8086", device)}  # Google's NIC, and no TPU
    for address, ids in bus.items():
        (tmp_path / address).mkdir()
        for name, value in zip(("vendor", "device"), ids, strict=True):
            (tmp_path / address / name).write_text(f"{value}\n")
    variables = {}
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(devices, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(devices, "jax", SimpleNamespace(config=SimpleNamespace(jax_platforms="tpu,cpu")))
    with pytest.raises(InvalidArgument, match="8 cannot share 4 TPU chips; use one of 1, 2, 4"):
        devices.confine(0, 8)
    devices.confine(1, 2)
    assert (variables["TPU_VISIBLE_CHIPS"], variables["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("2,3", "1,2,1")


@pytest.mark.slow
def test_streams_of_a_lost_replica_go_on_at_the_other_and_it_comes_back(tiny_llama, tmp_path):
    tiny.write_model(tmp_path / "new")
    flags = *TWO, "--max-num-seqs", 4, "--allow-weight-updates", tmp_path
    with scripted_server(tiny_llama, *flags) as server, Client(server.address) as client:
        for _ in "cold", "warm":
            outputs = [client.generate([[first] * 33], SamplingParams(max_tokens=1))[0] for first in range(3)]
        assert [output.usage.cached_tokens for output in outputs] == [32] * 3
        assert (client.info().devices, client.stats().pages_total, metric(server, "jaxserve_slots")) == (2, 8192, 8)

        front = psutil.Process(server.process.pid)
        params, engines = SamplingParams(max_tokens=60), front.children()
        streams = [client.stream([first], params, cache_salt=script(delay=0.01)) for first in range(4)]
        begun = [next(stream) for stream in streams]
        engines[0].kill()
        (successor,) = eventually(lambda: set(front.children()) - set(engines))
        successor.suspend()
        for chunk, stream in zip(begun, streams, strict=True):
            assert collect([chunk, *stream]).token_ids == list(map(usual_token, range(60)))
        assert health(server) == ("SERVING", 200) and metric(server, "jaxserve_replicas_up") == 1
        with pytest.raises(Error, match="an engine is restarting"):
            client.update_weights("new")
        successor.resume()
        eventually(lambda: metric(server, "jaxserve_replicas_up") == 2)
        assert client.stats().pages_cached
        client.update_weights("new")
        assert client.stats().pages_cached == 0 and server.log.count("SERVING") == 1


@pytest.mark.slow
def test_a_request_that_kills_replicas_is_still_blamed_at_the_third_death(tiny_llama):
    with scripted_server(tiny_llama, *TWO) as server, Client(server.address) as client:
        innocent = client.stream("a", SamplingParams(max_tokens=100), cache_salt=script(delay=0.01))
        chunks = [next(innocent)]
        with pytest.raises(Error, match="died three times"):
            client.generate("b", SamplingParams(max_tokens=20), cache_salt=script(crash=10))
        assert collect([*chunks, *innocent]).token_ids == list(map(usual_token, range(100)))
        assert metric(server, "jaxserve_engine_restarts_total") == 3


@pytest.mark.slow
def test_giving_up_on_a_replica_lets_the_streams_end_first(tiny_llama):
    with scripted_server(tiny_llama, *TWO, "--max-restarts", 0) as server, Client(server.address) as client:
        streams = [client.stream([id], SamplingParams(max_tokens=50), cache_salt=script(delay=0.01)) for id in (1, 2)]
        begun = [next(stream) for stream in streams]
        psutil.Process(server.process.pid).children()[0].kill()
        assert [len(collect([one, *rest]).token_ids) for one, rest in zip(begun, streams, strict=True)] == [50, 50]
        assert server.process.wait(30) == 1


def test_a_replica_that_fails_an_update_which_another_made_is_started_again():
    async def update(*answers):
        router, killed = Router(2, SHAPES), []
        for replica in router.replicas:
            router.attach(replica, SimpleNamespace(send=id, kill=partial(killed.append, replica.index)))
        asked = asyncio.create_task(router.control(Update(Weights())))
        await asyncio.sleep(0)
        for replica, answer in zip(router.replicas, answers, strict=True):
            router.receive(replica, EngineOutputs([], Stats(), control_replies=[answer]))
        return await asked, killed

    assert [asyncio.run(update(first, "unreadable")) for first in ("", "unreadable")] == [("", [1]), ("unreadable", [])]
