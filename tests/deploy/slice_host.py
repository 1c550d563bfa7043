"""A stand-in for `jaxserve serve` on a host of a slice. Like the real one, it is not up until all have started.

It fails at once if its options contain the text of its host's file `rejects`.
"""

import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

ROOT, OPTIONS, RELEASE = Path(os.environ["DESTDIR"]), Path("options.yaml").read_text(), Path.cwd().parent.name


def release_on(host):
    try:
        pid, release = (host / "run/joined").read_text().split()
        return release if Path(f"/proc/{pid}/cmdline").read_bytes() else None
    except (OSError, ValueError):
        return None


signal.alarm(120)
if (ROOT / "rejects").exists() and (ROOT / "rejects").read_text() in OPTIONS:
    sys.exit("this host cannot start with these options")
(ROOT / "run/joined").write_text(f"{os.getpid()} {RELEASE}")
while None in (releases := {release_on(host) for host in ROOT.parent.glob("vm*/")}):
    time.sleep(0.02)
if releases != {RELEASE}:
    (ROOT.parent / "mixed").touch()
if ROOT.name != "vm":
    print("00:00:00 INFO FOLLOWING host 0", flush=True)
    signal.pause()
with socket.create_server(("127.0.0.1", int(re.search(r"http_port: (\d+)", OPTIONS)[1]))) as listener:
    print("00:00:00 INFO SERVING a model", flush=True)
    while True:
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b'HTTP/1.0 200 OK\r\n\r\n{"status":"SERVING"}')
