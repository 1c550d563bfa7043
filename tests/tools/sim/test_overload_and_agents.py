"""Tenants, deadlines and conversations, through `jaxserve simulate`."""

import pytest

from jaxserve.cli import main
from tests.tools.sim.helpers import PUBLISHED, simulate

TRAFFIC = "--max-num-seqs 8 --input-len 200 --output-len uniform:4:12"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusing", "limit"),
    [("--target-ttft-ms 300", "ttft:300"), ("--timeout 0.4", "e2el:400")],
    ids=["ttft", "deadline"],
)
def test_goodput_holds_at_twice_the_capacity_and_nothing_is_refused_at_half(tmp_path, refusing, limit):
    (flood,) = simulate(tmp_path, f"{TRAFFIC} --num-prompts 200")
    capacity = flood["request_throughput"]
    load = f"{TRAFFIC} --num-prompts 600 --goodput {limit} --request-rate {2 * capacity}"
    light, heavy = simulate(tmp_path, f"{load} {capacity / 2} {refusing}")
    (unguarded,) = simulate(tmp_path, load)
    assert light["failed"] == 0
    assert heavy["request_goodput"] > 0.9 * capacity > 3 * unguarded["request_goodput"]


@pytest.mark.parametrize("fleet", ["", "--data-parallel-size 2", "--split 1:1"])
def test_a_request_ends_at_its_deadline_and_frees_its_engine(tmp_path, fleet):
    (run,) = simulate(tmp_path, f"--num-prompts 6 --input-len 600 --output-len 3000 --timeout 0.1 {fleet}")
    assert run["failures"] == {"DEADLINE_EXCEEDED": 6} and run["duration"] < 3


def test_tenants_get_tokens_by_their_weights(tmp_path, capsys):
    (run,) = simulate(tmp_path, f"{TRAFFIC} --num-prompts 200 --num-tenants 2 --tenant-weight 2=3")
    light, heavy = (tenant["computed_token_throughput"] for tenant in run["tenants"].values())
    assert heavy / light == pytest.approx(1.5, rel=0.1)  # it has three quarters until it is done
    assert "Tenant 2: tokens computed/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tenant-weight 2=3", "the load's tenants"),
        ("--pause-ms 5", "need --turns"),
        ("--turns 0", "--turns cannot be"),
        ("--turns 10000000", "do not fit the context"),
    ],
)
def test_a_mistaken_load_is_refused_by_name(capsys, flags, cause):
    assert main(f"simulate {PUBLISHED} {flags}".split()) == 2
    assert cause in capsys.readouterr().err
