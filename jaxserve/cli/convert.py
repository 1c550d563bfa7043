"""`jaxserve convert` writes a model as an Orbax checkpoint."""

from argparse import Namespace

from jaxserve.cli.parser import given_model_options
from jaxserve.config.sources import load_options


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)

    import jax

    jax.config.update("jax_platforms", "cpu")  # so that it can run beside a server, which has the accelerator

    from jaxserve.tools.convert import convert

    manifest = convert(options, arguments.folder, overwrite=arguments.overwrite)
    size = f"{sum(manifest.files.values()) / 1e6:,.0f} MB"
    print(f"Wrote {arguments.folder}: {size}, quantization {manifest.quantization}. Give it to `jaxserve serve`.")
