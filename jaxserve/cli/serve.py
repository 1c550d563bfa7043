from argparse import Namespace

from jaxserve.cli.parser import given_model_options
from jaxserve.core.console import show_logs
from jaxserve.core.settings import load_options


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)
    show_logs(options.log_format)

    import uvloop

    from jaxserve.front.server import serve

    uvloop.run(serve(options))
