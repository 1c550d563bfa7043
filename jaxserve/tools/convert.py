"""Writes a model as a converted checkpoint: Orbax weights, beside all the small files that serving it needs."""

import errno
import os
import re
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxserve.config.model import ModelSpec
from jaxserve.config.options import Options
from jaxserve.core.messages import Weights
from jaxserve.hub.destination import open_destination
from jaxserve.hub.manifest import FORMAT, MTP, Manifest
from jaxserve.models.context import ModelContext
from jaxserve.models.draft_head import build_model
from jaxserve.models.loader import orbax_store
from jaxserve.models.loader.heads import NoPredictionLayers
from jaxserve.models.loader.load import check_weights, list_targets, open_source
from jaxserve.models.loader.sources import Name
from jaxserve.models.sharding import make_mesh
from jaxserve.models.stored import Held
from jaxserve.processing.generation_config import GENERATION_CONFIG
from jaxserve.processing.pooling_config import copy_pooling_files
from jaxserve.processing.served_model import ServedModel, find_mtp, open_model
from jaxserve.utils.checksums import folder_checksums
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.utils.logs import progress
from jaxserve.utils.storage import file_sizes
from pallas_kernels.backends import Kernels

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def convert(options: Options, folder: str, *, overwrite: bool) -> Manifest:
    def fill(small: Path, weights: str) -> Manifest:
        _write_small_files(model, small)
        return _write_weights(model, options, weights, folder_checksums(str(small)))

    with _writing(folder):
        destination = open_destination(folder, overwrite)
    model = open_model(replace(options, generation_config="vllm", speculative=None))  # the file is only copied
    with _writing(folder):
        return destination.write(fill)


@contextmanager
def _writing(folder: str) -> Iterator[None]:
    """Turns a failed write into one line. TensorStore raises `ValueError`, and tokenizers a bare `Exception`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        number = re.search(r"(?i)(?:errno |os error |os_error_code=')(\d+)", str(error))
        if not (number or isinstance(error, OSError | ValueError)):
            raise
        cause = os.strerror(int(number[1])) if number and int(number[1]) in NO_ROOM else brief(error)
        raise InvalidArgument(f"cannot write {folder}: {cause}") from None


def _write_small_files(model: ServedModel, folder: Path) -> None:
    for name in "config.json", GENERATION_CONFIG:
        if os.path.exists(model.folder / name):
            shutil.copyfile(model.folder / name, folder / name)
    if model.tokenizer:
        model.tokenizer.save(folder)
    copy_pooling_files(model.pooling_folder, model.pooler.config, folder)


def _write_model(weights: Weights, spec: ModelSpec, target: ModelSpec, options: Options, folder: str) -> ModelContext:
    """Writes the `target` model's weights, or those of its prediction layer."""
    dtype = jnp.dtype(jnp.bfloat16 if options.dtype == "auto" else options.dtype)
    source, spec = open_source(weights, spec, options.seed or 0, dtype)
    spec, scheme = spec.held_as(options.quantization)
    model_context = ModelContext(spec, make_mesh(jax.devices("cpu")), dtype, Kernels("cpu"), quantization=scheme)
    model_context = replace(model_context, target_spec=target if spec.draft_head else None)
    check_weights(targets := list_targets(build_model(model_context), model_context), source)

    def tensors() -> Generator[tuple[Name, Held]]:
        for target in progress(targets, "Converting"):
            stored = target.read(source)
            as_it_is = options.dtype == "auto" and not target.quantized and (stored.scale is None or scheme != "none")
            yield target.name, stored if as_it_is else target.convert(stored)

    with closing(tensors()) as stream:  # which ends the progress bar's line before any error is shown
        orbax_store.save(folder, stream)
    return model_context


def _write_weights(model: ServedModel, options: Options, folder: str, small_checksums: dict[str, str]) -> Manifest:
    spec = model.start.spec
    model_context = _write_model(model.start.weights, spec, spec, options, folder)
    mtp_scaling = None
    if mtp := find_mtp(model):
        with suppress(NoPredictionLayers):
            mtp_scaling = _write_model(mtp.weights, mtp.spec, spec, options, f"{folder}/{MTP}").scaling
    sizes = dict(sorted(file_sizes(folder).items()))
    checksums = folder_checksums(folder)
    return Manifest(
        FORMAT,
        model_context.quantization,
        model_context.spec.tied_head,
        sizes,
        checksums=checksums,
        small_checksums=small_checksums,
        scaling=model_context.scaling,
        mtp_scaling=mtp_scaling,
    )
