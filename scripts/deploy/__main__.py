"""The flags of `scripts/tpu-vm`."""

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from jaxserve.utils.errors import Error, InvalidArgument
from scripts.deploy import commands, say
from scripts.deploy.machines import TPUS

_SERVER_FLAGS = (
    "Any other flag is one of `jaxserve serve`, such as --max-num-seqs or --config, and is kept for later "
    "deploys. Secrets come from the variables HF_TOKEN, JAXSERVE_API_KEY and JAXSERVE_HANDOFF_KEY."
)
_DRY_RUN = "print the gcloud commands, and run none"
_SECRET_FLAGS = {"--api-key": "JAXSERVE_API_KEY", "--handoff-key": "JAXSERVE_HANDOFF_KEY", "--hf-token": "HF_TOKEN"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InvalidArgument(f"{message}\nSee `{self.prog} --help`.")


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not (found := re.fullmatch(pattern, text)):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return found[1]

    return read


def _number(most: int, least: int = 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return read


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="scripts/tpu-vm", description="Runs jaxserve on a Cloud TPU VM. See docs/deploy.md.")
    parser.add_argument("--dry-run", action="store_true", help=_DRY_RUN)
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    name = _matching(r"([a-z](?:[-a-z0-9]{0,56}[a-z0-9])?)", "up to 58 small letters, digits and hyphens")

    def command(word: str, help: str, epilog: str = "") -> Callable[..., object]:
        add = choices.add_parser(word, help=help, description=help, epilog=epilog).add_argument
        add("name", type=name, metavar="NAME", help="the VM's name")
        add("--zone", help="such as us-east5-b (default: gcloud's)")
        add("--project", help="a project id (default: gcloud's)")
        add("--dry-run", action="store_true", default=argparse.SUPPRESS, help=_DRY_RUN)
        if word == "create":
            add("--tpu", required=True, metavar="TYPE", help=f"one of {', '.join(TPUS)}")
            add("--queued", action="store_true", help="rent a single v6e or v5p host through the Cloud TPU API's queue")
        else:
            add("--tpu", metavar="TYPE", help="for --dry-run alone: the type that it supposes (default: v6e-4)")
            add("--queued", action="store_true", help="for --dry-run alone: suppose a queued resource")
        return add

    create = command("create", "Rent a TPU VM or a slice, and start the server on it.", _SERVER_FLAGS)
    create("--spot", action="store_true", help="use cheaper capacity, which Google may take back")
    bucket = _matching(r"(?:gs://)?([a-z0-9][-_.a-z0-9]+)/?", "a bucket's name, with no folder")
    create("--bucket", type=bucket, help="give the VM write access to this bucket")
    create("--service-account", metavar="EMAIL", help="the VM's identity (default: Compute Engine's)")
    create("--network", default="default", help="a VPC network (default: default)")
    create("--subnet", help="a subnet of it")

    for add in create, command("deploy", "Install this checkout, or change the server's options.", _SERVER_FLAGS):
        add("--model", metavar="ID", help="a Hugging Face id; needed the first time")
        add("--internal", action=argparse.BooleanOptionalAction, help="serve the VPC, with a key")
        add("--disk-gb", type=_number(65536), metavar="N", help="grow the disk to this size (default: from the model)")
        add("--reset", action="store_true", help="forget the options and keys of earlier deploys")

    command("status", "Show the VM and the server's health. Exits with 0 only if it is serving.")

    logs = command("logs", "Print the server's log.")
    logs("-n", "--lines", type=_number(10**9), default=200, metavar="N", help="how many (default: 200)")
    logs("-f", "--follow", action="store_true", help="go on printing new lines")
    logs("--host-index", type=_number(999, 0), default=0, metavar="N", help="which host of a slice (default: 0)")

    tunnel = command("tunnel", "Forward the server's ports to this machine, until Ctrl-C.")
    tunnel("--port", type=_number(65535), help="the local gRPC port (default: the server's)")
    tunnel("--http-port", type=_number(65535), help="the local HTTP port (default: the server's)")

    delete = command("delete", "Give the VM back, and delete its disk.")
    delete("--keep-disk", action="store_true", help="keep weights, compile cache and options for a later create")
    delete("--yes", action="store_true", help="do not ask")
    return parser


def _read(words: list[str]) -> argparse.Namespace:
    for word in words:
        if variable := _SECRET_FLAGS.get(word.partition("=")[0]):
            raise InvalidArgument(f"others can read a command line, so put the secret in the variable {variable}")
    parser = _parser()
    arguments, others = parser.parse_known_args(words)
    if arguments.command in ("create", "deploy"):
        model = [f"--model={arguments.model}"] if arguments.model is not None else []
        arguments.server_flags = [word for word in others if word != "--"] + model
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if (arguments.tpu or arguments.queued) and arguments.command != "create" and not arguments.dry_run:
        raise InvalidArgument(
            "a VM is found by its name, and its type cannot change; for another --tpu or --queued, run "
            "`delete --keep-disk` and then `create`"
        )
    return arguments


def main(words: list[str]) -> int:
    try:
        arguments = _read(words)
        getattr(commands, arguments.command)(arguments)
    except Error as error:
        say(f"error: {error}")
        return 2 if isinstance(error, InvalidArgument) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        if "deploy" in words[:2]:
            say("an install that has begun goes on, but on a slice only its step does; see `scripts/tpu-vm status`")
        elif "create" in words[:2]:
            say("what was rented so far stays rented; run this again to go on, or `scripts/tpu-vm delete` to end it")
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
