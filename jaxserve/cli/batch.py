"""Runs `jaxserve generate` when its results are JSON Lines."""

import asyncio
import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from functools import partial

from jaxserve.cli.parser import given, given_sampling
from jaxserve.cli.terminal import checked_options, open_client
from jaxserve.config.sources import load_options
from jaxserve.tools.batch import backends
from jaxserve.tools.batch.outputs import OutputFile, ResultWriter, StandardOutput
from jaxserve.tools.batch.rows import Flags, Row, plain_row, read_rows
from jaxserve.tools.batch.runner import BatchRunner
from jaxserve.tools.batch.survey import Rows, survey
from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import user_path

logger = logging.getLogger(__name__)


def run_batch(arguments: Namespace) -> None:
    params = given_sampling(arguments)
    defaults = {name: getattr(params, name) for name in sorted(given(arguments, "sampling."))}
    flags = Flags(defaults | ({"model": arguments.adapter} if arguments.adapter else {}), arguments.chat)
    rows = _rows(arguments, flags)
    digests = survey(arguments.input or "the command line", rows, flags)
    with_backend = _choose_backend(arguments)
    output: ResultWriter
    if arguments.output is None:
        output = StandardOutput(len(digests))
    else:
        output = OutputFile(arguments.output, digests, arguments.discard_stale)
    runner = BatchRunner(rows, digests, output, show_progress=bool(arguments.output) or not sys.stdout.isatty())
    try:
        with closing(output):
            asyncio.run(_until_terminated(partial(with_backend, runner.run)))
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        if 0 < runner.finished < len(digests):
            advice = "run the same command to go on" if arguments.output else "with --output FILE a run can be resumed"
            logger.info("Stopped with %d of %d rows done; %s", runner.finished, len(digests), advice)


def _rows(arguments: Namespace, flags: Flags) -> Rows:
    def of_prompts() -> Iterator[Row]:
        for number, prompt in enumerate(arguments.prompts, 1):
            yield plain_row(f"prompt {number}", [("prompt", prompt)], flags)

    if not arguments.input:
        return of_prompts
    if arguments.output and user_path(arguments.output).resolve() == user_path(arguments.input).resolve():
        raise InvalidArgument(f"--output {arguments.output} is the input; choose a new name")
    if user_path(arguments.input).is_fifo():
        raise InvalidArgument(f"--input {arguments.input} is a pipe, and it must be read twice; save it to a file")
    return partial(read_rows, arguments.input, flags)


def _choose_backend(arguments: Namespace) -> Callable[[backends.Work], Awaitable[None]]:
    options = checked_options(arguments)
    if arguments.server is None:
        return partial(backends.in_process, load_options(options))
    with open_client(arguments.server, arguments) as client:  # which says why, if the server cannot be used
        if not (info := client.info()).fingerprint:
            raise InvalidArgument(f"{arguments.server} runs jaxserve {info.version}, which is too old; upgrade it")
    return partial(backends.on_server, arguments.server, given(arguments, "connection."))


async def _until_terminated(work: Callable[[], Awaitable[None]]) -> None:
    """SIGTERM cancels the work, as Ctrl-C does."""
    task = asyncio.ensure_future(work())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task
