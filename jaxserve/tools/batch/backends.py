"""Provides what answers the rows: a running server, or the same front in this process with no ports."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from jaxserve.client import AsyncClient
from jaxserve.config.options import Options
from jaxserve.server.http_api.in_memory import Reply, post
from jaxserve.server.state import ServerState
from jaxserve.server.supervisor import supervise
from jaxserve.utils.tasks import first

POLL_SECONDS = 0.02


class Backend(NamedTuple):
    post: Callable[[str, bytes], Awaitable[Reply]]  # takes a route and a body
    fingerprint: str  # of the model
    slots: int
    adapters: Collection[str] = ()  # the fingerprint of the model with each


type Work = Callable[[Backend], Awaitable[None]]


async def on_server(address: str, connection: dict[str, Any], work: Work) -> None:
    async with AsyncClient(address, **connection) as client:

        async def complete(url: str, body: bytes) -> Reply:
            response = await client.complete(url, body)
            return Reply(response.body, response.fingerprint)

        info = await client.info()
        await work(Backend(complete, info.fingerprint, int(info.options["max_num_seqs"]), set(info.adapters.values())))


async def in_process(options: Options, work: Work) -> None:
    """Runs the work with no server. The engine still has a process of its own, and is restarted if it is lost."""
    options = replace(options, api_key=(), tenant_weight=(), priority_tenant=(), admin_tenant=())
    options = replace(options, target_ttft_ms=None, log_requests="off")
    server_state = ServerState(options)

    async def complete(url: str, body: bytes) -> Reply:
        async with server_state.budget.account():
            return await post(server_state, tenant="", url=url, body=body)

    async def when_ready() -> None:
        while not server_state.serving:
            await asyncio.sleep(POLL_SECONDS)
        engine = server_state.started_engine
        await work(Backend(complete, engine.fingerprint, engine.slots, set(engine.adapter_fingerprints().values())))

    await first(supervise(options, server_state, "no ports are open"), when_ready())
