"""Joins the step loop to the devices. Run as a module, it is the server's engine process."""

import os
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from jaxserve.config.cluster import Hosts
from jaxserve.core.messages import Ready, Start
from jaxserve.distributed import link, mirror
from jaxserve.engine.grammar_masks import GrammarMasks
from jaxserve.engine.loop import Engine
from jaxserve.engine.process import Follower, run_engine
from jaxserve.utils.version import VERSION

MOST_CPU_DEVICES = 64


def claim_gpu_memory() -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        # JAX would keep to 75% of a GPU. The rest is for CUDA itself. This counts only if JAX has no devices yet.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"


def build_engine(start: Start, devices: Sequence[Any] | None = None) -> Engine:
    claim_gpu_memory()
    import jax

    from jaxserve.runtime.startup.start import start_runner

    with jax.set_mesh(None):  # a trainer in this process may have set its own
        return _engine(start, GrammarMasks(start), *start_runner(start, devices))


def _engine(start: Start, grammars: GrammarMasks, runner: mirror.Runner, ready: Ready) -> Engine:
    from jaxserve.runtime.profiler import JaxProfiler

    folder = start.options.profile_dir
    profiler = JaxProfiler(f"{folder}/replica-{start.replica}" if start.replica else folder) if folder else None
    return Engine(runner, ready, start.options, profiler=profiler, weight_manager=runner, grammars=grammars)


def _build_in_a_group(start: Start, hosts: Hosts) -> Engine | Follower:
    """Links the hosts before any weights load, so that a host which fails to start ends the others at once."""
    from jaxserve.runtime.devices import check_alike, gather, join, shared_options
    from jaxserve.runtime.startup.start import start_runner

    join(hosts)
    check_alike({"jaxserve's version": VERSION, "the vocabulary": start.vocab_size} | shared_options(start.options))
    if hosts.index:
        orders = link.join_leader(hosts, gather)
        runner, ready = start_runner(start)
        return Follower(replace(ready, hosts=hosts.count, follows=True), partial(mirror.follow, runner, orders))
    send = link.accept_followers(hosts, gather)
    runner, ready = start_runner(start)
    return _engine(start, GrammarMasks(start), mirror.Leader(runner, send), replace(ready, hosts=hosts.count))


def main() -> NoReturn:
    # Imported now, while the front reads the tokenizer, and not after its first message.
    import jax

    import jaxserve.runtime.startup.start  # noqa: F401
    from jaxserve.runtime.devices import confine, find_hosts

    def build(start: Start) -> Engine | Follower:
        options = start.options
        hosts = find_hosts(options)
        claim_gpu_memory()
        if options.data_parallel_size > 1:
            confine(start.replica, options.data_parallel_size)
        # A CPU can stand in for several devices, which lets anyone try a split.
        own = -(-options.devices // (hosts.count if hosts else 1))
        jax.config.update("jax_num_cpu_devices", min(own, MOST_CPU_DEVICES))
        return _build_in_a_group(start, hosts) if hosts else build_engine(start)

    run_engine(int(sys.argv[1]), build)


if __name__ == "__main__":
    main()
