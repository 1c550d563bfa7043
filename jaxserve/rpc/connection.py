"""Opens a client's channels to a server, with its key and TLS."""

import os
from collections.abc import Iterable
from typing import Any

import grpc

from jaxserve.config.sources import check_key
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_text

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # a long prompt's logprobs
    ("grpc.keepalive_time_ms", 30_000),  # so that a stream from a vanished machine ends
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    def __init__(
        self,
        address: str,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: str | None = None,
        tls_cert: str | None = None,
        tls_key: str | None = None,
    ) -> None:
        self.address = address
        if api_key is None:  # the server's variable, which may list several
            api_key = os.environ.get("JAXSERVE_API_KEY", "").partition(",")[0] or None
        self.metadata = () if api_key is None else (("authorization", f"Bearer {check_key('the API key', api_key)}"),)
        if (tls_cert is None) != (tls_key is None):
            raise InvalidArgument("a client's TLS certificate and its key go together; give both")
        files = tls_ca, tls_key, tls_cert
        secure = tls or any(path is not None for path in files)
        self._credentials = grpc.ssl_channel_credentials(*map(_pem, files)) if secure else None

    def open(self, api: Any = grpc, more_options: Iterable[tuple[str, Any]] = ()) -> Any:
        """Returns a channel of `grpc` or of `grpc.aio`. Each call on it needs `metadata`."""
        if self._credentials:
            return api.secure_channel(self.address, self._credentials, [*_OPTIONS, *more_options])
        return api.insecure_channel(self.address, [*_OPTIONS, *more_options])


def _pem(path: str | None) -> bytes | None:
    if path is None:
        return None
    if "-----BEGIN " not in (text := read_text(path)):
        raise InvalidArgument(f"{path} is not a PEM file")
    return text.encode()
