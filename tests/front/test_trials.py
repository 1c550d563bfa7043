import threading
from concurrent.futures import wait

import pytest

from jaxserve.core.errors import QueueFull
from jaxserve.front import trials


def test_a_full_queue_refuses_only_new_grammars_and_only_until_it_empties(monkeypatch):
    go, queue = threading.Event(), trials.Trials()
    monkeypatch.setattr(trials, "_run", lambda request: go.wait(60) and request)
    monkeypatch.setattr(trials, "REMEMBERED_SECONDS", float("inf"))
    try:
        waiting = [queue.begin(str(number)) for number in range(512)]
        assert queue.begin("511") is waiting[-1]
        with pytest.raises(QueueFull, match="512 grammars are waiting"):
            queue.begin("one more")
    finally:
        go.set()
    wait(waiting)
    assert queue.begin("one more").result() == "one more"
