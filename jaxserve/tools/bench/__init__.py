"""Sends a workload to a running server."""
