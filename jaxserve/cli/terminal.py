"""What the commands share: whom they talk to, and how text is shown."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any, TextIO

from jaxserve.cli.parser import given, given_options
from jaxserve.config.options import flag
from jaxserve.core.outputs import Chunk
from jaxserve.generator import TextGenerator
from jaxserve.utils.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from jaxserve.client import Client

# A model can be made to write escape sequences, which a terminal would obey.
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


def checked_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the engine options, after refusing any flag that --server, or its absence, leaves with no effect."""
    options = given_options(arguments)
    if arguments.server is None:
        if misplaced := given(arguments, "connection."):
            raise InvalidArgument(f"{flag(next(iter(misplaced)))} has no effect without --server")
    elif options:
        raise InvalidArgument(f"{flag(next(iter(options)))} has no effect with --server; give it to `jaxserve serve`")
    return options


def connect(arguments: Namespace) -> TextGenerator:
    options = checked_options(arguments)
    if arguments.server is None:
        from jaxserve.llm import LLM

        return LLM(**options)
    return open_client(arguments.server, arguments)


def open_client(address: str, arguments: Namespace) -> "Client":
    if not address.rpartition(":")[2].isdigit() or "/" in address:
        raise InvalidArgument(f"--server must be HOST:PORT, such as localhost:50051, not {address!r}")
    from jaxserve.client import Client

    client = Client(address, **given(arguments, "connection."))
    try:
        client.info()
    except Error as error:
        if error.code == "UNAUTHENTICATED":
            raise InvalidArgument(f"{address} needs the right key; set JAXSERVE_API_KEY or --api-key") from None
        advice = "Start a server with `jaxserve serve`, and wait for SERVING. One with TLS needs --tls or --tls-ca."
        raise Error(f"{error}\n{advice}", error.code) from None
    return client


def show(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    text = text.encode(file.encoding, "replace").decode(file.encoding)
    print(text.translate(_VISIBLE) if file.isatty() else text, end="", file=file, flush=True)


def show_chunk(chunk: Chunk) -> None:
    """A model's thinking goes to stderr, so that stdout has the answer alone."""
    show(chunk.reasoning, sys.stderr)
    show(chunk.text)
