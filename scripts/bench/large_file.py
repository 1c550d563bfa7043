"""Memory of `generate --input --output` over 100,000 rows, on the tests' scripted engine, with a kill -9 half way.

Exits 1 if memory does not stay level, or if the finished file lacks a row or is out of order.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from scripts.bench.configs import TOY, write_config
from scripts.bench.load import random_prompt
from scripts.bench.memory import GIVE_BACK_FREED_MEMORY

ROWS, PROMPT_TOKENS = 100_000, 64
EVERY = ROWS // 10
LEVEL_MIB = 8  # above the reading after the first tenth
SCRIPTED = Path(__file__).parents[2] / "tests/scripted.py"


def write_input(path: Path) -> None:
    """Every other row is in OpenAI's batch format."""
    generator = random.Random(0)
    with path.open("w") as file:
        for index in range(ROWS):
            body = {"prompt": random_prompt(generator, PROMPT_TOKENS, 500), "max_tokens": generator.randint(1, 8)}
            batch = {"custom_id": f"row-{index}", "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(batch if index % 2 else body), file=file)


def readings(command: list[str], output: Path, kill_at: int | None) -> Iterator[tuple[int, float, float]]:
    """Runs the command. Yields the rows in the output, and the resident MiB of the front and of its children."""
    with subprocess.Popen(command, env=os.environ | GIVE_BACK_FREED_MEMORY, stderr=subprocess.DEVNULL) as process:
        front, rows, offset = psutil.Process(process.pid), 0, 0
        while process.poll() is None:
            with suppress(psutil.Error, FileNotFoundError), output.open("rb") as file:
                file.seek(offset)
                new = file.read()
                rows, offset = rows + new.count(b"\n"), offset + len(new)
                engine = sum(child.memory_info().rss for child in front.children())
                yield rows, front.memory_info().rss / 2**20, engine / 2**20
            if kill_at and rows >= kill_at:
                process.kill()
            time.sleep(0.1)


def main(folder: Path) -> bool:
    write_input(source := folder / "in.jsonl")
    output, model = folder / "out.jsonl", write_config(str(folder), TOY)
    command = [sys.executable, str(SCRIPTED), "generate", "--model", str(model), "--load-format", "dummy"]
    command += ["--input", str(source), "--output", str(output)]
    began, shown = time.monotonic(), 0
    settled: list[float] = []
    peaks = [0.0, 0.0]
    print("    rows  front MiB  engine MiB")
    for kill_at in ROWS // 2, None:
        for rows, *sizes in readings(command, output, kill_at):
            peaks = list(map(max, peaks, sizes))
            if rows >= shown + EVERY:
                shown, settled = shown + EVERY, settled or sizes
                print(f"{shown:8} {sizes[0]:10.1f} {sizes[1]:11.1f}", flush=True)
    with output.open() as file:
        whole = [json.loads(line)["index"] for line in file] == list(range(ROWS))
    megabytes = [path.stat().st_size / 1e6 for path in (source, output)]
    print(f"    peak {peaks[0]:10.1f} {peaks[1]:11.1f}")
    print(f"{time.monotonic() - began:.0f} s, {megabytes[0]:.0f} MB in, {megabytes[1]:.0f} MB out. Whole: {whole}")
    return whole and all(peak - first < LEVEL_MIB for peak, first in zip(peaks, settled, strict=True))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(0 if main(Path(name)) else 1)
