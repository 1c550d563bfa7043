"""What an operator sees of a known load."""

import json
from functools import partial

import pytest

from jaxserve import Client, InvalidArgument, SamplingParams
from tests import tiny
from tests.scripted import script
from tests.server.helpers import eventually, metric, scripted_server

pytestmark = pytest.mark.slow

SECRET = "a secret of exactly forty characters ..."
FORGED = 'x"\n12:00:00 ERROR forged \x1b[31m'


def test_metrics_and_json_logs_add_up(tiny_llama):
    options = {"max_num_seqs": 2, "num_pages": 10, "served_model_name": 'a "model"', "log_format": "json"}
    with scripted_server(tiny_llama, *tiny.flags(options)) as server, Client(server.address) as client:

        def value(name, **labels):
            return metric(server, f"jaxserve_{name}", **labels)

        def lines(message):
            return [line for line in map(json.loads, server.log.splitlines()) if line["message"] == message]

        for id in "first", FORGED:
            list(client.stream(SECRET, SamplingParams(max_tokens=5), request_id=id, cache_salt=script(delay=0.02)))
        with pytest.raises(InvalidArgument):
            client.generate(SECRET, SamplingParams(max_tokens=500))
        counts = {"prompt_tokens_total": 80, "cached_prompt_tokens_total": 32, "generated_tokens_total": 10}
        counts |= {"time_to_first_token_seconds_count": 2, "queue_time_seconds_count": 2, "ready": 1}
        counts |= {"inter_token_latency_seconds_count": 8, "request_duration_seconds_count": 2, "requests_total": 3}
        counts |= {"step_seconds_count": 10, "batch_fill_ratio_sum": 5, "engine_restarts_total": 0}
        assert {name: value(name) for name in counts} == counts
        assert value("computed_tokens_total") - value("padding_tokens_total") == 80 - 32 + 8
        assert value("requests_total", protocol="grpc", code="INVALID_ARGUMENT") == 1
        assert value("queue_time_seconds_sum") + 0.04 <= value("time_to_first_token_seconds_sum")

        _, second, refused = lines("Request")
        expected = {
            "request_id": FORGED,
            "code": "OK",
            "prompt_tokens": 40,
            "cached_tokens": 32,
            "completion_tokens": 5,
        }
        assert second.items() >= expected.items() and "max_tokens 500" in refused["error"]

        client.generate([[7] * 50, [8] * 50], SamplingParams(max_tokens=70), cache_salt=script(delay=0.002))
        assert value("preemptions_total") == client.stats().preemptions > 0
        stream = client.stream([9] * 33, SamplingParams(n=5), cache_salt=script(delay=0.1, hang=12))
        next(stream)
        stats = eventually(lambda: (now := client.stats()).running == 2 and now)
        router = partial(metric, server, model_name='a "model"')
        assert (router("vllm:num_requests_running"), router("vllm:num_requests_waiting")) == (2, 3)
        assert router("vllm:kv_cache_usage_perc") == value("pages", state="used") / 10 == stats.pages_used / 10
        assert metric(server, "vllm:cache_config_info", block_size="16", num_gpu_blocks="10") == 1
        eventually(lambda: [line for line in lines("Status") if (line["running"], line["waiting"]) == (2, 3)])
        assert "secret" not in server.log


def test_prompts_are_logged_on_request_and_stay_on_their_line(tiny_llama):
    with scripted_server(tiny_llama, "--log-requests", "prompts") as server, Client(server.address) as client:
        list(client.stream(FORGED, SamplingParams(max_tokens=1), request_id=FORGED))
        (line,) = eventually(lambda: [line for line in server.log.splitlines() if "forged" in line])
        assert f"request_id={json.dumps(FORGED)}" in line and f"prompt={json.dumps(FORGED)}" in line
