"""Finds, fetches and writes a model's files. It never imports JAX."""
