"""H100s that exist only as descriptions: the real compiler targets them, and nothing can run on them."""

import hashlib
import itertools
import os
import re
import tempfile
from contextlib import contextmanager
from unittest import mock

import jax
import pytest
from jax.extend.mlir import ir

from jaxserve.runtime.compile import program_cache
from jaxserve.tools.plan import devices, hlo
from jaxserve.tools.plan.slices import find_gpus

SPILLS = re.compile(r"Function properties for (\w+)\s.*?(\d+) bytes spill stores")
# Mosaic's kernels are judged by that report. With this, XLA refuses any of its own that spills.
OPTIONS = devices.NO_GPU | {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}
COMPILATIONS = itertools.count()


def gpu_devices(count=1):
    """Skips the test where there is no GPU compiler."""
    if not devices.has_compiler("gpu"):
        pytest.skip("the GPU compiler is not installed; the full scripts/test installs it on x86 Linux")
    return devices.described_devices(find_gpus(f"h100x{count}"))


def count_loops(program):
    """Counts the program's loops and conditions. On a GPU, each turn or branch makes the host wait for the chip."""
    return sum(operation in ("while", "conditional") for _, _, operation in hlo.INSTRUCTION.findall(program.as_text()))


def compile_without_spills(lowered):
    """Fails if ptxas says that a kernel spills registers."""
    rename_kernels(lowered.compiler_ir(), next(COMPILATIONS))
    with as_for_users(), mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"), tempfile.TemporaryFile() as file:
        with output_to(file):
            compiled = lowered.compile(OPTIONS)
        file.seek(0)
        found = SPILLS.findall(file.read().decode())
    assert bool(found) == ("mosaic_gpu" in compiled.as_text()), "ptxas gave no report"
    spills = [(kernel, spilt) for kernel, spilt in found if int(spilt)]
    assert not spills, f"these kernels spill so many bytes: {spills}"
    return compiled


def rename_kernels(module, number):
    """Gives Mosaic's kernels new hashes. Under JAX 0.12, ptxas is skipped for a hash that the process has seen."""

    def rename(operation):
        config = operation.attributes.get("mhlo.backend_config")
        if config is not None and "kernel_hash" in config:
            digest = hashlib.sha256(config["kernel_hash"].value_bytes + str(number).encode()).digest()
            entries = {entry.name: entry.attr for entry in config} | {"kernel_hash": ir.StringAttr.get(digest)}
            operation.attributes["mhlo.backend_config"] = ir.DictAttr.get(entries)
        return ir.WalkResult.ADVANCE

    with module.context:
        module.operation.walk(rename)


@contextmanager
def as_for_users():
    """With the optimizations that `conftest.py` turns off, and with no cache, which would skip ptxas."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        with program_cache.left_out():
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@contextmanager
def output_to(file):
    """The compiler writes to the process's own standard output."""
    saved = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
