"""Answers a file of requests. Each row takes the path of an HTTP request, in this process or on a server."""
