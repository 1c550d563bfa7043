"""Keeps web pages away from the server, unless their origin is allowed.

A page in the user's browser can reach a server on the user's machine in two ways. It can post across origins, and then
the `Origin` header names the page. Or it can point its own domain at this machine (DNS rebinding), and then the `Host`
header names that domain. A browser attaches a client certificate by itself, but never an API key.
"""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from jaxserve.config.options import Options
from jaxserve.utils.errors import Error, InvalidArgument, brief

# Public DNS cannot answer for these. The last two are how a container reaches the machine that it runs on.
LOCAL_NAME = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")


class BrowserPolicy:
    def __init__(self, options: Options) -> None:
        self.origins = _read_origins(options)
        self._hosts = _read_hosts(options)
        self._own_names = {*self._hosts, options.host.lower(), *map(_host_name, self.origins)}
        self._has_key_or_tls = bool(options.api_key or options.tls_cert)

    def check(self, host: str, origin: str | None, *, on_loopback: bool) -> None:
        """Raises unless a request with these headers, and with no valid key, may go on."""
        name = _host_name(f"//{host}")
        is_own = name in self._own_names or "*" in self._hosts or _is_local(name)
        # Beyond loopback a server goes by names that it cannot know. Nobody can register a name with no dot.
        if on_loopback and not (self._has_key_or_tls or is_own or "." not in name):
            raise Error(
                f"this server does not answer to the host {brief(name, 80)!r}; "
                "to serve behind a proxy, start it with --api-key or with --allowed-hosts and that name",
                "PERMISSION_DENIED",
            )
        if origin is None or "*" in self.origins or origin.lower() in self.origins:
            return
        is_same_origin = is_own and origin.lower().partition("://")[2] == host.lower()
        if not (is_same_origin or (_host_name(origin) in self._hosts and not _is_local(_host_name(origin)))):
            raise Error(
                f"pages of the origin {brief(origin, 80)!r} may not use this server; "
                "to let them, start it with --allowed-origins and that origin",
                "PERMISSION_DENIED",
            )


def _host_name(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return url


def _is_local(name: str) -> bool:
    """Says whether no stranger's DNS can stand behind the name. That holds for any IP address."""
    try:
        return bool(LOCAL_NAME.fullmatch(name) or ip_address(name))
    except ValueError:
        return False


def _read_origins(options: Options) -> list[str]:
    """Returns the allowed origins as a browser sends them. vLLM takes a JSON list, whose punctuation is dropped."""
    origins = [origin.strip('[]"').rstrip("/").lower() for origin in options.allowed_origins]
    if not all(re.fullmatch(r"\*|[a-z-]+://[^/*]+", origin) for origin in origins):
        raise InvalidArgument(
            "each of --allowed-origins must be *, or a scheme and a host such as http://localhost:3000"
        )
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def _read_hosts(options: Options) -> set[str]:
    """Returns the allowed host names. A scheme or a port is dropped, since only the name is compared."""
    hosts = {_host_name(host if "//" in host else f"//{host}") for host in options.allowed_hosts}
    if not all(re.fullmatch(r"\*|[\w.:-]+", host) for host in hosts):
        raise InvalidArgument("each of --allowed-hosts must be *, or a whole host name such as llm.example.com")
    return hosts
