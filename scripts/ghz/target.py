"""The server under test: how ghz reaches it, and how we do."""

import http.client
import re
import ssl
import urllib.request
from typing import Any

import grpc

from jaxserve.rpc.connection import Connection
from jaxserve.utils.errors import Error, InvalidArgument, brief
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from scripts.ghz.figures import Counts, parse_metrics

PATIENCE = 10  # seconds


class Target:
    def __init__(self, address: str, http_port: int, tls: bool, ca: str, cert: str, key: str) -> None:
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", address):
            raise InvalidArgument(f"--server must be HOST:PORT, not {address!r}")
        self.address, tls = address, tls or bool(ca or cert or key)
        self._connection = Connection(address, None, tls, ca or None, cert or None, key or None)
        if "{{" in str(self._connection.metadata):
            raise InvalidArgument("ghz would take the {{ in JAXSERVE_API_KEY for a template; use another key")
        self._ghz_keys = {"host": address, "insecure": not tls, "cacert": ca, "cert": cert, "key": key}
        self._url = f"{'https' if tls else 'http'}://{address.rpartition(':')[0]}:{http_port}/metrics"
        https = urllib.request.HTTPSHandler(context=_tls_context(ca, cert, key) if tls else None)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def aim(self, config: dict[str, Any]) -> dict[str, Any]:
        """A ghz config that reaches this server. It holds the key."""
        return config | self._ghz_keys | {"metadata": config.get("metadata", {}) | dict(self._connection.metadata)}

    def model(self) -> str:
        """Also finds a wrong address, key or certificate at once, where ghz would fail every call for a minute."""
        metadata = self._connection.metadata
        try:
            with self._connection.open() as channel:
                return InferenceServiceStub(channel).GetInfo(pb.GetInfoRequest(), PATIENCE, metadata).model
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                problem = "refuses the key" if metadata else "needs a key"
                raise InvalidArgument(f"{self.address} {problem}; put the right one in JAXSERVE_API_KEY") from None
            remedy = "start the server and wait for SERVING, or check --server and the --tls options"
            raise InvalidArgument(f"cannot use {self.address}: {brief(error.details())}\n{remedy}") from None

    def scrape(self) -> Counts:
        try:
            with self._opener.open(self._url, timeout=PATIENCE) as reply:
                return parse_metrics(reply.read().decode())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Error(f"cannot read {self._url}: {brief(getattr(error, 'reason', error))}", "UNAVAILABLE") from None


def _tls_context(ca: str, cert: str, key: str) -> ssl.SSLContext:
    problem = f"--tls-ca {ca} holds no PEM certificate"
    try:
        context = ssl.create_default_context(cafile=ca or None)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse certificates that ghz accepts
        problem = f"{cert} and {key} are not a PEM certificate and its unencrypted key"
        if cert:
            context.load_cert_chain(cert, key, password="")
    except ssl.SSLError:
        raise InvalidArgument(problem) from None
    return context
