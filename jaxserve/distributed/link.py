"""A TLS connection from each follower to the leader. When one breaks, the processes at both ends stop."""

import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from selectors import EVENT_READ, DefaultSelector
from typing import Any, NoReturn

from jaxserve.config.cluster import HOST_LOST, Hosts
from jaxserve.core import wire
from jaxserve.distributed.tls import Identity
from jaxserve.utils.errors import Error, brief

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 60
HANDSHAKE_SECONDS = 10  # the longest that a stranger can keep a follower from being accepted
LAST_WORDS_SECONDS = 1  # for the step thread to report a cause that it knows

type Gather = Callable[[Any], list[Any]]  # every host gives a value, and gets them all


def accept_followers(hosts: Hosts, gather: Gather) -> Callable[[bytes], None]:
    """Returns the function that sends them all a frame. The port and the certificates go round through the devices."""
    identity = Identity()
    followers: list[ssl.SSLSocket] = []
    ipv6 = ":" in hosts.bind_host or (not hosts.bind_host and socket.has_dualstack_ipv6())
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    dual_stack = ipv6 and not hosts.bind_host
    with socket.create_server((hosts.bind_host, 0), family=family, dualstack_ipv6=dual_stack) as listener:
        port = listener.getsockname()[1]
        others = [certificate for theirs, certificate in gather([port, identity.certificate]) if theirs is None]
        context = identity.context(others, server=True)
        listener.settimeout(CONNECT_SECONDS)
        while len(followers) < hosts.count - 1:
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise Error(f"a follower did not reach port {port}; open all ports to it") from None
            with suppress(OSError):  # a stranger, whose connection is closed by then
                followers.append(follower := _shake_hands(context, connection, HANDSHAKE_SECONDS, server=True))
                threading.Thread(target=_watch, args=(follower,), daemon=True).start()

    def send(frame: bytes) -> None:
        for follower in followers:
            with suppress(OSError):  # its watcher is about to end this process
                follower.sendall(frame)

    return send


def join_leader(hosts: Hosts, gather: Gather) -> Iterator[bytes]:
    """Connects at once, and returns the bodies of the leader's frames."""
    identity = Identity()
    port, certificate = next(entry for entry in gather([None, identity.certificate]) if entry[0])
    context = identity.context([certificate], server=False)
    try:
        connection = socket.create_connection((hosts.leader, port), CONNECT_SECONDS)
        leader = _shake_hands(context, connection, CONNECT_SECONDS, server=False)
    except ssl.SSLError as error:
        raise Error(f"what answers on port {port} of {hosts.leader} is not host 0: {brief(error)}") from None
    except OSError as error:
        raise Error(f"cannot reach port {port} of {hosts.leader}: {error}; open all ports between the hosts") from None
    bodies: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read, args=(leader, bodies), daemon=True).start()
    return iter(bodies.get, None)


def _shake_hands(context: ssl.SSLContext, connection: socket.socket, seconds: float, *, server: bool) -> ssl.SSLSocket:
    with connection:  # once it is wrapped, closing this does nothing
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        connection.settimeout(seconds)
        secured = context.wrap_socket(connection, server_side=server)
    secured.settimeout(None)
    return secured


def _read(leader: ssl.SSLSocket, bodies: SimpleQueue[bytes]) -> None:
    """Queues the leader's frames. It runs on a thread, since the step thread may wait in a collective for ever."""
    with suppress(OSError, Error):
        for body in wire.read_frames(leader.makefile("rb")):
            bodies.put(body)
    _end_process("the leader")


def _watch(follower: ssl.SSLSocket) -> None:
    """Ends this process with the follower, which sends nothing, so that its socket turns readable only when it ends.

    This does not read from it, since OpenSSL lets one thread at a time use a connection, and the step thread writes.
    """
    with DefaultSelector() as selector:
        selector.register(follower, EVENT_READ)
        selector.select()
    _end_process("a follower")


def _end_process(peer: str) -> NoReturn:
    logger.info("The connection to %s has closed", peer)
    time.sleep(LAST_WORDS_SECONDS)
    os._exit(HOST_LOST)
