from argparse import Namespace

from jaxserve.cli.parser import given_model_options
from jaxserve.core.settings import load_options


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)

    import uvloop

    from jaxserve.front.server import serve

    uvloop.run(serve(options))
