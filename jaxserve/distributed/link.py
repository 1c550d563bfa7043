"""A TCP connection from each follower to the leader. When one breaks, the processes at both ends stop."""

import hmac
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from jaxserve.core import wire
from jaxserve.core.cluster import HOST_LOST, Hosts
from jaxserve.core.errors import Error

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 60
GREETING_SECONDS = 2  # for which a stranger can hold the door
LAST_WORDS_SECONDS = 1  # for the step thread to report a cause that it knows

type Gather = Callable[[Any], list[Any]]  # every host gives a value, and gets them all


def accept_followers(hosts: Hosts, gather: Gather) -> Callable[[bytes], None]:
    """Returns the function that sends them all a frame. The port and a secret reach them through the devices."""
    secret, followers = secrets.token_hex(), list[socket.socket]()
    six = ":" in hosts.bind_host or (not hosts.bind_host and socket.has_dualstack_ipv6())
    family = socket.AF_INET6 if six else socket.AF_INET
    with socket.create_server((hosts.bind_host, 0), family=family, dualstack_ipv6=six and not hosts.bind_host) as door:
        gather([door.getsockname()[1], secret])
        door.settimeout(CONNECT_SECONDS)
        while len(followers) < hosts.count - 1:
            try:
                connection, _ = door.accept()
            except TimeoutError:
                raise Error(f"a follower did not reach port {door.getsockname()[1]}; open all ports to it") from None
            if _greets(connection, secret.encode()):
                followers.append(connection)
                threading.Thread(target=_read, args=(connection, SimpleQueue(), "a follower"), daemon=True).start()
            else:
                connection.close()

    def send(frame: bytes) -> None:
        for follower in followers:
            with suppress(OSError):  # its reader is about to end this process
                follower.sendall(frame)

    return send


def _greets(connection: socket.socket, secret: bytes) -> bool:
    try:
        connection.settimeout(GREETING_SECONDS)
        with connection.makefile("rb") as stream:
            given = stream.read(len(secret))
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    except OSError:
        return False
    return hmac.compare_digest(given, secret)


def join_leader(hosts: Hosts, gather: Gather) -> Iterator[bytes]:
    """Connects at once, and returns the bodies of the leader's frames."""
    port, secret = next(filter(None, gather(None)))
    try:
        connection = socket.create_connection((hosts.leader, port), CONNECT_SECONDS)
        connection.settimeout(None)
        connection.sendall(secret.encode())
    except OSError as error:
        raise Error(f"cannot reach port {port} of {hosts.leader}: {error}; open all ports between the hosts") from None
    bodies: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read, args=(connection, bodies, "the leader"), daemon=True).start()
    return iter(bodies.get, None)


def _read(connection: socket.socket, bodies: SimpleQueue[bytes], peer: str) -> NoReturn:
    """On a thread, since the step thread may wait in a collective for ever."""
    with suppress(OSError, Error):
        for body in wire.read_frames(connection.makefile("rb")):
            bodies.put(body)
    logger.info("The connection to %s has closed", peer)
    time.sleep(LAST_WORDS_SECONDS)
    os._exit(HOST_LOST)
