"""The `jaxserve` command. A command's module is imported only when it runs, so that `--help` is quick."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from jaxserve.cli.parser import build_parser
from jaxserve.utils.errors import Error
from jaxserve.utils.logs import show_error, show_logs

MISTAKE, FAILURE, INTERRUPTED, PIPE_CLOSED = 2, 1, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    show_logs()
    try:
        import_module(f"jaxserve.cli.{arguments.command}").run(arguments)
    except Error as error:
        show_error(error)
        return FAILURE if error.code == "INTERNAL" else MISTAKE
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # such as `| head`; Python would report it again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    return 0
