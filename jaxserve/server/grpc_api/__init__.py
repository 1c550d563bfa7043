"""The gRPC port. Each service is a thin adapter over `EngineClient`."""
