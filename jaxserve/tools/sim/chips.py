"""Peak figures of a chip. Those of the TPUs are from JAX's own table, and those of the GPUs are for the SXM parts."""

from typing import NamedTuple

from jaxserve.config.options import Options


class Chip(NamedTuple):
    platform: str  # whose defaults the engine takes
    tflops: float  # dense, in bfloat16
    bandwidth_tb: float  # a second
    memory_gb: float  # that JAX may use; on a GPU that is the 95% which the server asks for
    host_link_gb: float  # a second; an assumption, from the generation of PCIe
    devices: int = 1  # that JAX sees in one chip
    chip_link_gb: float = 450  # a second, from a device to the others in an all-reduce; an assumption

    @property
    def device_bytes(self) -> int:
        return round(self.memory_gb * 1e9 / self.devices)

    def times(self, chips: float) -> "Chip":
        """Returns several chips as one. The roofline adds what their all-reduces cost."""
        tflops, bandwidth, memory, link = (figure * chips for figure in self[1:5])
        return Chip(self.platform, tflops, bandwidth, memory, link, round(self.devices * chips), self.chip_link_gb)

    def for_engine(self, options: Options) -> "Chip":
        """Returns the devices of one context-parallel rank as one chip, in the engine's dtype."""
        chip = self.times((options.tensor_parallel_size or self.devices) / self.devices)
        return chip._replace(tflops=chip.tflops / 2) if options.dtype == "float32" else chip


_GIB = 2**30 / 1e9
CHIPS = {
    "v5e": Chip("tpu", 197, 0.82, 15.75 * _GIB, 16, chip_link_gb=90),
    "v5p": Chip("tpu", 459, 2.46, 95 * _GIB, 16, chip_link_gb=180),
    "v6e": Chip("tpu", 920, 1.64, 31.25 * _GIB, 32, chip_link_gb=180),
    "tpu7x": Chip("tpu", 2310, 7.4, 188 * _GIB, 32, devices=2, chip_link_gb=180),
    "h100": Chip("gpu", 989, 3.35, 75.1 * _GIB, 64),
    "h200": Chip("gpu", 989, 4.8, 132.7 * _GIB, 64),
}
DEFAULT_CHIP = "v6e"
_KINDS = {"TPU v5 lite": "v5e", "TPU v5e": "v5e", "TPU v5": "v5p", "TPU v5p": "v5p", "TPU v6 lite": "v6e"}
_KINDS |= {"TPU v6e": "v6e", "TPU7x": "tpu7x", "NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}


def one_device(kind: str) -> Chip | None:
    """Returns the figures of a device, given the name that JAX has for its kind."""
    chip = CHIPS.get(_KINDS.get(kind, ""))
    return chip.times(1 / chip.devices) if chip else None
