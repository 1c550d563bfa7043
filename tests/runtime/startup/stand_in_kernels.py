"""Has a CPU try a chip's kernels. Each is its op's XLA version, with whatever fault a test gives it."""

import jax.numpy as jnp
from jax._src.pallas.mosaic.error_handling import MosaicError

from jaxserve.runtime.startup import kernel_choice
from pallas_kernels.add_norm import add_norm
from pallas_kernels.backends import Kernels
from pallas_kernels.four_bit import four_bit_matmul
from pallas_kernels.gated_delta import gated_delta
from pallas_kernels.grouped_matmul import grouped_matmul
from pallas_kernels.paged_attention import paged_attention

OPS = {
    "attention": (paged_attention, ["jaxserve.models.context.paged_attention"]),
    "gated_delta": (
        gated_delta,
        ["jaxserve.models.layers.gated_delta.gated_delta", "pallas_kernels.gated_delta.gated_delta"],
    ),
    "grouped_matmul": (
        grouped_matmul,
        ["jaxserve.models.quantization.grouped_matmul", "jaxserve.models.four_bit.grouped_matmul"],
    ),
    "four_bit_matmul": (
        four_bit_matmul,
        ["jaxserve.models.packed.four_bit_matmul", "pallas_kernels.four_bit.four_bit_matmul"],
    ),
    "add_norm": (
        add_norm,
        ["jaxserve.models.layers.basic.add_norm", "pallas_kernels.add_norm.add_norm"],
    ),
}
STEP_TOKENS = 8  # of the largest bucket in these tests; no check has so many


def try_kernels_of(platform, monkeypatch):
    monkeypatch.setitem(kernel_choice.AUTOMATIC, "cpu", platform)
    monkeypatch.setattr(kernel_choice, "_why_not_on_this_device", lambda *_: None)
    monkeypatch.setattr(Kernels, "tiles_four_bit_weights", platform == "gpu")


def stand_in(platform, faults, monkeypatch):
    """`faults` has `wrong`, `refused` or `refused_in_step` under keys such as `"tpu attention"`."""
    try_kernels_of(platform, monkeypatch)
    for name, (op, users) in OPS.items():
        for user in users:
            monkeypatch.setattr(user, faulty(name, op, faults))


def faulty(name, op, faults):
    def kernel(first, *arguments, backend, **settings):
        fault = faults.get(f"{backend} {name}")
        if fault == "refused" or (fault == "refused_in_step" and len(first) == STEP_TOKENS):
            raise MosaicError("Mosaic failed to compile: unsupported shape cast")
        if fault == "wrong":
            first = jnp.roll(first, 1, axis=-1)
        return op(first, *arguments, backend="xla", **settings)

    return kernel
