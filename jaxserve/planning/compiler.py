"""Puts the step through the TPU compiler, for devices that are only described."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import jax
from jax.experimental import topologies

from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.shapes import bucket_for
from jaxserve.planning.fit import Fit
from jaxserve.planning.slices import Slice
from jaxserve.runtime.blocks import cut_blocks
from jaxserve.runtime.programs import Key

# With these, libtpu asks no metadata server, and leaves any real chip and its lock alone.
NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


@dataclass(frozen=True)
class Compiled:
    attention: str
    temporary: int  # bytes on each device, of the program that needs most
    collectives: dict[str, dict[str, int]]  # of a full step of decodes, and of prompt tokens


def described_devices(target: Slice) -> Sequence[jax.Device]:
    if find_spec("libtpu") is None:
        raise InvalidArgument(
            'the TPU compiler is missing: install jaxserve with its [tpu] extra, as in `pip install ".[tpu]"`, which '
            "needs x86 Linux; or use --no-compile for an estimate from shapes alone"
        )
    os.environ.update(NO_TPU)
    try:
        return list(topologies.get_topology_desc(target.topology, "tpu").devices)[: target.devices]
    except Exception as error:
        raise Error(f"the TPU compiler cannot describe {target.topology}: {brief(error)}") from error


def compile_step(fit: Fit, devices: Sequence[jax.Device]) -> Compiled:
    """One layer of each kind stands for all of that kind, since a whole model takes minutes."""
    programs, shapes = fit.programs(devices)[0], fit.shapes
    programs.blocks = cut_blocks(programs.blueprint.spec, programs.blueprint.layout, 1)
    ends = Key("sample", shapes.picks)
    steps = {
        name: [Key("begin", tokens), *(Key("layers", tokens, block.variant) for block in programs.blocks), ends]
        for name, tokens in (("decode", bucket_for(shapes.rows, shapes.token_buckets)), ("prefill", shapes.budget))
    }
    try:
        compiled = programs.compile_afresh(sorted({key for keys in steps.values() for key in keys}))
    except Exception as error:  # Pallas and XLA have no common base for theirs
        raise Error(f"the compiler refused the step: {brief(error, 400)}") from error
    found = {key: Counter(COLLECTIVE.findall(program.as_text() or "")) for key, program in compiled.items()}
    return Compiled(
        programs.blueprint.attention,
        max(program.memory_analysis().temp_size_in_bytes for program in compiled.values()),  # type: ignore[union-attr]
        {name: dict(sum((found[key] for key in keys), Counter())) for name, keys in steps.items()},
    )
