"""Says which of the decoder's matrices an adapter's module names, and which of them an engine makes room for."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxserve.config.matrices import LoraLimits, MatrixName, MatrixShape, list_matrices
from jaxserve.config.model import ModelSpec
from jaxserve.config.options import DEFAULT_LORA_RANK, Options
from jaxserve.families.base import list_spellings
from jaxserve.families.registry import FAMILIES
from jaxserve.utils.errors import InvalidArgument, brief


class Place(NamedTuple):
    """Where a stored module is in the decoder."""

    name: MatrixName
    shape: MatrixShape
    parts: range  # those of the matrix that the module is

    @property
    def outputs(self) -> range:
        return range(sum(self.shape.parts[: self.parts.start]), sum(self.shape.parts[: self.parts.stop]))


def list_places(spec: ModelSpec) -> dict[str, list[Place]]:
    """Returns the places of each stored module, under every name that it goes by. `*` is an expert's number."""
    layers = FAMILIES[spec.family].names.layers
    places = defaultdict[str, list[Place]](list)
    for name, shape in list_matrices(spec).items():
        prefix = "" if name.layer is None else f"{layers}.{name.layer}."
        for stored, parts in dict(_spellings(spec, name, shape)).items():
            places[prefix + stored].append(Place(name, shape, parts))
    return dict(places)


def _spellings(spec: ModelSpec, name: MatrixName, shape: MatrixShape) -> Iterator[tuple[str, range]]:
    """Yields each name that a matrix or one of its parts may be stored under, and the parts that it then has."""
    names = FAMILIES[spec.family].names
    for stored in list_spellings((names.stem if name.layer is None else names.layer)[name.module]):
        for part, one in enumerate(stored):
            yield one, range(part, part + 1) if len(stored) > 1 else range(len(shape.parts))


def stored_names(spec: ModelSpec) -> dict[str, list[str]]:
    """Returns the names of each of the decoder's modules in a checkpoint, without their layer."""
    return {
        name.module: [stored for stored, _ in _spellings(spec, name, shape)]
        for name, shape in list_matrices(spec).items()
    }


def lora_limits(options: Options, spec: ModelSpec) -> LoraLimits | None:
    """Returns None if the engine serves no adapters. A fused matrix has room for all its parts if one is a target."""
    if not options.adapter_slots:
        return None
    known = stored_names(spec)
    chosen = set() if options.lora_target_modules else set(known)
    for target in options.lora_target_modules:
        named = {module for module, names in known.items() if any(f".{target}." in f".{one}." for one in names)}
        if not named:
            ends = ", ".join(sorted({one.rpartition(".")[2] for names in known.values() for one in names}))
            raise InvalidArgument(f"--lora-target-modules has {brief(target, 60)}, and this model has only {ends}")
        chosen |= named
    return LoraLimits(options.adapter_slots, options.max_lora_rank or DEFAULT_LORA_RANK, tuple(sorted(chosen)))
