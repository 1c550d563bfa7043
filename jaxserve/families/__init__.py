"""Reads a published model's config, and names its weights. It never imports JAX."""
