import socket
import subprocess
import sys
from pathlib import Path

from tests.ports import free_ports


def test_a_port_is_given_out_once_among_all_processes():
    ours = free_ports(3) + free_ports(3)
    program = "from tests.ports import free_ports; print(*free_ports(6))"
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent.parent).split()
    assert len({*ours, *map(int, theirs)}) == 12


def test_a_server_on_port_0_cannot_take_a_port_that_was_given_out():
    ours = free_ports(1)[0]
    for _ in range(200):
        with socket.create_server(("127.0.0.1", 0)) as server:
            assert server.getsockname()[1] > ours
