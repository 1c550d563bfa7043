"""Stands in for `ghz --config=FILE`: sends a config's payloads with grpcurl, and reports in ghz's JSON.

It follows ghz's `runner` package for the keys below, and refuses any other key, where ghz would ignore it.
"""

import itertools
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TEXT = "name call host data-file cacert cert key format output duration-stop concurrency-schedule"
DURATIONS = "duration timeout concurrency-step-duration"
WHOLE = "rps total concurrency concurrency-start concurrency-step concurrency-end stream-call-count"
KINDS = {str: f"{TEXT} {DURATIONS}", int: WHOLE, bool: "insecure async count-errors", list: "data", dict: "metadata"}


def check(config):
    known = {key: kind for kind, keys in KINDS.items() for key in keys.split()}
    assert [key for key, value in config.items() if type(value) is not known.get(key)] == []
    assert all(seconds(config[key]) > 0 for key in DURATIONS.split() if key in config)
    assert config["duration-stop"] == "wait"  # by default, ghz fails the calls that are open at the end
    if config.get("concurrency-schedule") == "step":
        start, step, end = (config[f"concurrency-{key}"] for key in ("start", "step", "end"))
        assert 0 < start < end and (end - start) % step == 0
        last_tick = ((end - start) // step + 1) * seconds(config["concurrency-step-duration"])
        assert last_tick < seconds(config["duration"])


def seconds(duration):
    return float(duration.removesuffix("s"))


def payloads(config):
    """A call's JSON by its number: round robin, with the template filled in."""
    text = Path(config["data-file"]).read_text() if "data-file" in config else json.dumps(config["data"])
    assert text.startswith("[")  # or ghz does not take it for a list
    for number, payload in enumerate(itertools.cycle(json.loads(text))):
        filled = json.dumps(payload).replace("{{.UUID}}", str(uuid.uuid4())).replace("{{.RequestNumber}}", str(number))
        assert "{{" not in filled
        yield filled


def call(grpcurl, config, payload):
    flags = ["-plaintext"] if config["insecure"] else []
    flags += [f"-{name}={config[name]}" for name in ("cacert", "cert", "key") if config.get(name)]
    flags += [f"-H={name}: {value}" for name, value in config.get("metadata", {}).items()]
    command = [grpcurl, *flags, "-max-time=20", "-d", payload, config["host"], config["call"]]
    began, messages, status, error = time.monotonic_ns(), 0, "OK", ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            messages += line == "}\n"
            if messages == config.get("stream-call-count", -1):
                process.kill()
                status, error = "Canceled", "context canceled"
                break
        complaint = process.stderr.read()
    if status == "OK" and process.returncode:
        found = re.search(r"Code: (\w+)\s+Message: (.*)", complaint)
        status, error = found.groups() if found else ("Unavailable", complaint)
    error = error and f"rpc error: code = {status} desc = {error}"
    return {"latency": time.monotonic_ns() - began, "status": status, "error": error}


def load(grpcurl, config):
    began, lock, details = time.monotonic(), threading.Lock(), []
    upcoming = itertools.islice(payloads(config), 200)

    def client(delay, most_calls):
        time.sleep(delay)
        for _ in range(most_calls):
            with lock:
                payload = next(upcoming, None)
            if payload is None or time.monotonic() - began > seconds(config["duration"]):
                return
            details.append(call(grpcurl, config, payload))

    if config.get("async"):
        clients = [(number / config["rps"], 1) for number in range(int(config["rps"] * seconds(config["duration"])))]
    elif config.get("concurrency-schedule") == "step":
        start, step, end = (config[f"concurrency-{key}"] for key in ("start", "step", "end"))
        stages = [max(math.ceil((number - start) / step), 0) for number in range(1, end + 1)]
        clients = [(stage * seconds(config["concurrency-step-duration"]), 200) for stage in stages]
    else:
        clients = [(0, 200)] * config["concurrency"]
    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(client, *zip(*clients, strict=True)))
    return details, time.monotonic() - began


def report(config, details, elapsed):
    counted = sorted(one["latency"] for one in details if not one["error"] or config.get("count-errors"))
    percentiles = [
        {"percentage": percent, "latency": counted[math.ceil(len(counted) * percent / 100) - 1]}
        for percent in ((10, 25, 50, 75, 90, 95, 99) if counted else ())
    ]
    return {
        "endReason": "timeout",
        "options": {"call": config["call"], "metadata": config.get("metadata")},
        "count": len(details),
        "total": round(elapsed * 1e9),
        "rps": len(details) / elapsed,
        "errorDistribution": Counter(one["error"] for one in details if one["error"]),
        "statusCodeDistribution": Counter(one["status"] for one in details),
        "latencyDistribution": percentiles or None,
        "details": details,
    }


if __name__ == "__main__":
    (argument,) = sys.argv[1:]
    config = json.loads(Path(argument.removeprefix("--config=")).read_text())
    check(config)
    assert config["format"] == "json"
    Path(config["output"]).write_text(json.dumps(report(config, *load(os.environ["GRPCURL"], config))))
