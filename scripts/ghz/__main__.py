"""Loads a running server with ghz, fails if a call fails, and adds TTFT and tokens a second from its metrics."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import user_path
from jaxserve.utils.logs import show_error
from scripts.ghz.run import find_ghz, run_ghz
from scripts.ghz.scenario import READY, Scenario
from scripts.ghz.target import Target
from scripts.ghz.verdict import as_text, judge


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{message}; see --help")


def _whole(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}")
        return int(text)

    return parse


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser("scripts/loadtest", description=__doc__, epilog="The server's key is read from JAXSERVE_API_KEY.")
    add = parser.add_argument
    add("scenario", nargs="?", default="steady", help=f"{', '.join(READY)}, or a ghz config in JSON (default: steady)")
    add("--server", default="localhost:50051", metavar="HOST:PORT", help="its gRPC address (default: %(default)s)")
    add("--http-port", type=_whole(65535), default=8000, metavar="PORT", help="of /metrics (default: %(default)s)")
    add("--duration", type=_whole(10**6), metavar="SECONDS", help="for how long calls are started")
    add("--rate", type=_whole(10**6), metavar="N", help="calls a second")
    add("--concurrency", type=_whole(10**5), metavar="N", help="calls at once; for a ramp, at its top")
    add("--json", type=user_path, metavar="FILE", help="also write the result here")
    add("--tls", action="store_true", help="use TLS; any of the next three implies it")
    for name, help in (
        ("ca", "trust these certificates, and not the system's"),
        ("cert", "this client's certificate, for mutual TLS"),
        ("key", "its private key"),
    ):
        add(f"--tls-{name}", type=os.path.expanduser, default="", metavar="PEM", help=help)
    return parser.parse_args(argv)


def _check_output(path: Path, scenario: str) -> None:
    if path.resolve() == user_path(scenario).resolve():
        raise InvalidArgument(f"--json {path} would overwrite the config; choose a new name")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidArgument(f"--json {path} is not a file that can be written")


def _load(arguments: argparse.Namespace) -> bool:
    scenario = Scenario(arguments.scenario, arguments.duration, arguments.rate, arguments.concurrency)
    tls = arguments.tls, arguments.tls_ca, arguments.tls_cert, arguments.tls_key
    target = Target(arguments.server, arguments.http_port, *tls)
    if arguments.json:
        _check_output(arguments.json, arguments.scenario)
    ghz, model = find_ghz(), target.model()
    try:
        before = target.scrape()
    except Error as error:
        raise InvalidArgument(f"{error}; check --http-port") from None
    length = scenario.config.get("duration", "a number of calls")
    print(f"Loading {model} at {target.address}: {arguments.scenario}, for {length}", file=sys.stderr)
    verdict = judge(run_ghz(ghz, scenario, target, before), scenario)
    print(as_text(verdict))
    if arguments.json:
        result = {"scenario": arguments.scenario, "model": model} | asdict(verdict)
        arguments.json.write_text(json.dumps(result, indent=2) + "\n")
    return not verdict.failures


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return 0 if _load(_parse(argv)) else 1
    except Error as error:
        show_error(error)
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP:  # so that ghz and the file with the key go too
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    sys.exit(main())
