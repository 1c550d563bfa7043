"""Stands between the calls and the router. On a decode server, a prompt's KV is fetched before the engine sees it.

Whatever goes wrong, the request is submitted all the same, and the engine computes what has not arrived.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack

from msgspec.structs import replace

from jaxserve.core.messages import Cancel, Command, EngineOutput, RequestSpec, Reserved
from jaxserve.core.shapes import Shapes
from jaxserve.engine_client.affinity import Affinity
from jaxserve.engine_client.kv_buffers import TransferBuffer
from jaxserve.engine_client.prefill_servers import PrefillServers, Server
from jaxserve.engine_client.router import Router
from jaxserve.utils.errors import Error

logger = logging.getLogger(__name__)

OUTCOMES = "done", "unneeded", "no_room", "refused", "failed"


class KVTransferClient:
    def __init__(self, router: Router, servers: PrefillServers, shapes: Shapes, longest: int) -> None:
        """A prefill server gets all of a prompt but its last token, which gives the same KV up to `longest` tokens."""
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._router, self._servers, self._affinity = router, servers, Affinity[Server](shapes)
        self._shortest, self._longest = shapes.ridge_tokens, longest
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by request, until its first event

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._end(command.id)
        elif self._servers:
            # Prompt logprobs need logits, which are not sent.
            if self._shortest < len(command.prompt) <= self._longest and command.sampling.prompt_logprobs is None:
                self._tasks[command.id] = asyncio.create_task(self._take_over(command))
                return
            self.outcomes["unneeded"] += 1
        self._router.send(command)

    def receive(self, events: Iterable[EngineOutput]) -> None:
        for event in events if self._tasks else ():
            self._end(event.id)

    def _end(self, id: int) -> None:
        if task := self._tasks.pop(id, None):
            task.cancel()

    async def _take_over(self, spec: RequestSpec) -> None:
        with ExitStack() as held:
            outcome = "failed"
            try:
                transfer = held.enter_context(self._router.choose(spec).transfer_buffers.reserve(spec))
                spec = replace(spec, transfer=transfer.id)
                outcome = await self._fill(transfer, spec)
            except Error:  # the engine was lost
                pass
            except Exception:
                logger.exception("A handoff failed")
            self.outcomes[outcome] += 1
            self._router.send(spec)
            await asyncio.Future()  # the engine takes the parcel only once a grammar has compiled

    async def _fill(self, transfer: TransferBuffer, spec: RequestSpec) -> str:
        deadline = time.monotonic() + self._servers.seconds
        try:
            wanted = await asyncio.wait_for(transfer.read(Reserved), self._servers.seconds)
        except TimeoutError:
            return "no_room"
        if wanted.pieces:
            return await self._servers.fill(transfer, spec, wanted, self._affinity, deadline)
        return "no_room" if wanted.no_room else "unneeded"
