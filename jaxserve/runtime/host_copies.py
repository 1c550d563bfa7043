"""Starts a result's copy to the host while its step still runs."""

from collections.abc import Callable

import jax

type StartCopies = Callable[[object], None]  # takes any tree of arrays


def host_copier(platform: str) -> StartCopies:
    """A CPU's arrays are on the host already, and there a copy that ends as Python exits would abort it."""
    return (lambda _: None) if platform == "cpu" else _start_copies


def _start_copies(arrays: object) -> None:
    for array in jax.tree.leaves(arrays):
        array.copy_to_host_async()
