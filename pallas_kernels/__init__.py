"""Accelerator kernels: arrays in, arrays out. Each op has an XLA version that defines it."""

from typing import Any

type Ref = Any  # Pallas has no public type for a kernel's references, which may be sliced or swizzled


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple
