"""Asks `jaxserve plan` whether the model fits the TPU with these options, before anything is rented or stopped."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxserve.config.options import Options
from jaxserve.families.quantization import MODELOPT_CONFIG
from jaxserve.hub.manifest import MANIFEST, parse_manifest
from jaxserve.tools.plan.slices import Slice, find_slice
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.storage import bucket_url
from scripts.deploy import say
from scripts.deploy.gcloud import Gcloud
from scripts.deploy.machines import Tpu


def check_fit(gcloud: Gcloud, options: Options, tpu: Tpu, token: str | None) -> None:
    """Raises with `plan`'s own answer. `token` is one that Hugging Face has accepted for the model."""
    # These import JAX and transformers, for which the other commands should not wait.
    from jaxserve.processing.model_config import read_drafters, read_spec
    from jaxserve.tools.plan.answer import answer
    from jaxserve.tools.plan.fit import stay_off_accelerators

    stay_off_accelerators()
    target = find_slice(tpu.accelerator_type)
    with TemporaryDirectory() as scratch, _hub_token(token):
        here = replace(options, download_dir=scratch)
        for index, name in enumerate(filter(None, (options.model, options.draft_model))):
            if (readable := _readable_here(gcloud, name, Path(scratch, str(index)))) is None:
                _check_devices(options, target)
                say(f"the config of {name} cannot be read from here, so `plan` was not asked whether it fits")
                return
            here = replace(here, speculative=readable) if index else replace(here, model=readable)
        spec = read_spec(here.model, here)
        specs = [spec, *read_drafters(here, spec)]
    text, facts = answer(specs, options, target, compiling=False)
    if not facts["fits"]:
        raise InvalidArgument(text)


def _check_devices(options: Options, target: Slice) -> None:
    """Refuses what no model would make right."""
    if (wanted := options.devices * options.data_parallel_size) > target.devices:
        raise InvalidArgument(f"the parallel sizes take {wanted} chips, and {target.name} has {target.devices}")


def _readable_here(gcloud: Gcloud, name: str, folder: Path) -> str | None:
    """Returns the name by which this machine can read a model's config, if it can.

    A bucket's files are copied with gcloud, whose login is the only one that this script asks for.
    """
    if not (url := bucket_url(name)):
        return None if name.startswith("/") else name

    def copy(file: str) -> bytes:
        result = gcloud.run("storage cat", [f"{url}/{file}"], capture_output=True)
        content = b"" if result.returncode else result.stdout
        if content:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(content)
        return content

    files = ["config.json"]
    if text := copy(MANIFEST):
        manifest = parse_manifest(text, name)
        files = [os.path.join(manifest.content, file) for file in manifest.small_checksums or files]
    else:
        copy(MODELOPT_CONFIG)  # which few models have
    return str(folder) if all(map(copy, files)) else None


@contextmanager
def _hub_token(token: str | None) -> Iterator[None]:
    """The token may be that of the last deploy, which this machine's environment does not have."""
    before = os.environ.get("HF_TOKEN", "")  # an empty one counts as none
    os.environ["HF_TOKEN"] = token or before
    try:
        yield
    finally:
        os.environ["HF_TOKEN"] = before
