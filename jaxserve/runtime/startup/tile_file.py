"""The tile sizes that `bench kernels` found: a JSON object, with an entry for each device, kernel and shape."""

import json
import logging
import os
from pathlib import Path

import jax.numpy as jnp
from platformdirs import user_cache_path

from jaxserve.config.options import Options
from jaxserve.models.context import ModelContext
from jaxserve.utils.checksums import CHECKSUM, json_checksum
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import make_writable, read_json_object, user_path, write_whole
from pallas_kernels.paged_attention import Sizes, size_choices

logger = logging.getLogger(__name__)


def tile_path(options: Options) -> Path | None:
    if options.tile_file == "off":
        return None
    return user_path(options.tile_file) if options.tile_file else user_cache_path("jaxserve") / "tiles.json"


def saved_sizes(model_context: ModelContext, options: Options) -> Sizes:
    """Returns the saved tile sizes. `--batch-invariant` takes none, so that servers on one kind of chip round alike."""
    path = tile_path(options)
    if path is None or model_context.invariant or not (options.tile_file or os.path.exists(path)):
        return ()
    key = _key(model_context, options)
    choices = size_choices(model_context.kernels.attention, model_context.head_shapes[0].rank)
    try:
        entry = _read_entries(path).get(key, {})
    except InvalidArgument as error:
        if not os.path.exists(path):
            raise
        logger.warning("The kernel's own tile sizes are used, since %s", error)
        return ()
    if not isinstance(entry, dict) or any(value not in choices.get(name, ()) for name, value in entry.items()):
        logger.warning("%s has sizes that this kernel does not take; run `jaxserve bench kernels` again", path)
        return ()
    if entry:
        logger.info("Tile sizes from %s: %s", path, json.dumps(entry))
    elif options.tile_file:
        logger.info("%s changes no tile size for %s", path, key)
    return tuple(sorted((name, int(value)) for name, value in entry.items()))


def entries_to_keep(path: Path) -> dict[str, object]:
    """Returns the file's entries. Raises if it could not be saved or holds something else, so call it before timing."""
    try:
        make_writable(path.parent)
    except OSError as error:
        raise InvalidArgument(f"cannot write to --tile-file {path}: {error.strerror}") from None
    return _read_entries(path) if path.exists() else {}


def save_sizes(path: Path, model_context: ModelContext, options: Options) -> None:
    entries = entries_to_keep(path) | {_key(model_context, options): dict(model_context.kernels.attention_tiles)}
    write_whole(path, f"{json.dumps(entries | {CHECKSUM: json_checksum(entries)}, indent=2)}\n".encode())


def _read_entries(path: Path) -> dict[str, object]:
    entries = read_json_object(path)
    if entries.pop(CHECKSUM, None) != json_checksum(entries):
        raise InvalidArgument(f"{path} fails its checksum; delete it, and run `jaxserve bench kernels` again")
    return entries


def _key(model_context: ModelContext, options: Options) -> str:
    heads = " and ".join(f"{one.heads}/{one.kv_heads} heads of {one.head_dim}" for one in model_context.head_shapes)
    if latent := model_context.spec.latent:
        heads += f" over a latent of {latent.rank}"
    kernel = f"{model_context.kernels.attention} attention in {jnp.dtype(model_context.dtype)}"
    positions = (options.page_size or 0) // model_context.cp_size
    return f"{model_context.device.device_kind}, {kernel}, {heads}, pages of {positions}"
