"""Servers on the scripted engine, forked from one process, since most of a start goes on imports."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


class Forked:
    def __init__(self, pid, log):
        self.process, self._log = psutil.Process(pid), log

    @property
    def log(self):
        return self._log.read_text()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()  # its engine follows it
            self.process.wait(60)


@contextmanager
def forking(folder, *flags):
    """Gives a function that starts a server, with these flags and its own."""
    servers, command = [], [sys.executable, "-m", "tests.deploy.forked"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as parent:

        def start(*own):
            (log := folder / f"server-{len(servers)}.log").touch()
            print(json.dumps([log, *flags, *own], default=str), file=parent.stdin, flush=True)
            servers.append(Forked(int(parent.stdout.readline()), log))
            return servers[-1]

        try:
            yield start
        finally:
            for server in servers:
                server.kill()
            parent.kill()


def _fork_for_each_line():
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    import jaxserve.server.main  # noqa: F401
    from jaxserve.cli import main
    from jaxserve.server import supervisor
    from tests import scripted

    supervisor.ENGINE = (scripted.__file__,)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left a zombie
    for line in sys.stdin:
        log, *flags = map(str, json.loads(line))
        if pid := os.fork():
            print(pid, flush=True)
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream in 1, 2:
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        os._exit(main(["serve", "--load-format", "dummy", *flags]))


if __name__ == "__main__":
    _fork_for_each_line()
