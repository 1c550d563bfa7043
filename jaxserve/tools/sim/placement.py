"""The ways to share some chips among replicas and among prefill and decode servers, and the commands for each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jaxserve.config.options import Options
from jaxserve.config.parallel import divisors
from jaxserve.tools.serve_command import spell_serve

TPU_REPLICA_CHIPS = 1, 2, 4  # that libtpu lends to one of a host's processes
TPU_HOST_CHIPS = 1, 4, 8
PREFILL_PORT, PREFILL_HTTP_PORT = 50061, 8001
_MODELLED = "max_waiting", "target_ttft_ms"  # the server's options that a simulation obeys


class Placement(NamedTuple):
    chips: int = 1  # of each engine
    decodes: int = 1  # engines, which compute their own prompts if there are no others
    prefills: int = 0


def list_placements(chips: int, platform: str) -> Iterator[Placement]:
    """Yields those that use every chip and that `serve` can start, widest engines first."""
    for each in reversed(divisors(chips)):
        engines = chips // each
        if platform == "tpu" and engines > 1 and each not in TPU_REPLICA_CHIPS:
            continue
        for prefills in range(engines):
            hosts = {each * prefills, each * (engines - prefills)}
            # Two servers can share a host's GPUs, but each needs a TPU host of its own.
            if not prefills or platform != "tpu" or hosts <= set(TPU_HOST_CHIPS):
                yield Placement(each, engines - prefills, prefills)


def spell_servers(options: Options, placement: Placement, platform: str) -> list[str]:
    """Returns the lines of shell that start the servers. `options` has the size of an engine."""
    decode = spell_serve(replace(options, data_parallel_size=placement.decodes), _MODELLED)
    if not placement.prefills:
        return [decode]
    prefill = spell_serve(replace(options, data_parallel_size=placement.prefills))
    prefill += f" --role prefill --port {PREFILL_PORT} --http-port {PREFILL_HTTP_PORT}"
    decode += " --role decode --prefill-server"
    first = placement.prefills * placement.chips
    total = first + placement.decodes * placement.chips
    if platform == "tpu":
        return [
            "# On both hosts, set JAXSERVE_HANDOFF_KEY to one secret, and PREFILL_HOST to the first host's address.",
            f'{prefill} --host "$PREFILL_HOST"    # on a host with {first} of the chips',
            f'{decode} "$PREFILL_HOST:{PREFILL_PORT}"    # on a host with {total - first}',
        ]
    gpus = list(map(str, range(total)))
    return [
        "export JAXSERVE_HANDOFF_KEY=$(openssl rand -hex 24)",
        f"CUDA_VISIBLE_DEVICES={','.join(gpus[:first])} {prefill} &",
        f"CUDA_VISIBLE_DEVICES={','.join(gpus[first:])} {decode} localhost:{PREFILL_PORT}",
    ]
