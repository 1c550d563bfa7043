"""The server under test: how ghz reaches it, and how we do."""

import http.client
import re
import ssl
import urllib.request
from dataclasses import dataclass, field
from typing import Any

import grpc

from jaxserve.core.errors import Error, InvalidArgument, brief
from jaxserve.core.files import read_text
from jaxserve.v1 import inference_pb2 as pb
from jaxserve.v1.inference_pb2_grpc import InferenceServiceStub
from scripts.ghz.figures import Counts, parse_metrics

PATIENCE = 10  # seconds


@dataclass(frozen=True)
class Target:
    address: str
    http_port: int
    api_key: str = field(default="", repr=False)
    tls: bool = False
    ca: str = ""
    cert: str = ""
    key: str = ""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", self.address):
            raise InvalidArgument(f"--server must be HOST:PORT, not {self.address!r}")
        if not re.fullmatch(r"[!-~]*", self.api_key) or "{{" in self.api_key:  # ghz reads that as a template
            raise InvalidArgument("JAXSERVE_API_KEY must be ASCII, with no spaces and no {{")
        if bool(self.cert) != bool(self.key):
            raise InvalidArgument("--tls-cert and --tls-key go together")

    def aim(self, config: dict[str, Any]) -> dict[str, Any]:
        """A ghz config that reaches this server. It holds the key."""
        aimed = {"host": self.address, "insecure": not self.tls, "cacert": self.ca, "cert": self.cert, "key": self.key}
        return config | aimed | {"metadata": config.get("metadata", {}) | self._headers}

    def model(self) -> str:
        """Also finds a wrong address, key or certificate at once, where ghz would fail every call for a minute."""
        try:
            with self._channel() as channel:
                ask = InferenceServiceStub(channel).GetInfo
                return ask(pb.GetInfoRequest(), timeout=PATIENCE, metadata=tuple(self._headers.items())).model
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                problem = "refuses the key" if self.api_key else "needs a key"
                raise InvalidArgument(f"{self.address} {problem}; put the right one in JAXSERVE_API_KEY") from None
            remedy = "start the server and wait for SERVING, or check --server and the --tls options"
            raise InvalidArgument(f"cannot use {self.address}: {brief(error.details())}\n{remedy}") from None

    def scrape(self) -> Counts:
        url = f"{'https' if self.tls else 'http'}://{self.address.rpartition(':')[0]}:{self.http_port}/metrics"
        tls = urllib.request.HTTPSHandler(context=self._context() if self.tls else None)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(url, timeout=PATIENCE) as reply:
                return parse_metrics(reply.read().decode())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Error(f"cannot read {url}: {brief(getattr(error, 'reason', error))}", "UNAVAILABLE") from None

    @property
    def _headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def _channel(self) -> grpc.Channel:
        if not self.tls:
            return grpc.insecure_channel(self.address)
        pems = [read_text(path).encode() if path else None for path in (self.ca, self.key, self.cert)]
        self._context()  # gRPC would not say which file is wrong
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(*pems))

    def _context(self) -> ssl.SSLContext:
        problem = f"--tls-ca {self.ca} holds no PEM certificate"
        try:
            context = ssl.create_default_context(cafile=self.ca or None)
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which gRPC and ghz are not
            problem = f"{self.cert} and {self.key} are not a PEM certificate and its unencrypted key"
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            raise InvalidArgument(problem) from None
        return context
