"""Accelerator kernels: arrays in, arrays out. Each op has an XLA version that defines it."""
