"""Everything that knows a network protocol, and the life of the server. It never imports JAX."""
