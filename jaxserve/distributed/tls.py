"""Mutual TLS between the hosts of a group, with nothing to set up.

Each host makes a key and a certificate when it starts. The certificates go round through the devices, and a host trusts
those alone. No private key leaves its host, so whoever overhears that exchange still cannot read the link.
"""

import secrets
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime
from tempfile import NamedTemporaryFile

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption, Encoding, PrivateFormat

# A certificate ends with its process, so its dates need only allow for any host's clock.
VALID_FROM, VALID_UNTIL = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


class Identity:
    """One host's private key, and its self-signed certificate in PEM."""

    def __init__(self) -> None:
        self._key = Ed25519PrivateKey.generate()
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"jaxserve host {secrets.token_hex(8)}")])
        builder = x509.CertificateBuilder().subject_name(name).issuer_name(name)
        builder = builder.public_key(self._key.public_key()).serial_number(x509.random_serial_number())
        builder = builder.not_valid_before(VALID_FROM).not_valid_after(VALID_UNTIL)
        self.certificate = builder.sign(self._key, None).public_bytes(Encoding.PEM).decode()

    def context(self, trusted: Iterable[str], *, server: bool) -> ssl.SSLContext:
        """Returns a context that shows this identity, and accepts only a peer with one of the trusted certificates."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata="".join(trusted))
        password = secrets.token_hex().encode()  # `ssl` reads a key only from a file, which must not give it away
        key = self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password))
        with NamedTemporaryFile(buffering=0) as file:
            file.write(key + self.certificate.encode())
            context.load_cert_chain(file.name, password=password)
        return context
