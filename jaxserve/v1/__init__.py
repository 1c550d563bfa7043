"""Generated from `protos/` by `scripts/make_stubs.py`."""
