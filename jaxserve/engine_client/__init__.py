"""The front process's handle on its engine processes. Every protocol generates through `EngineClient`."""
