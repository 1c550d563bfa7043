"""The HTTP port: OpenAI's API, probes, metrics and the status page."""
