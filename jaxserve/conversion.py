"""Writes a model as a converted checkpoint: Orbax weights, beside all the small files that serving it needs."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxserve.core.checksums import folder_checksums
from jaxserve.core.console import progress
from jaxserve.core.destinations import open_destination
from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.manifest import FORMAT, Manifest
from jaxserve.core.options import Options
from jaxserve.core.storage import file_sizes
from jaxserve.front.model import GENERATION_CONFIG, Model, open_model
from jaxserve.models import orbax_store
from jaxserve.models.blueprint import Blueprint
from jaxserve.models.checkpoint import Name
from jaxserve.models.decoder import Decoder
from jaxserve.models.finite import check_finite
from jaxserve.models.quantize import Stored
from jaxserve.models.sharding import make_mesh
from jaxserve.models.weights import check_weights, list_targets, open_source


def convert(options: Options, folder: str, *, overwrite: bool) -> Manifest:
    def fill(small: Path, weights: str) -> Manifest:
        _write_small_files(model, small)
        return _write_weights(model, options, weights, folder_checksums(str(small)))

    destination, model = open_destination(folder, overwrite), open_model(options)
    try:
        return destination.write(fill)
    except Error:
        raise
    except (OSError, ValueError) as error:  # TensorStore raises the second, for a full disk too
        raise InvalidArgument(f"cannot write {folder}: {brief(error)}") from None


def _write_small_files(model: Model, folder: Path) -> None:
    for name in "config.json", GENERATION_CONFIG:
        if os.path.exists(model.folder / name):
            shutil.copyfile(model.folder / name, folder / name)
    if model.tokenizer:
        model.tokenizer.save(folder)


def _write_weights(model: Model, options: Options, folder: str, small_checksums: dict[str, str]) -> Manifest:
    dtype = jnp.dtype(jnp.bfloat16 if options.dtype == "auto" else options.dtype)
    source, spec = open_source(model.start.weights, model.start.spec, options.seed or 0, dtype)
    scheme = spec.quantization if options.quantization == "auto" else options.quantization
    blueprint = Blueprint(spec, make_mesh(jax.devices("cpu")), dtype, "xla", quantization=scheme)
    check_weights(targets := list_targets(Decoder(blueprint), blueprint), source)

    def tensors() -> Iterator[tuple[Name, Stored]]:
        for name, shape, _, param, scale in progress(targets, "Converting"):
            stored = source.read(name, shape)
            check_finite(name, stored, param.get_value().dtype)
            as_it_is = options.dtype == "auto" and scale is None and stored.scale is None
            yield name, stored if as_it_is else stored.to(param.get_value().dtype)

    orbax_store.save(folder, tensors())
    sizes, checksums = dict(sorted(file_sizes(folder).items())), folder_checksums(folder)
    return Manifest(FORMAT, scheme, spec.tied_head, sizes, checksums=checksums, small_checksums=small_checksums)
