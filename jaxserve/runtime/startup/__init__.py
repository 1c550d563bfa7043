"""Sizes an engine, chooses its kernels, loads it and warms it up."""
