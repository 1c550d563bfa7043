"""A ghz config, with the user's changes to its load."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from jaxserve.utils.errors import InvalidArgument
from jaxserve.utils.files import read_json_object, user_path

READY = "steady", "ramp", "cancel"
RAMP_STAGES = 8
_HERE = Path(__file__).parent
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNITS)})"


class _Keys(msgspec.Struct, rename="kebab"):
    """Those that we read, with ghz's defaults."""

    open_loop: bool = msgspec.field(default=False, name="async")
    duration: str = "0"
    metadata: dict[str, str] = {}
    stream_call_count: int = 0
    stream_call_duration: str = "0"
    concurrency_schedule: str = "const"
    concurrency_start: int = 1
    concurrency_step: int = 0
    concurrency_end: int = 0
    concurrency_step_duration: str = "0"


class Scenario:
    def __init__(self, name: str, duration: int | None, rate: int | None, concurrency: int | None) -> None:
        self.config = _read(name)
        try:
            keys = self._keys
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"{name} is not a ghz config: {error}") from None
        self.cancels = keys.stream_call_count > 0 or _seconds(keys.stream_call_duration) > 0
        if duration:
            self.config["duration"] = f"{duration}s"
        if rate:
            self.config["rps"] = rate
        if concurrency:
            self._set_concurrency(concurrency)
        if self.stages and (duration or concurrency) and (seconds := _seconds(self._keys.duration)):
            # ghz's schedule ticks once more after its last stage. If the run has ended by then, the tick goes to a
            # closed channel, which is a panic. So the last stage is twice as long.
            self.config["concurrency-step-duration"] = f"{seconds / (len(self.stages) + 1):.3f}s"
        self.stage_seconds = _seconds(self._keys.concurrency_step_duration)

    @property
    def stages(self) -> range:
        """The clients at each stage of a rising ramp. Empty for any other load."""
        keys = self._keys
        if keys.concurrency_schedule != "step" or not (keys.concurrency_step > 0 and keys.concurrency_end > 0):
            return range(0)
        return range(keys.concurrency_start, keys.concurrency_end + keys.concurrency_step, keys.concurrency_step)

    @property
    def _keys(self) -> _Keys:
        return msgspec.convert(self.config, _Keys)

    def _set_concurrency(self, clients: int) -> None:
        if self._keys.open_loop:
            raise InvalidArgument("this load does not wait for answers, so --concurrency cannot bound it; use --rate")
        if self._keys.concurrency_schedule == "const":
            self.config["concurrency"] = clients
        elif clients < 2 or not self.stages:
            raise InvalidArgument("--concurrency is the top of a ramp that rises in steps, and must be 2 or more")
        else:
            step = math.ceil(clients / RAMP_STAGES)
            start = (clients - 1) % step + 1
            self.config |= {"concurrency-start": start, "concurrency-step": step, "concurrency-end": clients}


def _read(name: str) -> dict[str, Any]:
    if name not in READY:
        if not name.endswith(".json"):
            raise InvalidArgument(f"there is no scenario {name!r}; give {', '.join(READY)} or a ghz config in JSON")
        return read_json_object(user_path(name))
    config = read_json_object(_HERE / f"{name}.json")
    if "data-file" in config:  # which ghz would look for in the current folder
        config["data-file"] = str(_HERE.parent.parent / config["data-file"])
    return config


def _seconds(duration: str) -> float:
    """Of a Go duration, such as "1m30s"."""
    if not re.fullmatch(rf"0|({_PART})+", duration):
        raise InvalidArgument(f'the config\'s duration {duration!r} needs a form such as "90s" or "1m30s"')
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, duration))
