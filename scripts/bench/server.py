"""A server in a process of its own, on free loopback ports. The tests use it too."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

SERVE = sys.executable, "-m", "jaxserve", "serve"


def _is_engine(child: psutil.Process) -> bool:
    try:
        return not any(word.endswith(("grammar_worker.py", "engine_client.workers")) for word in child.cmdline())
    except psutil.NoSuchProcess:
        return False


class Server:
    def __init__(
        self, *arguments: object, command: Sequence[str] = SERVE, env: Mapping[str, str] | None = None
    ) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 - closed by __exit__
        self.process = self._launch([*command, "--port", "0", "--http-port", "0", *map(str, arguments)], env)
        self.address = self.http_address = ""

    def _launch(self, words: Sequence[str], env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log, env=env)

    def __enter__(self) -> Self:
        try:
            self.wait_for("SERVING")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()  # its engine follows it
        self.process.wait()
        self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    @property
    def engine(self) -> psutil.Process:
        """Leaves out the children that tokenize or try grammars."""
        (child,) = filter(_is_engine, psutil.Process(self.process.pid).children())
        return child

    def wait_for(self, word: str, seconds: float = 580) -> None:
        """Wait for the log line that starts with this word and gives the ports."""
        deadline = time.monotonic() + seconds
        while not (found := re.search(rf'[ "]{word} .* gRPC on (\S+), HTTP on ([^\s"]+)["\n]', self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server never logged {word}:\n{self.log}")
            time.sleep(0.05)
        self.address, self.http_address = found.groups()
