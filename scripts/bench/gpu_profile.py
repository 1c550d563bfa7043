"""Finds where a step's device time goes, from a trace by JAX's profiler."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

SHOWN = 20


class Kernel(NamedTuple):
    """Its share of one step. XLA's kernels that differ only in a number count as one."""

    name: str
    seconds: float
    launches: float


def profile(run: Callable[[], object], steps: int) -> list[Kernel]:
    """The kernels of the `steps` that `run` makes and waits for, with the costliest first."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        (trace,) = Path(folder).rglob("*.xplane.pb")
        return add_up(jax.profiler.ProfileData.from_file(str(trace)).planes, steps)


def add_up(planes: Iterable[Any], steps: int) -> list[Kernel]:
    nanoseconds, launches = Counter[str](), Counter[str]()
    for event in _launches(planes):
        name = re.sub(r"([_.]+\d+)+$", "", event.name)
        nanoseconds[name] += event.duration_ns
        launches[name] += 1
    if not launches:
        raise RuntimeError("the trace has no kernel; on a GPU the profiler needs CUPTI")
    return [Kernel(name, spent / 1e9 / steps, launches[name] / steps) for name, spent in nanoseconds.most_common()]


def _launches(planes: Iterable[Any]) -> Iterator[Any]:
    """A GPU has a line for each stream. A CPU's operations lie among the host's other events."""
    for plane in planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from line.events
            elif plane.name == "/host:CPU" and line.name.startswith("tf_XLA") and jax.default_backend() == "cpu":
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))


def table(kernels: list[Kernel]) -> str:
    def total(name: str, some: list[Kernel]) -> Kernel:
        return Kernel(name, sum(kernel.seconds for kernel in some), sum(kernel.launches for kernel in some))

    rest = [total("the others", kernels[SHOWN:])] if kernels[SHOWN:] else []
    rows = *kernels[:SHOWN], *rest, total("in all", kernels)
    return "\n".join(f"{seconds * 1e3:12.3f} ms {count:6.0f} x {name[:90]}" for name, seconds, count in rows)
