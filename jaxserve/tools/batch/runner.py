"""Keeps a bounded number of rows open, and writes each one's result as it ends."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest

from jaxserve.server.http_api.in_memory import Reply
from jaxserve.tools.batch.backends import Backend
from jaxserve.tools.batch.outputs import ResultWriter, make_line
from jaxserve.tools.batch.results import Json, make_result
from jaxserve.tools.batch.rows import Row
from jaxserve.tools.batch.survey import Rows
from jaxserve.utils.errors import Error, InvalidArgument, QueueFull
from jaxserve.utils.logs import counter

logger = logging.getLogger(__name__)

OPEN_SAMPLES = 512  # or twice the slots: enough to keep them full, and far below a server's queue
RETRY_SECONDS = 1.0
PATIENCE_SECONDS = 300  # with a server that is away, or restarting its engine
# Any other code is no fault of the row, and ends the run.
ROW_ERRORS = {"INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "RESOURCE_EXHAUSTED", "CANCELLED", "INTERNAL"}


class BatchRunner:
    def __init__(self, rows: Rows, digests: Sequence[int], output: ResultWriter, show_progress: bool) -> None:
        """`digests` are those that the rows had when they were checked."""
        self._rows = rows
        self._digests = digests
        self._output = output
        self._show_progress = show_progress
        self.finished = 0  # rows that the output has
        self._failed = 0
        self._first_failure: tuple[int, str, str] | None = None  # its index, text and code
        self._away = False  # whether the log has told of an absence that still lasts

    async def run(self, backend: Backend) -> None:
        """Answers every row. A row that fails costs the others nothing, and is raised once all have ended."""
        total = len(self._digests)
        self.finished = self._output.resume(backend.fingerprint, *backend.adapters)
        if self.finished:
            logger.info("Resuming: %d of %d rows are done", self.finished, total)
        with counter("Generating", total, self.finished, self._show_progress) as count:
            await self._run_rows(backend, count)
        self._output.finish()
        if self._first_failure:
            _, text, code = self._first_failure
            raise Error(f"{self._failed} of {total} prompts failed; the first is {text}", code)

    async def _run_rows(self, backend: Backend, count: Callable[[], object]) -> None:
        """Keeps rows open. One that finds no room is queued again, and fewer are then kept open, so some can end."""
        most = max(OPEN_SAMPLES, 2 * backend.slots)
        limit: float = most
        load = 0  # the open samples
        unread = self._rows_to_do()
        queue = deque[tuple[int, Row]]()
        running: dict[asyncio.Task[bool], tuple[int, Row]] = {}
        ended: asyncio.Queue[asyncio.Task[bool]] = asyncio.Queue()
        try:
            while True:
                if not queue:
                    queue.extend(islice(unread, 1))
                if queue and (not running or load + queue[0][1].samples <= limit):
                    index, row = queue.popleft()
                    task = asyncio.create_task(self._answer(backend, index, row, count))
                    task.add_done_callback(ended.put_nowait)
                    running[task] = index, row
                    load += row.samples
                    continue
                if not running:
                    return
                task = await ended.get()
                index, row = running.pop(task)
                load -= row.samples
                if task.result():
                    limit = min(limit + row.samples / 2, most)
                else:
                    queue.appendleft((index, row))
                    limit = load
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    def _rows_to_do(self) -> Iterator[tuple[int, Row]]:
        for index, (row, digest) in enumerate(zip_longest(self._rows(), self._digests)):
            if row is None or row.digest() != digest:
                raise InvalidArgument("the input was changed during the run; run the command again")
            if not self._output.has(index):
                yield index, row

    async def _answer(self, backend: Backend, index: int, row: Row, count: Callable[[], object]) -> bool:
        """Returns False if the server had no room for the row."""
        outcome: Json | Error
        made_by = backend.fingerprint
        try:
            reply = await self._post(backend, row)
        except QueueFull as full:
            await asyncio.sleep(full.retry_seconds)
            return False
        except Error as error:
            if error.code not in ROW_ERRORS:
                raise
            outcome = error
        else:
            made_by = reply.fingerprint
            if made_by != backend.fingerprint and made_by not in backend.adapters:
                raise Error("the model's weights or options changed during the run", "FAILED_PRECONDITION")
            outcome = json.loads(reply.body)
        self._write(index, row, outcome, made_by)
        count()
        return True

    async def _post(self, backend: Backend, row: Row) -> Reply:
        body = json.dumps(row.body, ensure_ascii=False).encode(errors="backslashreplace")
        give_up_at = None
        while True:
            try:
                reply = await backend.post(row.url, body)
            except Error as error:
                give_up_at = give_up_at or time.monotonic() + PATIENCE_SECONDS
                if error.code != "UNAVAILABLE" or time.monotonic() >= give_up_at:
                    raise
                if not self._away:
                    logger.warning("Trying again for up to %d s: %s", PATIENCE_SECONDS, error)
                self._away = True
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._away = False
                return reply

    def _write(self, index: int, row: Row, outcome: Json | Error, model: str) -> None:
        self._output.add(index, make_line(index, make_result(row, outcome), model, self._digests[index]))
        self.finished += 1
        if isinstance(outcome, Error):
            self._failed += 1
            failure = index, f"{row.location}: {outcome}", outcome.code
            self._first_failure = min(self._first_failure or failure, failure)
