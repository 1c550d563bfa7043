"""Makes the decoder's tensors from a trainer's JAX arrays, which never leave the devices.

One program for each kind of tensor fuses, rounds and splits it, by tracing the code that does so on the host.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxserve.models.layers.basic import values_of
from jaxserve.models.loader.finite import check_largest
from jaxserve.models.loader.load import Target, take_rows
from jaxserve.models.loader.published import Assembly, Published, as_stored
from jaxserve.models.loader.sources import Source
from jaxserve.models.quantization import Arrays, QuantizationMethod
from jaxserve.models.stored import Held

type Parts = Sequence[Sequence[Any]]  # for each stored part of a tensor, its values and any scales


class _Recipe(NamedTuple):
    """Has all that a tensor's program depends on, so that layers and later updates share it."""

    assembly: Assembly
    row_axis: int
    row_order: bytes | None
    method: QuantizationMethod
    described: Arrays


class DeviceTensor(NamedTuple):
    """The new values of one target. Its methods wait for their work, so the trainer may then donate its arrays."""

    target: Target
    recipe: _Recipe
    parts: Parts

    def check(self) -> Held:
        """Raises unless the tensor is finite, and returns its description.

        The whole conversion runs, so that a lack of memory shows before any tensor has been replaced.
        """
        _, largest = self._convert()
        check_largest(self.target.name, _fetch(largest), self.target.dtype)
        described = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), self.parts)
        return _join.eval_shape(self.recipe.assembly, described)

    def fill(self) -> None:
        for param, array in zip(self.target.params, self._convert()[0], strict=True):
            if param is not None:
                param.set_value(array)

    def _convert(self) -> tuple[Arrays, Array]:
        mesh = self.recipe.described.weight.sharding.mesh
        shardings = jax.tree.map(lambda leaf: leaf.sharding, self.recipe.described)
        convert = jax.jit(_convert, static_argnums=0, out_shardings=(shardings, _replicated(mesh)))
        with jax.set_mesh(None):  # the caller's may be the trainer's
            return jax.block_until_ready(convert(self.recipe, jax.tree.map(lambda one: _move(one, mesh), self.parts)))


def find_on_devices(target: Target, source: Source) -> DeviceTensor | None:
    """Returns None unless all of the tensor's parts are JAX arrays. Packed 4-bit ones are unpacked on the host."""
    if not isinstance(source, Published):
        return None
    keys = source.keys(target.name, target.shape[0])
    parts = [[tensor.array for tensor in source.with_its_scales(key)] for key in keys]
    if not all(isinstance(array, Array) for part in parts for array in part):
        return None
    described = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), values_of(target.params)
    )
    order = None if target.row_order is None else target.row_order.astype(np.int32).tobytes()
    assembly = source.assembly(target.name, target.shape)
    return DeviceTensor(target, _Recipe(assembly, target.row_axis, order, target.method, described), parts)


def are_equal(first: Array, second: Array, mesh: Mesh) -> bool:
    with jax.set_mesh(None):
        return first is second or bool(_fetch(jnp.array_equal(_move(first, mesh), _move(second, mesh))))


def _fetch(scalar: Array) -> float:
    with jax.transfer_guard_device_to_host("allow"):  # a verdict, and no weights
        return float(scalar)


def _replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def _move(array: Array, mesh: Mesh) -> Array:
    """Returns the array in a form that a program on `mesh` takes.

    `device_put` goes through the host if it has to cut other shards than the array has, so it never gets to.
    """
    sharding = array.sharding
    if array.is_fully_replicated:
        return jax.device_put(array, _replicated(mesh))
    theirs = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)  # type: ignore[attr-defined]
    array = jax.device_put(array, NamedSharding(theirs, sharding.spec))  # type: ignore[attr-defined]
    if list(theirs.devices.flat) == list(mesh.devices.flat):
        return array
    return jax.device_put(_gather(theirs)(array), _replicated(mesh))


@cache
def _gather(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=_replicated(mesh))


@jax.jit(static_argnums=0)
def _join(assembly: Assembly, parts: Parts) -> Held:
    return assembly.join([as_stored(*part) for part in parts])


def _convert(recipe: _Recipe, parts: Parts) -> tuple[Arrays, Array]:
    """Returns the decoder's arrays, and a bound on the tensor's magnitudes."""
    stored = _join(recipe.assembly, parts)
    largest = jnp.stack([_largest_magnitude(factor) for factor in jax.tree.leaves(stored)]).prod()
    order = None if recipe.row_order is None else np.frombuffer(recipe.row_order, np.int32)
    converted = take_rows(recipe.method.convert(stored, recipe.described), order, recipe.row_axis)
    # An array that needs no change is copied too, since the trainer's next step may overwrite its own.
    return jax.tree.map(jnp.copy, recipe.method.device_arrays(converted)), largest


def _largest_magnitude(values: Array) -> Array:
    """Returns NaN if there is one. It compares bit patterns, since a maximum over devices may drop a NaN."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF
    return lax.bitcast_convert_type(bits.max(), jnp.float32)
