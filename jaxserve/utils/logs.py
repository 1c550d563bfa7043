"""Log lines and progress bars, on standard error."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any


class _Text(logging.Formatter):
    """A record's `fields` follow its message as JSON values, so a user's text in one cannot pass for a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = [f"{name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items()]
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.levelname, record.message, *fields])


class _Json(logging.Formatter):
    """The first three keys are those that Google's Cloud Logging reads."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "severity": record.levelname, "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


_json_lines = False


def show_logs(form: str = "text") -> None:
    """Sends jaxserve's logs from INFO up, and other libraries' warnings, to standard error."""
    global _json_lines
    _json_lines = form == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if _json_lines else _Text())
    logging.root.handlers = [handler]
    logging.getLogger("jaxserve").setLevel(logging.INFO)
    if _json_lines:
        logging.captureWarnings(True)
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def show_error(error: Exception) -> None:
    if _json_lines:
        logging.getLogger("jaxserve").critical("%s", error)
    else:
        print(f"jaxserve: error: {error}", file=sys.stderr)


def progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    if _json_lines:
        logging.getLogger("jaxserve").info(label)
        return items
    return _bar(items, label, total)


@contextmanager
def counter(label: str, total: int, done: int, shown: bool) -> Iterator[Callable[[], object]]:
    """Shows a bar for work that ends in any order. Call the function that it gives once for each item."""
    with _bar(None, label, total, initial=done, disable=_json_lines or not shown, miniters=1) as bar:
        yield bar.update


def _bar(items: Iterable[Any] | None, label: str, total: int | None, **settings: Any) -> Any:
    from tqdm import tqdm

    # A log file keeps every redraw, so it gets few.
    interval = 0.1 if sys.stderr.isatty() else 10
    shape = "{desc}: {n_fmt}/{total_fmt} |{bar:30}| {elapsed}"
    return tqdm(items, label, total, mininterval=interval, maxinterval=60, bar_format=shape, **settings)
