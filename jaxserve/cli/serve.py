from argparse import Namespace

from jaxserve.cli.parser import given_options
from jaxserve.core.errors import InvalidArgument
from jaxserve.core.settings import load_options


def run(arguments: Namespace) -> None:
    given = given_options(arguments)
    if arguments.operand and given.setdefault("model", arguments.operand) != arguments.operand:
        raise InvalidArgument(f"two models are given, {arguments.operand} and --model {given['model']}; keep one")
    options = load_options(given, serving=True)

    import uvloop

    from jaxserve.front.server import serve

    uvloop.run(serve(options))
