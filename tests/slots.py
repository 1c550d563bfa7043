"""Fills slots as the runner does, for tests of the programs that read them."""

import jax
import numpy as np

from jaxserve.runtime.step import binding
from jaxserve.runtime.step.slots import describe_slots

program = jax.jit(binding.bind, static_argnames=("requests", "branches"))


def bound(binds, shapes, vocab_size, slots=None, branches=True):
    """Returns `slots`, or empty ones, after a step's `binds`."""
    slots = slots or jax.tree.map(lambda field: np.zeros(field.shape, field.dtype), describe_slots(shapes, vocab_size))
    for form, upload in binding.pack_binds(binds, binding.upload_forms(shapes), vocab_size):
        slots = program(slots, upload, requests=form.requests, branches=branches)
    return slots
