"""Rewrites a client's JSON Schema as one that llguidance can enforce, and whose outputs the client can parse."""
