"""Joins the step loop to the devices. Run as a module, it is the server's engine process."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxserve.core.messages import Start
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.loop import Engine
from jaxserve.engine.process import run_engine


def claim_gpu_memory() -> None:
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        # JAX would keep to 75% of a GPU. The rest is for CUDA itself. This counts only if JAX has no devices yet.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = "0.95"


def build_engine(start: Start, devices: Sequence[Any] | None = None) -> Engine:
    claim_gpu_memory()
    from jaxserve.runtime.profiler import JaxProfiler
    from jaxserve.runtime.startup import start_runner

    profiler = JaxProfiler(folder) if (folder := start.options.profile_dir) else None
    grammars = Grammars(start)
    runner, ready = start_runner(start, devices)
    return Engine(runner, ready, start.options, profiler=profiler, keeper=runner, grammars=grammars)


def main() -> NoReturn:
    # Imported now, while the front reads the tokenizer, and not after its first message.
    import jax

    import jaxserve.runtime.startup  # noqa: F401
    from jaxserve.models.sharding import possible_splits

    def build(start: Start) -> Engine:
        # A CPU can stand in for several devices, which lets anyone try tensor parallelism.
        if start.options.tensor_parallel_size in possible_splits(start.spec):
            jax.config.update("jax_num_cpu_devices", start.options.tensor_parallel_size)
        return build_engine(start)

    run_engine(int(sys.argv[1]), build)


if __name__ == "__main__":
    main()
