"""The server's options and secrets. The VM keeps them, so that a deploy need name only what changes."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import msgspec
import yaml

from jaxserve.cli.parser import build_parser, given_model_options
from jaxserve.config.cluster import check_role
from jaxserve.config.options import Options, flag
from jaxserve.config.sources import load_options, with_values
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_text, user_path
from scripts.deploy.model import on_the_vm

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"
STOP_MARGIN_SECONDS = 15
_FILE_OPTIONS = "tls_cert", "tls_key", "tls_client_ca", "prefill_tls_ca", "chat_template"
_KEYS = "JAXSERVE_API_KEY", "JAXSERVE_HANDOFF_KEY"
_NOTHING = Options(model="")


class Settings(msgspec.Struct, frozen=True):
    values: dict[str, Any] = {}  # the options that differ from their defaults
    files: dict[str, str] = {}  # by the option that names each
    token: str | None = None

    @property
    def options(self) -> Options:
        return with_values(_NOTHING, self.values, "the last deploy (--reset forgets it)")

    @property
    def internal(self) -> bool:
        return self.options.host != LOOPBACK

    def folder(self) -> dict[str, bytes]:
        """The server's working folder."""
        texts = self.files | {
            "options.yaml": yaml.safe_dump(self.values),
            "hf-token": self.token or "",
            "stop-seconds": f"{self.options.drain_seconds + STOP_MARGIN_SECONDS:.0f}",
        }
        stored = msgspec.json.encode(self, order="sorted")
        return {name: text.encode() for name, text in texts.items()} | {"settings.json": stored}


class Changes:
    """The server's flags, as given here. Making one checks them, and reads the files that they name."""

    def __init__(self, flags: Sequence[str], internal: bool | None) -> None:
        for name in [name for name in os.environ if name.startswith("JAXSERVE_") and name not in _KEYS]:
            del os.environ[name]  # these are meant for a server on this machine
        self._flags, self._internal = given_model_options(build_parser().parse_args(["serve", *flags])), internal
        self._alone = given = load_options(self._flags, serving=True, base=_NOTHING)
        if given.host != LOOPBACK:
            raise InvalidArgument("leave out --host; --internal serves the VPC, and `tunnel` serves this machine")
        for name in filter(None, (given.model, given.tokenizer)):
            if not on_the_vm(name) and ("://" in name or name[0] in ".~" or user_path(name).is_dir()):
                raise InvalidArgument(f"cannot deploy {name}; give a Hugging Face id, gs:// or a full path on the VM")
        paths = {name: getattr(given, name) for name in _FILE_OPTIONS}
        self._files = {name: read_text(path) for name, path in paths.items() if path and "{" not in path}

    def applied_to(self, old: Settings) -> Settings:
        base = old.options
        if self._alone.model not in ("", base.model):  # these belong to the last model
            base = replace(base, revision=None, tokenizer=None, chat_template=None)
        if load_options(self._flags, serving=True, base=base).role != base.role:
            base = replace(base, prefill_server=(), prefill_tls_ca=None)
        options = load_options(self._flags, serving=True, base=base)
        if options.role == "both":  # a key that happens to be exported stays here
            options = replace(options, handoff_key=())
        if self._internal is not None:
            options = replace(options, host=EVERY_INTERFACE if self._internal else LOOPBACK)
        values = asdict(options) | {name: name for name in self._files}
        return Settings(
            {name: _plain(value) for name, value in values.items() if value != getattr(_NOTHING, name)},
            {name: text for name, text in (old.files | self._files).items() if values[name] == name},
            old.token,
        )


def check_complete(settings: Settings) -> None:
    options = settings.options
    if not options.model:
        raise InvalidArgument("give --model, with a Hugging Face id")
    if settings.internal and not options.api_key:
        raise InvalidArgument("--internal needs a key; try `export JAXSERVE_API_KEY=$(openssl rand -hex 24)`")
    if options.port == options.http_port or min(options.port, options.http_port) < 1024:
        raise InvalidArgument("--port and --http-port must differ, and each be 1024 or more")
    tls = {name for name in settings.files if name.startswith("tls_")}
    if tls and (missing := {"tls_cert", "tls_key"} - tls):
        raise InvalidArgument(f"TLS needs {flag(min(missing))} too")
    check_role(options)
    if options.role == "prefill" and not settings.internal:
        raise InvalidArgument("--role prefill needs --internal, or no decode server can reach it")


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
