"""Sources of weights. Each gives a module's tensor as `[outputs, inputs]`, with fused parts stacked."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jaxserve.core.errors import InvalidArgument, brief
from jaxserve.core.families import Family


class Name(NamedTuple):
    module: str  # a key of `Family.names`
    layer: int | None
    kind: str  # "weight" or "bias"


class Source(Protocol):
    def read(self, name: Name, shape: tuple[int, ...]) -> np.ndarray: ...


class Safetensors:
    """A shard is open only while a tensor is read from it, so the host never holds a whole model."""

    def __init__(self, shards: Sequence[str], family: Family) -> None:
        self._family = family
        self._where: dict[str, tuple[str, str]] = {}
        for shard in shards:
            try:
                with safe_open(shard, "numpy") as file:
                    self._where |= {key.removeprefix(family.prefix): (shard, key) for key in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise InvalidArgument(f"{shard} is damaged or incomplete; fetch it again ({brief(error)})") from None

    def has(self, name: Name) -> bool:
        return all(key in self._where for key in self._keys(name))

    def fall_back(self, name: Name, other: Name) -> None:
        """Read `other` for `name`, if `name` is not stored."""
        for key, other_key in zip(self._keys(name), self._keys(other), strict=True):
            self._where.setdefault(key, self._where[other_key])

    def read(self, name: Name, shape: tuple[int, ...]) -> np.ndarray:
        keys = self._keys(name)
        parts = [self._tensor(key) for key in keys]
        if self._family.input_first and name.layer is not None:
            parts = [part.T for part in parts]
        if any(part.shape[1:] != shape[1:] for part in parts) or sum(map(len, parts)) != shape[0]:
            found = " and ".join(str(part.shape) for part in parts)
            raise InvalidArgument(f"{', '.join(keys)}: the checkpoint has {found}, but config.json implies {shape}")
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _keys(self, name: Name) -> list[str]:
        return [f"{stored.format(name.layer)}.{name.kind}" for stored in self._family.names[name.module]]

    def _tensor(self, key: str) -> np.ndarray:
        if key not in self._where:
            raise InvalidArgument(f"the checkpoint has no tensor {key}, which config.json calls for")
        shard, stored_key = self._where[key]
        with safe_open(shard, "numpy") as file:
            if (dtype := file.get_slice(stored_key).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                raise InvalidArgument(f"{key} in {Path(shard).name} is {dtype}; quantized weights are not supported")
            return file.get_tensor(stored_key)


class RandomWeights:
    """Weights of a sane scale, for load tests. They repeat one block of noise, since drawing billions is slow."""

    PERIOD = 1_000_003  # prime, so that no two rows of a matrix start at the same place in the block

    def __init__(self, seed: int, dtype: DTypeLike) -> None:
        self._noise = np.random.default_rng(seed).standard_normal(self.PERIOD, np.float32)
        self._dtype = dtype

    def read(self, name: Name, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name.kind == "weight", self._dtype)
        block = np.roll(self._noise, zlib.crc32(repr(name).encode())) * shape[1] ** -0.5
        return np.resize(block.astype(self._dtype), shape)
