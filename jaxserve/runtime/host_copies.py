"""Starts a result's copy to the host while its step still runs."""

import jax


def copy_to_host_early[Arrays](arrays: Arrays) -> Arrays:
    """Returns the arrays. A CPU's are on the host already, and there a copy that ends as Python exits aborts it."""
    for array in jax.tree.leaves(arrays):
        if next(iter(array.devices())).platform != "cpu":
            array.copy_to_host_async()
    return arrays
