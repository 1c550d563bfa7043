"""Log lines and progress bars, on standard error."""

import logging
import sys
from collections.abc import Iterable


def show_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("jaxserve")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    from tqdm import tqdm

    # A log file keeps every redraw, so it gets few.
    interval = 0.1 if sys.stderr.isatty() else 10
    shape = "{desc}: {n_fmt}/{total_fmt} |{bar:30}| {elapsed}"
    return tqdm(items, label, total, mininterval=interval, maxinterval=60, bar_format=shape)
