"""Finds out from a quantized checkpoint's tensors which matrices are quantized, and where their scales are."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np

from jaxserve.config.model import FOUR_BITS, LARGEST_BLOCK, ModelSpec, Scaling, Scheme
from jaxserve.hub.tensors import DTYPES
from jaxserve.models.codes import distinct_orders
from jaxserve.models.decoder import quantizable_modules
from jaxserve.models.loader.published import READERS, Published, count_blocks
from jaxserve.models.loader.sources import Name
from jaxserve.models.stored import block_side
from pallas_kernels.matmul import STORED

type Matrices = list[tuple[str, list[str]]]  # for each matrix or expert, its module and its parts' stored names


def complete_scaling(source: Published, spec: ModelSpec) -> Scaling:
    """Returns the config's scaling with what only the tensors show. Each tool lists what it skipped in its own way."""
    quantized = []
    unquantized = []
    for layer, module in ((n, path) for n, kind in enumerate(spec.kinds) for path in quantizable_modules(kind)):
        name = Name(module, layer)
        if module not in source.names.layer:
            continue
        groups = source.find_parts(name, spec.experts.count if spec.experts else 1).groups
        if not all(key in source.tensors for key in chain(*groups)):
            continue
        if all(_is_in_scheme(source, key, name, spec.quantization) for key in chain(*groups)):
            quantized += [(module, keys) for keys in groups]
        else:
            unquantized.append((layer, module))
    complete = _with_groups if spec.quantization in FOUR_BITS else _with_blocks
    return complete(source, replace(spec.scaling, unquantized=tuple(unquantized)), quantized)


def _is_in_scheme(source: Published, key: str, name: Name, scheme: Scheme) -> bool:
    dtype = source.checked(key).dtype
    if dtype in FOUR_BITS or scheme in FOUR_BITS:
        return dtype == scheme
    return not source.is_transposed(name) and np.dtype(DTYPES[dtype]) == STORED[scheme]


def _with_blocks(source: Published, scaling: Scaling, matrices: Matrices) -> Scaling:
    """Adds the smallest block of these 8-bit matrices."""
    sides = {scaling.block} if scaling.block else set()
    for key in chain.from_iterable(keys for _, keys in matrices):
        shape = source.tensors[key].shape
        blocks = count_blocks(source.tensors[source.scale_of(key) or ""].shape)
        if len(blocks) == len(shape) and blocks[-1] > 1:
            sides.add(block_side(shape[-1], blocks[-1]))
    return replace(scaling, block=min(*sides, LARGEST_BLOCK) if sides else None)


def _with_groups(source: Published, scaling: Scaling, matrices: Matrices) -> Scaling:
    """Adds what these 4-bit matrices' groups have. As in transformers, it counts whatever the config says."""

    def inspect(keys: list[str]) -> tuple[bool, int]:
        parts = [source.packed[key] for key in keys]
        has_zeros = scaling.zero_points or any(part.read_zero() is not None for part in parts)
        return has_zeros, len(distinct_orders([part.read_order() for part in parts]))

    with ThreadPoolExecutor(READERS) as threads:
        found = list(threads.map(inspect, (keys for _, keys in matrices)))
    orders: dict[str, int] = {}
    for (module, _), (_, count) in zip(matrices, found, strict=True):
        orders[module] = max(orders.get(module, 0), count)
    dtypes = {source.packed[key].scale_dtype for _, keys in matrices for key in keys} or {scaling.scale_dtype}
    return replace(
        scaling,
        scale_dtype=dtypes.pop() if len(dtypes) == 1 else "float32",
        zero_points=any(has_zeros for has_zeros, _ in found),
        input_orders=tuple((module, count) for module, count in orders.items() if count),
    )
