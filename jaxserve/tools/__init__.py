"""The commands that do not serve: `bench`, `simulate`, `plan`, `convert` and files of requests."""
