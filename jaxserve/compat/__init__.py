"""The messages of other engines' gRPC services. `scripts/make_stubs.py` generates the `_pb2` files from `protos/`."""
