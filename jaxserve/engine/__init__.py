"""The step loop, and the process that it runs in. It handles no text and imports no JAX."""
