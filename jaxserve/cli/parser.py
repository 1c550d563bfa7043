"""The commands' flags, made from the fields of `Options` and `SamplingParams`."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any, NoReturn

from jaxserve.cli import load_flags
from jaxserve.config.options import (
    ADAPTERS,
    DEFAULT_MODEL,
    GROUPS,
    NEEDLESS_SWITCHES,
    SERVE_ONLY,
    SERVER,
    NamedPaths,
    Options,
    Words,
    flag,
)
from jaxserve.config.sources import choices, is_switch, spellings
from jaxserve.core.params import CONSTRAINTS, SamplingParams
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.version import VERSION

_SOURCES = "Engine options may also come from JAXSERVE_* variables, such as JAXSERVE_MAX_NUM_SEQS, or from --config."
_KERNEL_OPTIONS = {"model", "revision", "download_dir", "dtype", "tensor_parallel_size", "page_size"}
_KERNEL_OPTIONS |= {"attention", "tile_file"}
_CONVERT_OPTIONS = {"revision", "download_dir", "dtype", "quantization", "tokenizer", "chat_template", "load_format"}
_NOT_MODELLED = {"role", "coordinator", "num_hosts", "host_index", "prefill_server", "prefill_tls_ca"}
_NOT_MODELLED |= {"handoff_key", "handoff_seconds"}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)  # or a new flag could break someone's shortened one

    def parse_known_args(self, *arguments: Any, **settings: Any) -> Any:
        """A command refuses what it does not know itself, so that the error points to its own help."""
        namespace, unknown = super().parse_known_args(*arguments, **settings)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxserve: error: {message}\nSee `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxserve", description="An LLM serving engine in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxserve {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, operands: str, help: str, epilog: str = _SOURCES) -> argparse.ArgumentParser:
        usage = " ".join(["jaxserve", name, *operands.split(), "[options]"])
        return commands.add_parser(name, help=help, description=help, usage=usage, epilog=epilog)

    serve = command("serve", "[MODEL]", "Serve a model over gRPC and HTTP.")
    serve.add_argument("operand", nargs="?", metavar="MODEL", help=f"the same as --model (default: {DEFAULT_MODEL})")
    _add_options(serve, GROUPS)

    generate = command("generate", "[PROMPT ...]", "Continue prompts, in this process or on a server.")
    generate.add_argument("prompts", nargs="*", metavar="PROMPT", help="text to continue; it streams to the terminal")
    generate.add_argument("--input", metavar="FILE", help="read requests from .txt, .jsonl or .csv; gives JSON Lines")
    generate.add_argument("--output", metavar="FILE", help="write each result as it ends; run again to resume")
    generate.add_argument(
        "--discard-stale", action="store_true", help="drop what --output has of other rows, flags or models"
    )
    generate.add_argument("--json", action="store_true", help="print JSON Lines for PROMPTs too")
    generate.add_argument("--chat", action="store_true", help="send each text as a user's message")

    chat = command("chat", "", "Hold a conversation, in this process or with a server.")
    chat.add_argument("--system", metavar="TEXT", help="a system message")

    for talker, left_out in (generate, ()), (chat, ("n", "logprobs", "prompt_logprobs")):
        talker.add_argument("--server", metavar="HOST:PORT", help="use a running server, and load no model")
        talker.add_argument("--adapter", metavar="NAME", default="", help="answer with this LoRA adapter")
        _add_connection(talker)
        _add_sampling(talker, left_out)
        _add_options(talker, [group for group in GROUPS if group not in SERVE_ONLY], left_out=["seed"])

    bench = command("bench", "", "Measure a running server under load.", epilog="")
    load_flags.add_bench(bench)
    _add_connection(bench)
    help = "Check, time and tune the attention kernel on this machine's chip, and save its tile sizes for the server."
    kernels = bench.add_subparsers(title="or, with no server", metavar="kernels").add_parser(
        "kernels", prog="jaxserve bench kernels", help=help, description=help, epilog=_SOURCES
    )
    kernels.set_defaults(command="kernels")
    kernels.add_argument("operand", nargs="?", metavar="MODEL", help="whose heads to use; no weights are fetched")
    kernels.add_argument("--no-tune", dest="tune", action="store_false", help="time the sizes in use, and save none")
    _add_options(kernels, GROUPS, left_out={entry.name for entry in fields(Options)} - _KERNEL_OPTIONS)

    convert = command("convert", "MODEL DIR", "Write a model as an Orbax checkpoint that `serve` loads.")
    convert.add_argument("operand", metavar="MODEL", help="a Hugging Face id, or a folder here or under gs://")
    convert.add_argument("folder", metavar="DIR", help="a new folder, here or under gs://")
    convert.add_argument("--overwrite", action="store_true", help="replace a converted checkpoint that is in DIR")
    _add_options(convert, GROUPS, left_out={entry.name for entry in fields(Options)} - _CONVERT_OPTIONS)

    simulate = command("simulate", "[MODEL]", "Run the scheduler on a modelled chip.")
    simulate.add_argument("operand", nargs="?", metavar="MODEL", help="any model's id, folder or config.json")
    load_flags.add_simulate(simulate)
    _add_options(simulate, GROUPS, left_out={"seed", *_NOT_MODELLED})

    plan = command("plan", "[MODEL] (--tpu SLICE | --gpu GPUS)", "Find whether a model fits chips, without them.")
    plan.add_argument("operand", nargs="?", metavar="MODEL", help="a model's id, folder or config.json")
    chips = plan.add_mutually_exclusive_group(required=True)
    chips.add_argument("--tpu", metavar="SLICE", help="such as v6e-8, v5litepod-4, v5p-16 or tpu7x-8")
    chips.add_argument("--gpu", metavar="GPUS", help="h100 or h200, or several as in h100x4")
    plan.add_argument("--no-compile", dest="compile", action="store_false", help="estimate, with no compiler")
    plan.add_argument("--json", metavar="FILE", help="write every figure")
    _add_options(plan, [group for group in GROUPS if group != SERVER], left_out=_NOT_MODELLED)
    return parser


def _add_options(parser: argparse.ArgumentParser, groups: Collection[str], left_out: Collection[str] = ()) -> None:
    parser.add_argument("--config", dest="option.config", metavar="FILE", help="read options from TOML or YAML")
    for name in NEEDLESS_SWITCHES:
        parser.add_argument(flag(name), action="store_true", help=argparse.SUPPRESS)
    sections = {group: parser.add_argument_group(f"{group} options") for group in groups}
    for option in fields(Options):
        if option.metadata["group"] not in sections or option.name in left_out:
            continue
        add = sections[option.metadata["group"]].add_argument
        help = option.metadata["help"]
        dest = f"option.{option.name}"
        if is_switch(option):
            for const, text in (True, help), (False, f"do not {help}"):
                names = [flag(name) for name, spelling in spellings(option).items() if spelling.negated != const]
                shown = argparse.SUPPRESS if const == bool(option.default) else text
                add(*names, dest=dest, action="store_const", const=const, help=shown)
            continue
        metavar = "{" + ",".join(choices(option)) + "}" if choices(option) else option.name.split("_")[-1].upper()
        default = "" if option.default in (None, ()) else f" (default: {option.default})"
        settings: dict[str, Any] = {"action": "append" if option.type is Words else "store", "metavar": metavar}
        if option.metadata["group"] == ADAPTERS and option.type in (Words, NamedPaths):  # as vLLM takes them
            settings = {"action": "extend", "nargs": "+", "metavar": "NAME" if option.type is Words else "NAME=PATH"}
        add(*map(flag, spellings(option)), dest=dest, help=help + default, **settings)


def _add_connection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reaching --server").add_argument
    add("--api-key", dest="connection.api_key", metavar="KEY", help="its key (default: JAXSERVE_API_KEY)")
    add("--tls", dest="connection.tls", action="store_const", const=True, help="use TLS, and trust public authorities")
    for name, help in (
        ("tls_ca", "use TLS, and trust these PEM certificates"),
        ("tls_cert", "this client's PEM certificate, for mutual TLS"),
        ("tls_key", "its PEM private key"),
    ):
        add(flag(name), dest=f"connection.{name}", metavar="FILE", help=help)


def _add_sampling(parser: argparse.ArgumentParser, left_out: Collection[str]) -> None:
    group = parser.add_argument_group("sampling", "Unset values come from the model's generation_config.json.")
    lists: dict[str, dict[str, Any]] = {
        "stop": {"action": "append", "metavar": "TEXT"},
        "stop_token_ids": {"action": "extend", "type": _ids, "metavar": "ID,ID"},
        "bad_words": {"action": "append", "metavar": "TEXT"},
        "allowed_token_ids": {"action": "extend", "type": _ids, "metavar": "ID,ID"},
        "logit_bias": {"action": "append", "type": _bias, "metavar": "ID=BIAS"},
        **{name: {"metavar": "TEXT"} for name in CONSTRAINTS},
    }
    for entry in fields(SamplingParams):
        if entry.name in left_out:
            continue
        if entry.metadata["range"]:
            settings = {"type": entry.metadata["range"].kind, "metavar": "N"}
        else:
            settings = lists.get(entry.name, {"action": argparse.BooleanOptionalAction})
        group.add_argument(flag(entry.name), dest=f"sampling.{entry.name}", help=entry.metadata["help"], **settings)


def _ids(text: str) -> list[int]:
    try:
        return [int(id) for id in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("expected token ids, such as 2,13") from None


def _bias(text: str) -> tuple[int, float]:
    id, _, bias = text.partition("=")
    try:
        return int(id), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError("expected a token id and a number, such as 198=-100") from None


def given(arguments: argparse.Namespace, prefix: str) -> dict[str, Any]:
    entries = vars(arguments).items()
    return {
        name.removeprefix(prefix): value for name, value in entries if name.startswith(prefix) and value is not None
    }


def given_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return given(arguments, "option.")


def given_model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the options that were given to a command which takes MODEL, with that among them."""
    values = given_options(arguments)
    if arguments.operand and values.setdefault("model", arguments.operand) != arguments.operand:
        raise InvalidArgument(f"two models are given, {arguments.operand} and --model {values['model']}; keep one")
    return values


def given_sampling(arguments: argparse.Namespace) -> SamplingParams:
    values = given(arguments, "sampling.")
    if "logit_bias" in values:
        values["logit_bias"] = dict(values["logit_bias"])
    return SamplingParams(**values)
