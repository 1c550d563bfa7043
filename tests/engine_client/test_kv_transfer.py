"""Prefill and decode servers."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import trustme

from jaxserve import Client, Error, SamplingParams
from jaxserve.rpc.connection import Connection
from jaxserve.v1 import handoff_pb2 as pb
from jaxserve.v1.handoff_pb2_grpc import HandoffServiceStub
from tests import families, scripted, tiny
from tests.distributed.groups import KEY, prefill_flags, split_servers
from tests.marks import in_ci
from tests.scripted import script, usual_token
from tests.server.helpers import eventually, metric, scripted_server

pytestmark = pytest.mark.slow

TWO = SamplingParams(max_tokens=2)


def outcomes(server):
    names = "done", "unneeded", "no_room", "refused", "failed"
    return {name: count for name in names if (count := metric(server, "jaxserve_handoffs_total", outcome=name))}


def scripted_pair(model, decode=(), *prefills):
    common = model, "--load-format", "dummy"
    return split_servers((*common, *decode), *((*common, *own) for own in prefills or [()]), engine=scripted.__file__)


def ask(client, first, **settings):
    (output,) = client.generate([[first] * 40], TWO, **settings)
    assert output.token_ids == [usual_token(0), usual_token(1)]


@pytest.mark.parametrize("family", in_ci(["qwen3_5", "kimi_linear", "gpt_oss"], 0))
def test_kv_and_recurrent_state_from_a_context_parallel_server_give_transformers_tokens(family):
    options = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 7, "page_size": 4, "num_pages": 96}
    common = families.FOLDER / family, *tiny.flags(options), "--swap-space", 0.01
    params = SamplingParams(max_tokens=families.OUTPUT, temperature=0, ignore_eos=True, logprobs=0)
    with (
        split_servers(common, (*common, "--context-parallel-size", 2)) as (decode, prefill),
        Client(decode.address) as client,
    ):
        for output, expected in zip(client.generate(families.PROMPTS, params), families.expected(family), strict=True):
            assert output.token_ids == expected["tokens"] and output.usage.cached_tokens == 0
            np.testing.assert_allclose([one.logprob for one in output.logprobs], expected["logprobs"], atol=2e-3)
        assert outcomes(decode) == {"done": 3} and client.stats().steps == 3 * families.OUTPUT
        assert [metric(one, "jaxserve_compilations_after_warmup_total") for one in (decode, prefill)] == [0, 0]
        eventually(lambda: not sum(metric(one, "jaxserve_pages", state="host") for one in (decode, prefill)))


def test_with_a_draft_head_a_prefill_s_last_page_is_made_with_the_prompt_s_own_last_token():
    """Its key ends with the token that was sampled, so a longer prompt finds it only if that was the right one."""
    mtp = "--speculative", "mtp"
    with (
        scripted_pair(families.FOLDER / "glm4_moe", mtp, mtp) as (decode, prefill),
        Client(decode.address) as client,
    ):
        for length in 33, 80:
            client.generate([[9] * length], TWO)
        assert outcomes(decode) == {"done": 2}
        eventually(lambda: metric(prefill, "jaxserve_cached_prompt_tokens_total") == 32)


def test_prompts_are_shared_among_prefill_servers_and_losing_them_fails_no_request(tiny_llama):
    with (
        scripted_pair(tiny_llama, ("--handoff-seconds", 3), (), ()) as (decode, one, other),
        Client(decode.address) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        for first in range(4):
            ask(client, first)
        client.generate([[1] * 40, [9] * 5], TWO)  # the first is in its own cache, and the second is short
        assert [metric(server, "jaxserve_requests_total", protocol="handoff") for server in (one, other)] == [2, 2]
        assert outcomes(decode) == {"done": 4, "unneeded": 2}

        one.engine.suspend()
        pending = thread.submit(ask, client, 10)
        eventually(lambda: metric(one, "jaxserve_requests_waiting"))
        one.process.kill()
        pending.result()
        assert outcomes(decode)["done"] == 5

        other.engine.suspend()
        ask(client, 11)
        other.engine.resume()
        assert outcomes(decode)["failed"] == 1 and "DEADLINE_EXCEEDED" in decode.log
        eventually(
            lambda: not metric(other, "jaxserve_pages", state="host") + metric(other, "jaxserve_requests_waiting")
        )


def test_two_decode_servers_share_a_prefill_server_and_its_prefix_cache(tiny_llama):
    with (
        scripted_pair(tiny_llama) as (decode, prefill),
        scripted_server(tiny_llama, *prefill_flags(prefill)) as second,
        Client(decode.address) as one,
        Client(second.address) as other,
        ThreadPoolExecutor(8) as threads,
    ):
        list(threads.map(ask, [one, other] * 4, range(8)))
        assert metric(prefill, "jaxserve_cached_prompt_tokens_total") == 0
        ask(other, 0)
        assert [outcomes(decode), outcomes(second)] == [{"done": 4}, {"done": 5}]
        assert metric(prefill, "jaxserve_cached_prompt_tokens_total") > 0


def test_a_prompt_that_kills_a_prefill_engine_is_sent_to_no_other_and_a_cancel_frees_both_ends(tiny_llama):
    with scripted_pair(tiny_llama, (), (), ()) as (decode, *prefills), Client(decode.address) as client:
        with Client(decode.address, timeout=1) as impatient, pytest.raises(Error):
            impatient.generate([[3] * 40], TWO, cache_salt=script(delay=2))
        eventually(lambda: not sum(metric(server, "jaxserve_pages", state="host") for server in (decode, *prefills)))
        killer = script(crash=0, only_with_prompt=39)
        ask(client, 1, cache_salt=killer)
        assert sum(metric(server, "jaxserve_engine_restarts_total") for server in prefills) == 1
        assert outcomes(decode) == {"failed": 1} and "the engine lost this handoff" in decode.log


def test_an_update_that_pauses_waits_for_a_handoff_and_not_for_its_request(tiny_llama, tmp_path):
    tiny.write_model(tmp_path / "new")
    (delay := tmp_path / "delay").write_text("0.3")  # the request outlasts the update, and is then let go

    def holds_requests_back():
        with Client(decode.address, timeout=0.5) as impatient:
            try:
                impatient.generate([[1]], TWO)
            except Error as error:
                return error.code == "DEADLINE_EXCEEDED"

    with (
        ThreadPoolExecutor(2) as threads,
        scripted_pair(tiny_llama, ("--allow-weight-updates", tmp_path, "--handoff-seconds", 300)) as (decode, prefill),
        Client(decode.address, timeout=300) as client,
    ):
        prefill.engine.suspend()
        params = SamplingParams(max_tokens=80)
        answer = threads.submit(client.generate, [[1] * 40], params, cache_salt=script(delay=str(delay)))
        eventually(lambda: metric(prefill, "jaxserve_requests_waiting"))
        update = threads.submit(client.update_weights, "new", pause=True)
        eventually(lambda: update.done() or holds_requests_back())
        assert not update.done()
        prefill.engine.resume()
        assert update.result() == 1
        delay.write_text("0")
        (output,) = answer.result()
        assert output.token_ids == list(map(usual_token, range(80)))
        assert (output.token_versions[0], output.token_versions[-1]) == (0, 1)
        assert outcomes(decode)["done"] == 1 and not metric(decode, "jaxserve_engine_restarts_total")


def test_the_watchdog_sees_a_decode_engine_that_froze_before_a_handoff(tiny_llama):
    with scripted_pair(tiny_llama, ("--watchdog-seconds", 2)) as (decode, _), Client(decode.address) as client:
        decode.engine.suspend()
        ask(client, 1)
        assert "no step in 2 s" in decode.log


def test_other_weights_a_wrong_key_and_too_little_room_each_mean_a_local_prefill(tiny_llama):
    with (
        scripted_server(tiny_llama, "--role", "prefill", "--handoff-key", "another") as stranger,
        scripted_pair(tiny_llama, ("--swap-space", 0.003, "--prefill-server", stranger.address), ("--seed", 1)) as pair,
        Client(pair[0].address) as client,
    ):
        ask(client, 1)
        client.generate([[2] * 100], TWO)
        assert outcomes(pair[0]) == {"refused": 1, "no_room": 1}
        assert "differ in weights: the prefill server has 1, and the decode server None" in pair[0].log
        assert "check --handoff-key" in pair[0].log and KEY[1] not in pair[0].log


def test_only_a_handoff_key_opens_the_service_and_an_unread_handoff_expires(tiny_llama):
    flags = "--role", "prefill", *KEY, "--api-key", "client", "--handoff-seconds", 2
    with scripted_server(tiny_llama, *flags) as server, grpc.insecure_channel(server.address) as channel:

        def call(key, ids=(1,) * 128, **more):
            request = pb.PrefillRequest(token_ids=ids, identity={"weights": "None"}, **more)
            return HandoffServiceStub(channel).Prefill(request, metadata=Connection("", key).metadata)

        def status(*arguments, **more):
            with pytest.raises(grpc.RpcError) as caught:
                list(call(*arguments, **more))
            return caught.value.code().name

        assert [status(None), status("client")] == ["UNAUTHENTICATED"] * 2
        assert {status(KEY[1], ids) for ids in ([], [1], [tiny.VOCAB] * 9)} == {"INVALID_ARGUMENT"}
        assert status(KEY[1], [1] * 129) == "RESOURCE_EXHAUSTED"
        assert [len(reply.piece) for reply in call(KEY[1], first_page=5)] == [scripted.PIECE_BYTES] * 3
        with Client(server.address, api_key=KEY[1]) as client, pytest.raises(Error, match="key is missing or wrong"):
            client.info()
        server.engine.suspend()
        assert status(KEY[1]) == "DEADLINE_EXCEEDED"
        server.engine.resume()
        eventually(lambda: not metric(server, "jaxserve_pages", state="host"))


def test_handoffs_go_over_mutual_tls(tiny_llama, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    own = "--tls-cert", pem, "--tls-key", pem
    with (
        scripted_pair(tiny_llama, (*own, "--prefill-tls-ca", ca), (*own, "--tls-client-ca", ca)) as (decode, prefill),
        Client(decode.address, tls_ca=str(ca)) as client,
    ):
        ask(client, 1)
        eventually(lambda: 'protocol="handoff" code="OK"' in prefill.log)
