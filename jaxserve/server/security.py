"""Decides who may connect, and which tenant a caller is, by API keys and TLS."""

import hmac
import logging
import ssl
from collections.abc import Sequence
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple, NoReturn

from jaxserve.config.options import Options
from jaxserve.processing.tenants import certificate_name, key_name
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_text, user_path

logger = logging.getLogger(__name__)

BEARER_HEADER = "authorization: Bearer KEY"


class Keys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._names = {_digest(key): key_name(key) for key in keys}

    def accept(self, key: str) -> bool:
        return not self._names or bool(self.find(key))

    def find(self, key: str) -> bytes:
        """Returns the digest of the key if it is one of ours, and otherwise nothing.

        Digests are compared, and all of them, so the time tells neither a key's length nor which one is near.
        """
        given = _digest(key)
        matches = sum(hmac.compare_digest(given, digest) for digest in self._names)
        return given if matches else b""

    def tenant(self, key: str, certificate: bytes) -> str:
        """Names the caller by its key and its client certificate in DER. Callers with neither share the name ""."""
        names = self._names.get(self.find(key)), certificate and certificate_name(certificate)
        return "+".join(name for name in names if name)


def bearer_key(authorization: str) -> str:
    """Returns the key in the value of an `authorization` header, or "" if its scheme is another."""
    scheme, _, key = authorization.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


class Tls(NamedTuple):
    """The server's credentials, as PEM for gRPC and as a context for HTTP."""

    certificate: bytes
    key: bytes
    client_ca: bytes | None
    context: ssl.SSLContext


def read_tls(options: Options) -> Tls | None:
    """Reads the TLS files and checks them, since gRPC would only say that it cannot bind."""
    certificate = options.tls_cert
    key = options.tls_key
    client_ca = options.tls_client_ca
    if certificate is None and key is None and client_ca is None:
        return None
    if not (certificate and key) or client_ca == "":
        raise InvalidArgument("TLS needs both --tls-cert and --tls-key, and each TLS option must name a file")

    def no_password() -> NoReturn:
        raise InvalidArgument(f"--tls-key {key} is encrypted; give one with no passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls = Tls(_pem(certificate), _pem(key), _pem(client_ca) if client_ca else None, context)
    try:
        context.load_cert_chain(user_path(certificate), user_path(key), no_password)
    except ssl.SSLError:
        raise InvalidArgument(f"{certificate} and {key} are not a PEM certificate and its private key") from None
    if client_ca:
        try:
            context.load_verify_locations(user_path(client_ca))
        except ssl.SSLError:
            raise InvalidArgument(f"--tls-client-ca {client_ca} holds no PEM certificate") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return tls


def _pem(path: str) -> bytes:
    return read_text(path).encode()


def warn_if_exposed(options: Options, address: str) -> None:
    if not (ip_address(address).is_loopback or options.api_key or options.tls_client_ca):
        logger.warning("Anyone who can reach %s can use this server; set --api-key or --tls-client-ca", options.host)
