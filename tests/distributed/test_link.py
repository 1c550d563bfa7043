"""The link from a leader to its followers, with threads for hosts and a relay that sees all that crosses it."""

import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest

from jaxserve import Error
from jaxserve.config.cluster import Hosts
from jaxserve.core import wire
from jaxserve.distributed import link
from jaxserve.distributed.tls import Identity

SECRET = b"the ids of a private prompt"


class Relay:
    def __init__(self, port):
        self.seen, self.flipping = bytearray(), False
        self._door = socket.create_server(("127.0.0.1", 0))
        self.port, self._ends = self._door.getsockname()[1], []
        threading.Thread(target=self._run, args=(port,), daemon=True).start()

    def _run(self, port):
        with self._door, self._door.accept()[0] as follower, socket.create_connection(("127.0.0.1", port)) as leader:
            self._ends, other = [follower, leader], {follower: leader, leader: follower}
            with suppress(OSError):
                while data := (source := select.select(self._ends, [], [])[0][0]).recv(2**16):
                    self.seen += data
                    other[source].sendall(data[:-1] + bytes([data[-1] ^ self.flipping]))


@pytest.fixture
def group(monkeypatch):
    """Joins two hosts. `meddle` gets the leader's port and certificate first, and returns those that are to be used."""
    lost, from_leader, from_follower = SimpleQueue(), SimpleQueue(), SimpleQueue()
    monkeypatch.setattr(link, "_end_process", lost.put)
    monkeypatch.setattr(link, "CONNECT_SECONDS", 5)

    def join(meddle):
        def leader_gathers(value):
            from_leader.put(value)
            return [value, from_follower.get(timeout=10)]

        def follower_gathers(value):
            from_follower.put(value)
            return [meddle(*from_leader.get(timeout=10)), value]

        with ThreadPoolExecutor(1) as thread:
            send = thread.submit(link.accept_followers, Hosts("127.0.0.1:1", 2, 0), leader_gathers)
            bodies = link.join_leader(Hosts("127.0.0.1:1", 2, 1), follower_gathers)
            return send.result(), bodies, lost

    return join


def test_frames_cross_encrypted_a_stranger_is_kept_out_and_a_changed_byte_ends_the_link(group):
    relays = []

    def meddle(port, certificate):
        context = Identity().context([certificate], server=False)  # it has overheard all that the devices carried
        stranger = context.wrap_socket(socket.create_connection(("127.0.0.1", port), 10))
        with stranger, pytest.raises(OSError, match=r"(?i)unknown.ca|reset"):
            stranger.recv(1)
        relays.append(Relay(port))
        return relays[0].port, certificate

    send, bodies, lost = group(meddle)
    for body in SECRET, SECRET * 10_000:
        send(wire.frame(body))
        assert next(bodies) == body
    assert len(relays[0].seen) > len(SECRET) * 10_000 and SECRET not in relays[0].seen and lost.empty()
    relays[0].flipping = True
    send(wire.frame(SECRET))
    assert {lost.get(timeout=10), lost.get(timeout=10)} == {"the leader", "a follower"}


def test_a_follower_takes_orders_from_no_one_but_the_leader(group, monkeypatch):
    monkeypatch.setattr(link, "CONNECT_SECONDS", 1)  # for which the leader goes on waiting
    with pytest.raises(Error, match="is not host 0"):
        group(lambda port, certificate: (port, Identity().certificate))
