"""Ports for the servers that cannot choose their own, such as a coordinator that two hosts must agree on."""

import socket

# Below the range from which a system gives out port 0, so that no other server takes one before its owner listens.
PORTS = range(20_000, 30_000)

_claims = []  # a UDP socket on each port's number keeps every other test process from choosing it too


def free_ports(count):
    """Returns loopback ports that nothing listens on, and that stay this process's until it ends."""
    ports = filter(_claim, PORTS)
    return [next(ports) for _ in range(count)]


def _claim(port):
    claim = socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind(("127.0.0.1", port))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True
