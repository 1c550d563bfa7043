"""Says what a source of weights is, and has the one that makes them up.

A source gives a module's tensor as `[outputs, inputs]`, with fused parts and experts stacked.
"""

import zlib
from typing import NamedTuple, Protocol

import numpy as np
from jax.typing import DTypeLike

from jaxserve.models.stored import Held, Stored

type Shape = tuple[int, ...]


class Name(NamedTuple):
    """Names one of the decoder's tensors. Its `repr` seeds dummy weights and enters a handoff's identity."""

    module: str  # a key of `WeightNames.stem`, or of `WeightNames.layer`
    layer: int | None
    kind: str = "weight"  # or "bias"


EMBEDDING = Name("tokens", None)
HEAD = Name("head", None)


class Source(Protocol):
    def check(self, name: Name, shape: Shape) -> None:
        """Raises, with nothing read, if the tensor is missing or has another shape."""

    def read(self, name: Name, shape: Shape) -> Held: ...


class RandomWeights:
    """Makes weights of a sane scale, for load tests. They repeat one block of noise, since drawing billions is slow."""

    PERIOD = 1_000_003  # prime, so that no two rows of a matrix start at the same place in the block

    def __init__(self, seed: int, dtype: DTypeLike) -> None:
        self._noise = np.random.default_rng(seed).standard_normal(self.PERIOD, np.float32)
        self._dtype = dtype

    def check(self, name: Name, shape: Shape) -> None:
        pass

    def read(self, name: Name, shape: Shape) -> Stored:
        if len(shape) == 1:
            return Stored(np.full(shape, name.kind == "weight", self._dtype))
        block = np.roll(self._noise, zlib.crc32(repr(name).encode())) * shape[-1] ** -0.5
        return Stored(np.resize(block.astype(self._dtype), shape))
