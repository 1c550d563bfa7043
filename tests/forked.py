"""Servers that are forked from one process which has made their imports, since those are most of a start."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

from scripts.bench.server import Server

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "jaxserve.server.main",  # which must come before transformers, because it sets that up
        "jaxserve.cli.serve",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.configuration_llama",
    ]
)


class ForkedServer(Server):
    """Runs `jaxserve serve`. Its engine starts as usual, or as the script that `engine` names."""

    def __init__(self, *arguments, engine=None, env=None):
        self._engine_script = engine
        super().__init__(*arguments, command=["serve"], env=env)

    def _launch(self, words, env):
        return _Process(words, dict(env or os.environ), self._log.name, self._engine_script)


class _Process:
    """Has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, *arguments):
        self._process = _FORKS.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("jaxserve serve", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(words, env, log, engine):
    from jaxserve.cli import main
    from jaxserve.server import supervisor

    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))  # the engine is given this path
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if engine:
        supervisor.ENGINE = (engine,)
    sys.exit(main(words))
