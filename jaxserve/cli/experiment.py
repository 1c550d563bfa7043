"""What `bench` and `simulate` share: reading the load's flags, making the runs, and handing over the results."""

import os
import signal
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from jaxserve.cli.parser import given
from jaxserve.cli.terminal import show
from jaxserve.tools.bench.results import Results, sweep
from jaxserve.tools.bench.run import Run, Subject
from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Workload
from jaxserve.utils.errors import Error, InvalidArgument
from jaxserve.utils.files import user_path


def load_settings(arguments: Namespace) -> LoadSettings:
    """Returns the load's settings. Whatever can be refused is refused now, and not after a long run."""
    values = given(arguments, "load.")
    values["goodput"] = dict(values.get("goodput", ()))
    settings = LoadSettings(**values)
    mistakes = {
        "--input-len has no effect with --dataset; keep one": "input_len" in values and settings.dataset,
        "--timestamp-unit needs --dataset": settings.timestamp_unit and not settings.dataset,
        "--num-prefixes needs --prefix-len": "num_prefixes" in values and not settings.prefix_len,
        "--turn-len and --pause-ms need --turns": {"turn_len", "pause_ms"} & values.keys() and "turns" not in values,
        "--attainment needs limits, such as --goodput ttft:500": "attainment" in values and not settings.goodput,
        "--find-rate needs limits, such as --goodput ttft:500 tpot:50": settings.find_rate and not settings.goodput,
        "--find-rate chooses the rates, so leave out --request-rate": settings.find_rate and settings.request_rate,
        "--find-rate needs an open loop, so leave out --max-concurrency": settings.find_rate
        and settings.max_concurrency,
        "--dataset-name sharegpt needs --dataset FILE": arguments.dataset_name == "sharegpt" and not settings.dataset,
    }
    for message, made in mistakes.items():
        if made:
            raise InvalidArgument(message)
    inputs = [settings.dataset, getattr(arguments, "calibrate", None), getattr(arguments, "option.config", None)]
    taken = {user_path(name).resolve() for name in inputs if name}
    for flag, name in ("--json", arguments.json), ("--report", arguments.report):
        if name is not None:
            check_output(flag, name, taken)
            taken.add(user_path(name).resolve())
    return settings


def check_output(flag: str, name: str, taken: set[Path]) -> None:
    if (path := user_path(name).resolve()) in taken:
        raise InvalidArgument(f"{flag} {name} would overwrite another file of this command; choose a new name")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidArgument(f"cannot write {flag} {name}; name a file in a folder that you can write to")


def conduct(arguments: Namespace, title: str, workload: Workload, subjects: Sequence[Subject]) -> list[Run]:
    """Makes every run. What has been measured is reported even if the command is interrupted or a server is lost."""
    ended: list[list[Run]] = [[] for _ in subjects]
    whole = False
    before = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for subject, runs in zip(subjects, ended, strict=True):
            for run in sweep(subject, workload):
                runs.append(run)
                if run.cut_short:
                    raise run.cut_short
        whole = True
    finally:
        signal.signal(signal.SIGTERM, before)
        if some := list(filter(None, ended)):
            _report(arguments, Results(title, arguments.command == "bench", workload, some, whole))
    return [run for runs in ended for run in runs]


def _report(arguments: Namespace, results: Results) -> None:
    try:
        show(results.text() + "\n")
    finally:  # the reader of a pipe may have gone
        if arguments.json:
            write_output(arguments.json, results.json())
        if arguments.report:
            from jaxserve.tools.bench.report import render  # matplotlib is slow to import

            write_output(arguments.report, render(results).encode(errors="replace"))


def write_output(name: str, content: bytes) -> None:
    try:
        user_path(name).write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write {name}: {error.strerror}") from None
