"""Keeps account of KV pages and recurrent states, on the device and on the host."""
