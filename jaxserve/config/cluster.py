"""The options by which a server works with other processes, and which of them go together."""

import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument, brief

HOST_LOST = 75  # an engine's exit status


class Hosts(NamedTuple):
    coordinator: str
    count: int  # type: ignore[assignment]
    index: int  # type: ignore[assignment]

    @property
    def leader(self) -> str:
        return self.coordinator.rpartition(":")[0].strip("[]")

    @property
    def bind_host(self) -> str:
        """This is loopback if the hosts meet there, or else every interface, since a host may not know its name."""
        with suppress(ValueError):
            return self.leader if ip_address(self.leader).is_loopback else ""
        return "127.0.0.1" if self.leader == "localhost" else ""


def given_hosts(options: Options) -> Hosts | None:
    if options.coordinator and (options.num_hosts or 1) > 1:
        return Hosts(options.coordinator, options.num_hosts or 1, options.host_index or 0)
    return None


def check_cluster(options: Options) -> None:
    count = options.num_hosts or 1
    given = [value is not None for value in (options.coordinator, options.num_hosts, options.host_index)]
    mistakes = {
        "--coordinator, --num-hosts and --host-index go together; give all three": any(given)
        and not all(given)
        and options.num_hosts != 1,
        f"--host-index counts from 0, so it must be below --num-hosts {count}": (options.host_index or 0) >= count,
        "--data-parallel-size works on one host; put several groups of hosts behind a proxy": count > 1
        and options.data_parallel_size > 1,
    }
    _refuse(mistakes, "--coordinator", [options.coordinator])
    check_role(options)


def check_role(options: Options) -> None:
    role = options.role
    mistakes = {
        "--role decode needs at least one --prefill-server HOST:PORT": role == "decode" and not options.prefill_server,
        "--prefill-server and --prefill-tls-ca are for --role decode": role != "decode"
        and (options.prefill_server or options.prefill_tls_ca),
        f"--role {role} needs a --handoff-key or JAXSERVE_HANDOFF_KEY, which both roles share": role != "both"
        and not options.handoff_key,
        f"--role {role} needs --swap-space above 0, since handoffs wait there": role != "both"
        and not options.swap_space,
    }
    _refuse(mistakes, "--prefill-server", options.prefill_server)


def _refuse(mistakes: Mapping[str, object], flag: str, addresses: Sequence[str | None]) -> None:
    for message, made in mistakes.items():
        if made:
            raise InvalidArgument(message)
    for address in addresses:
        if address is not None and not _is_address(address):
            raise InvalidArgument(f"{flag} must be HOST:PORT, not {brief(address, 60)!r}")


def _is_address(text: str) -> bool:
    found = re.fullmatch(r"(?:[\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", text, re.ASCII)
    return bool(found and 0 < int(found[1]) < 2**16)


def listen(host: str, port: int, flags: str) -> socket.socket:
    """Returns a listening socket. `flags` are those that the error advises the user to change."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise InvalidArgument(
            f"cannot listen on port {port} of {host or 'this host'}: {cause}; change {flags}"
        ) from None
