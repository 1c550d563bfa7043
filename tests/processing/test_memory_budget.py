"""The budget of bytes, and the lanes."""

import asyncio
import gc
import threading
import weakref
from functools import partial

import pytest

from jaxserve.core.messages import EngineOutput, EngineOutputs, RequestSpec, Stats
from jaxserve.core.params import SamplingParams
from jaxserve.engine_client.lanes import Lanes
from jaxserve.engine_client.stream import OutputStream
from jaxserve.processing import memory_budget as budgets
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.memory_budget import MemoryBudget
from jaxserve.processing.output_processor import OutputProcessor
from jaxserve.processing.stats import CallRecord
from jaxserve.utils.errors import Error, InvalidArgument


def survivors(sizes, stalled=()):
    """Calls come to hold these sizes in turn, in a budget of 100. Returns the indices of those that are left."""

    async def hold(budget, size, stalls):
        async with budget.account() as account:
            account.add(size)
            await (account.wait_for_client(asyncio.Future()) if stalls else asyncio.Future())

    async def run():
        budget = MemoryBudget(100)
        calls = [asyncio.create_task(hold(budget, size, index in stalled)) for index, size in enumerate(sizes)]
        await asyncio.sleep(0.01)
        for _ in range(5):
            await asyncio.sleep(0)
        assert all(call.exception().code == "RESOURCE_EXHAUSTED" for call in calls if call.done())
        left = [index for index, call in enumerate(calls) if not call.done()]
        assert budget.total == sum(sizes[index] for index in left)
        return left

    return asyncio.run(run())


def test_the_largest_holder_gives_way_whoever_passes_the_limit():
    assert survivors([10, 60, 29, 2]) == [0, 2, 3]
    assert survivors([10, 20, 30, 60]) == [0, 1, 2]


def test_of_large_holders_that_are_alike_the_newest_gives_way_unless_another_has_stalled(monkeypatch):
    monkeypatch.setattr(budgets, "STALLED_SECONDS", -1)
    assert survivors([1, 32, 31, 30, 30], stalled=[0]) == [0, 1, 2, 3]
    assert survivors([1, 32, 31, 30, 30], stalled=[0, 2]) == [0, 1, 3, 4]


def test_a_request_past_its_share_is_refused_and_ends_nobody():
    async def run():
        budget = MemoryBudget(100)
        async with budget.account() as other:
            other.add(80)
            with pytest.raises(InvalidArgument, match="--request-memory"):
                async with budget.account() as account:
                    account.reserve(10)
                    account.reserve(16)
            assert (budget.total, other.cause) == (80, None)

    asyncio.run(run())


def test_an_ended_call_frees_what_it_held_while_its_error_is_still_in_use():
    class Body:
        pass

    async def handle(account):
        body = Body()
        held.append(weakref.ref(body))
        account.end(Error("ended"))
        await asyncio.Future()

    async def run():
        with pytest.raises(Error, match="ended"):
            try:
                async with MemoryBudget(100).account() as account:
                    await handle(account)
            finally:
                held.append(held[0]())

    held = []
    gc.disable()
    try:
        asyncio.run(run())
    finally:
        gc.enable()
    assert held[1] is None


def test_a_stream_counts_its_chunks_until_they_are_read_and_its_tokens_until_the_end():
    async def run():
        async with MemoryBudget(10**6).account() as account:
            request = ProcessedRequest(RequestSpec(0, [1], 200), SamplingParams(logprobs=20))
            processor, stream = OutputProcessor(lambda command: None, None, 1), OutputStream(account)
            stream.add(state := processor.open(request, CallRecord("id")))
            processor.deliver(EngineOutputs([EngineOutput(0, [5], [], [], 0, None)] * 10, Stats()))
            stream.wake(state)
            unread = account.size
            assert len((await anext(stream)).token_ids) == 10 and account.size == unread > 10 * 21 * 150
            reading = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            assert 0 < account.size < 500
            processor.deliver(EngineOutputs([EngineOutput(0, [5], [], [], 0, "length")], Stats()))
            stream.wake(state)
            await reading
            assert await anext(stream, None) is None and account.size == 0

    asyncio.run(run())


def test_a_small_task_passes_large_ones_and_a_cancelled_one_never_runs():
    go, ran = threading.Event(), []

    def large(number):
        ran.append(number)
        go.wait(60)

    async def run():
        lanes = Lanes()
        async with MemoryBudget(10**9).account():
            tasks = [asyncio.create_task(lanes.in_thread(10**7, partial(large, number))) for number in range(6)]
            await asyncio.sleep(0)
            assert await lanes.in_thread(10**5, lambda: "small") == "small"
            for task in tasks[2:5]:
                task.cancel()
            go.set()
            await asyncio.wait(tasks)

    asyncio.run(run())
    assert sorted(ran) == [0, 1, 5]
