import asyncio
import threading
from types import SimpleNamespace

import pytest

from jaxserve.server.http_api.conversation import work_on_history

BLOCK = {"type": "tool_result", "tool_use_id": "a", "content": "a"}


@pytest.mark.parametrize(
    ("turns", "blocks", "on_the_loop"), [(3, 3, True), (5000, 1, False), (1, 5000, False), (100, 100, False)]
)
def test_only_a_small_history_is_converted_on_the_event_loop(turns, blocks, on_the_loop):
    engine = SimpleNamespace(run_in_thread=lambda size, work: asyncio.to_thread(work))
    history = [{"role": "user", "content": [BLOCK] * blocks}] * turns
    thread = asyncio.run(work_on_history(engine, history, threading.current_thread))
    assert (thread is threading.current_thread()) == on_the_loop
