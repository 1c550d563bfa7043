"""Writes a PEFT adapter with random weights for any model."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxserve.config.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxserve.config.matrices import TABLES
from jaxserve.config.model import ModelSpec
from jaxserve.families.adapters import Place, list_places


def write_adapter(
    folder: Path,
    spec: ModelSpec,
    rank: int,
    seed: int,
    deviation: float = 0.1,
    changes: Callable[[Place], bool] = lambda _: True,
) -> Path:
    """By default it changes every matrix: the embedding, the head, routers and experts too."""
    generator = np.random.default_rng(seed)
    tensors = {}
    covered: set[object] = set()
    for module, (place, *_) in list_places(spec).items():
        parts = {(place.name, part) for part in place.parts}
        if changes(place) and covered.isdisjoint(parts):  # a matrix may go by several names
            covered |= parts
            for name, shape in _factors(module, place, rank):
                tensors[f"base_model.model.model.{name}"] = deviation * generator.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def _factors(module: str, place: Place, rank: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yields the names and shapes that PEFT gives to the module's factors."""
    inputs = place.shape.inputs
    outputs = len(place.outputs)
    if place.name.module in TABLES:
        yield f"{module}.lora_embedding_A", (rank, outputs)
        yield f"{module}.lora_embedding_B", (inputs, rank)
        return
    modules = [module]
    if "*" in module:
        modules = [module.replace("*", str(expert)) for expert in range(place.shape.experts)]
    elif place.shape.experts:  # PEFT nests the wrappers of two stacks of experts, and stacks their ranks
        modules = [module.removesuffix(".down_proj").replace(".gate_up_proj", ".base_layer")]
        rank *= place.shape.experts
    for one in modules:
        yield f"{one}.lora_A.weight", (rank, inputs)
        yield f"{one}.lora_B.weight", (outputs, rank)
