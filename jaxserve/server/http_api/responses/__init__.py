"""OpenAI's Responses API: its request bodies, its routes and its events."""
