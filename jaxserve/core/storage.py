"""A model's files, on this machine or in a Google Cloud Storage bucket."""

import fsspec

BUCKET = "gs://"


def filesystem(path: str) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem("gs" if path.startswith(BUCKET) else "file")


def file_sizes(folder: str) -> dict[str, int]:
    """Of all that is under a folder, by relative name."""
    system = filesystem(folder)
    system.invalidate_cache()
    root = system._strip_protocol(folder).rstrip("/") + "/"
    return {name.removeprefix(root): entry["size"] for name, entry in system.find(folder, detail=True).items()}
