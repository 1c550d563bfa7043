"""Runs ghz, and reads the server's metrics before, between the stages of a ramp, and after."""

import json
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from jaxserve.utils.errors import Error, InvalidArgument, brief
from scripts.ghz.figures import Counts, is_idle
from scripts.ghz.scenario import Scenario
from scripts.ghz.target import Target

SETTLE_SECONDS = 5  # for the server to see the last cancels, and to end the step that it is in


class Percentile(msgspec.Struct):
    percentage: int
    latency: int  # nanoseconds


class Report(msgspec.Struct, rename="camel"):
    """The part of ghz's JSON that we read. Its `options` repeat the API key."""

    count: int
    total: int  # nanoseconds
    status_code_distribution: dict[str, int]
    error_distribution: dict[str, int]
    latency_distribution: list[Percentile] | None = None  # null if no call succeeded


class Reading(NamedTuple):
    time: float
    counts: Counts


@dataclass
class Run:
    report: Report
    readings: list[Reading] = field(default_factory=list)  # at the start of each stage, and at the end
    lost: str = ""  # why there are none


def find_ghz() -> str:
    if path := shutil.which("ghz"):
        return path
    raise InvalidArgument(
        "ghz is not on PATH; get 0.117 or later from https://ghz.sh, or with `brew install ghz`\n"
        "`jaxserve bench` loads a server without it"
    )


def run_ghz(ghz: str, scenario: Scenario, target: Target, before: Counts) -> Run:
    with tempfile.TemporaryDirectory() as name:  # which only its owner can enter, as the config has the key
        config, output, log = (Path(name) / file for file in ("config.json", "report.json", "log"))
        config.write_text(json.dumps(target.aim(scenario.config) | {"format": "json", "output": str(output)}))
        readings, lost = [Reading(time.monotonic(), before)], ""
        with log.open("w") as file, subprocess.Popen([ghz, f"--config={config}"], stdout=file, stderr=file) as process:
            try:
                try:
                    _follow(process, scenario, target, readings)
                except Error as error:
                    lost = str(error)
                process.wait()
            finally:
                process.kill()
                process.wait()
        if process.returncode:
            raise Error(f"ghz ended with status {process.returncode}: {brief(log.read_text(errors='replace'))}")
        try:
            return Run(msgspec.json.decode(output.read_bytes(), type=Report), [] if lost else readings, lost)
        except (OSError, msgspec.DecodeError) as error:
            raise Error(f"ghz left no report that can be read: {error}") from None


def _follow(process: subprocess.Popen[bytes], scenario: Scenario, target: Target, readings: list[Reading]) -> None:
    began = readings[0].time
    for stage in range(1, len(scenario.stages)):
        with suppress(subprocess.TimeoutExpired):
            process.wait(began + stage * scenario.stage_seconds - time.monotonic())
            break
        readings.append(Reading(time.monotonic(), target.scrape()))
    process.wait()
    ended, after = time.monotonic(), target.scrape()
    while scenario.cancels and not is_idle(after) and time.monotonic() < ended + SETTLE_SECONDS:
        time.sleep(0.05)
        after = target.scrape()
    readings.append(Reading(ended, after))
