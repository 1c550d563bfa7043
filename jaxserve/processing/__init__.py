"""Turns a caller's request into an engine's, and the engine's outputs into chunks. The server and `LLM` share it."""
