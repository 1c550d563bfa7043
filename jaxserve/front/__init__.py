"""Text and RPC: everything between a client and the engine's token ids. It never imports JAX."""
