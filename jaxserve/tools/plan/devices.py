"""Devices that are only described. Their real compiler builds programs for them, and nothing can run on them."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

import jax
from jax.experimental import topologies

from jaxserve.tools.plan.slices import GPUS, Slice
from jaxserve.tools.sim.chips import CHIPS
from jaxserve.utils.errors import Error, InvalidArgument, brief

# With these, libtpu asks no metadata server, and leaves any real chip and its lock alone.
NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
# For `Lowered.compile`. CUB would ask a real GPU how much scratch memory a sort needs.
NO_GPU = {"xla_gpu_enable_cub_radix_sort": False}

# XLA's GpuTargetConfigProto for a Hopper GPU in its SXM form.
HOPPER = """
platform_name: "CUDA"
device_description_str: "{name}"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  name: "{name}"
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  device_memory_size: {memory} memory_bandwidth: {bandwidth} l2_cache_size: 52428800
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}}
"""
COMPILERS = {"tpu": ("libtpu",), "gpu": ("jax_cuda13_plugin", "jax_cuda12_plugin")}  # the modules that may hold one
EXTRAS = {"tpu": "tpu", "gpu": "cuda"}


def has_compiler(platform: str) -> bool:
    return any(map(find_spec, COMPILERS[platform]))


def described_devices(target: Slice) -> Sequence[jax.Device]:
    compiler = f"the {target.platform.upper()} compiler"
    if not has_compiler(target.platform):
        extra = EXTRAS[target.platform]
        raise InvalidArgument(
            f'{compiler} is missing: install jaxserve with its [{extra}] extra, as in `pip install ".[{extra}]"`, '
            "which needs x86 Linux; or use --no-compile for an estimate from shapes alone"
        )
    try:
        described = _describe(target)
    except Exception as error:
        raise Error(f"{compiler} cannot describe {target.name}: {brief(error)}") from error
    return list(described.devices)[: target.devices]


def _describe(target: Slice) -> topologies.TopologyDescription:
    if target.platform == "tpu":
        os.environ.update(NO_TPU)
        return topologies.get_topology_desc(target.topology, "tpu")
    bandwidth = round(CHIPS[target.generation].bandwidth_tb * 1e12)
    config = HOPPER.format(name=GPUS[target.generation], memory=target.device_bytes, bandwidth=bandwidth)
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=target.topology)
