"""OpenAI's API: its request bodies, its routes and its replies."""
