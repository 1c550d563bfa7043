"""What a plan can be made for: Cloud TPU slices, by the names under which they are rented, and a host's GPUs."""

from typing import NamedTuple

from jaxserve.tools.sim.chips import CHIPS
from jaxserve.utils.errors import InvalidArgument, brief

# By chips. The compiler describes no slice of one chip, so that takes one chip of the smallest.
_FLAT = {1: "2x2", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBIC = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
TPUS = "v5e", "v5p", "v6e", "tpu7x"
GPUS = {"h100": "NVIDIA H100 80GB HBM3", "h200": "NVIDIA H200"}  # with the name that each gives itself
GPUS_A_HOST = 8


class Slice(NamedTuple):
    name: str
    generation: str
    topology: str  # as the compiler spells it
    chips: int
    devices: int
    hosts: int

    @property
    def platform(self) -> str:
        return "gpu" if self.generation in GPUS else "tpu"

    @property
    def device_bytes(self) -> int:
        return CHIPS[self.generation].device_bytes


def slices_of(generation: str) -> list[Slice]:
    """Returns them smallest first. A v5p's or a TPU7x's name counts cores, two to a chip. A TPU7x's are devices."""
    if generation in GPUS:
        names = {count: f"{generation}x{count}" for count in range(1, GPUS_A_HOST + 1)} | {1: generation}
        return [Slice(name, generation, f"1x1x{count}", count, count, hosts=1) for count, name in names.items()]
    flat = generation in ("v5e", "v6e")
    slices = []
    for chips, shape in (_FLAT if flat else _CUBIC).items():
        name = f"{generation}-{chips if flat else 2 * chips}"
        devices = chips * (2 if generation == "tpu7x" else 1)
        hosts = 1 if flat and chips <= 8 else chips // 4
        slices.append(Slice(name, generation, f"{generation}:{shape}", chips, devices, hosts))
    return slices


def find_slice(name: str) -> Slice:
    spelt = name.strip().lower().replace("_", "-").replace("v5litepod", "v5e")
    if (generation := spelt.partition("-")[0]) not in TPUS:
        raise InvalidArgument(f"--tpu {brief(name, 40)} must be {', '.join(TPUS)} and a size, such as v6e-8")
    slices = {one.name: one for one in slices_of(generation)}
    if spelt not in slices:
        raise InvalidArgument(f"there is no slice {brief(name, 40)}; use one of {', '.join(slices)}")
    return slices[spelt]


def find_gpus(name: str) -> Slice:
    spelt = "".join(name.lower().split()).removesuffix("x1")
    hosts = {one.name: one for generation in GPUS for one in slices_of(generation)}
    if spelt not in hosts:
        forms = f"{' or '.join(GPUS)}, or up to {GPUS_A_HOST} of them as in h100x4"
        raise InvalidArgument(f"--gpu {brief(name, 40)} must be {forms}")
    return hosts[spelt]
