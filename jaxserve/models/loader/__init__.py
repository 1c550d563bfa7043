"""Reads weights from their files and puts them on the devices."""
