"""Carries the chunks of KV transfers between the swap space and the front."""

from msgspec.structs import replace

from jaxserve.core.messages import KVChunk, Release, TransferMessage
from jaxserve.core.plan import Executor
from jaxserve.scheduler.scheduler import Scheduler

REPORT_BYTES = 2**28  # of chunks, after which the rest wait for the next report


class KVTransferWorker:
    """Reads and writes transfers' swap buffers. It first makes all planned copies, which may name the same ones."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self._scheduler = scheduler
        self._transfers = scheduler.transfers
        self._executor = executor

    def handle(self, command: KVChunk | Release) -> None:
        if isinstance(command, Release):
            self._transfers.release(command.transfer)
        elif (transfer := self._transfers.held.get(command.transfer)) and command.number < len(transfer.chunks):
            self._make_copies()
            if self._executor.write(transfer.chunks[command.number], command.data):
                transfer.arrived.add(command.number)

    def collect(self) -> list[TransferMessage]:
        if not self._transfers.pending:
            return []
        answers = self._transfers.answers(self._scheduler.least_urgent)
        messages: list[TransferMessage] = [replace(one, identity=self._executor.identity()) for one in answers]
        filled = self._transfers.filled
        size = 0
        while filled and size < REPORT_BYTES:
            id, left = filled[0]
            if left:
                self._make_copies()
                number = len(self._transfers.held[id].chunks) - len(left)
                messages.append(chunk := KVChunk(id, number, self._executor.read(left.pop(0))))
                size += len(chunk.data)
            else:
                messages.append(Release(filled.popleft()[0]))
        return messages

    def _make_copies(self) -> None:
        if (plan := self._scheduler.take_copies()).copies or plan.state_copies:
            self._executor.copy(plan)
