"""Compiles a step for every bucket, and keeps the programs between starts."""
