import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import wait
from contextlib import ExitStack

import psutil
import pytest

from jaxserve.core.params import SamplingParams
from jaxserve.text import grammar_check
from jaxserve.text.grammar import describe_grammar
from jaxserve.utils.errors import QueueFull
from tests.server.helpers import eventually, gone

SLOW_REGEX = "(?i)" + r"\p{Any}" * 12_000


def described(regex):
    return describe_grammar(SamplingParams(regex=regex), None)


def running_checks(parent):
    def is_check(child):
        try:
            return any("grammar_worker" in word for word in child.cmdline())
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_check, psutil.Process(parent).children()))


def test_a_full_queue_refuses_only_new_grammars_and_only_until_it_empties(monkeypatch):
    go, queue = threading.Event(), grammar_check.GrammarChecker()
    monkeypatch.setattr(queue, "_run", lambda check, *_: go.wait(60) and (0, check.request.encode()))
    with ExitStack() as stack:
        stack.callback(go.set)
        waiting = [stack.enter_context(queue.join(str(number))) for number in range(512)]
        assert stack.enter_context(queue.join("511")) is waiting[-1]
        with pytest.raises(QueueFull, match="512 grammars are waiting"):
            stack.enter_context(queue.join("one more"))
        go.set()
        wait(waiting)
        assert stack.enter_context(queue.join("one more")).result().text == "one more"


def test_a_grammar_that_outlasts_its_first_try_starts_again_among_the_slow(monkeypatch):
    queue = grammar_check.GrammarChecker()

    def run(check, seconds, niceness):
        return (0, b"done") if check.request == "quick" or seconds > 1 else (-signal.SIGPROF, b"")

    monkeypatch.setattr(queue, "_run", run)
    with queue.join("quick") as quick, queue.join("slow") as slow:
        assert (quick.result(60), slow.result(60)) == (("done", False), ("done", True))


def test_a_quick_grammar_passes_slow_ones_which_end_with_their_last_caller():
    queue = grammar_check.GrammarChecker()
    with ExitStack() as stack:
        slow = [stack.enter_context(queue.join(described(SLOW_REGEX + str(number)))) for number in range(24)]
        with queue.join(described(SLOW_REGEX + "0")) as shared, queue.join(described("a|b")) as quick:
            assert isinstance(quick.result(60), grammar_check.Grammar) and shared is slow[0]
        eventually(lambda: running_checks(os.getpid()))
        assert not any(future.done() for future in slow)
    assert not wait(slow, 5).not_done and not running_checks(os.getpid())


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a check ends when its time is up")
def test_a_check_ends_with_a_killed_front():
    code = (
        "import sys; from jaxserve.text import grammar_check; grammar_check.FIRST_TRY_SECONDS = 10\n"
        "with grammar_check.GrammarChecker().join(sys.stdin.read()) as future: future.result()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, text=True) as front:
        front.stdin.write(described(SLOW_REGEX))
        front.stdin.close()
        (check,) = eventually(lambda: running_checks(front.pid))
        eventually(lambda: check.num_threads() > 1)  # it is compiling
        check.suspend()  # so that it cannot end by itself
        front.kill()
    eventually(lambda: gone(check))
