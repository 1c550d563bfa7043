import asyncio
from types import SimpleNamespace

import pytest

from jaxserve.processing.memory_budget import MemoryBudget
from jaxserve.server.http_api import in_memory

URL = "/v1/completions"


@pytest.mark.parametrize(("later", "expected"), [({"sql": "one"}, "one"), ({"sql": "two"}, ""), ({}, "")])
def test_an_answer_has_no_fingerprint_if_its_adapter_is_replaced_or_unloaded_meanwhile(monkeypatch, later, expected):
    adapters = {"sql": "one"}
    model = SimpleNamespace(fingerprint=lambda identity, name: adapters.get(name, "base"))
    state = SimpleNamespace(started_engine=SimpleNamespace(model=model, ready=SimpleNamespace(identity={})))

    async def answer(_, connection):
        await connection.read()
        adapters.clear()
        adapters.update(later)

    async def post():
        async with MemoryBudget(2**20).account():
            return await in_memory.post(state, "", URL, b'{"model": "sql"}')

    monkeypatch.setitem(in_memory.HANDLERS, URL, answer)
    assert asyncio.run(post()).fingerprint == expected
