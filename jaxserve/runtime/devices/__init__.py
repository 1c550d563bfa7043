"""Finds the devices of this engine, on one host or several."""
