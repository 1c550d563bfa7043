"""`jaxserve serve` starts the server."""

from argparse import Namespace

from jaxserve.cli.parser import given_model_options
from jaxserve.config.sources import load_options
from jaxserve.utils.logs import show_logs


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)
    show_logs(options.log_format)

    import uvloop

    from jaxserve.server.main import serve

    uvloop.run(serve(options))
