"""Anthropic's Messages API: its request bodies, its routes and its events."""
