"""Reads tool calls from a reply as it streams, in each of the formats that `tool_formats.py` lists."""
