"""Decides what each step computes. It has no JAX, no I/O and no clock."""
