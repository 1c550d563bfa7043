"""Accelerator kernels: arrays in, arrays out. Each op has an XLA version that defines it."""

from typing import Any

type Ref = Any  # Pallas has no public type for a kernel's references, which may be sliced or swizzled
