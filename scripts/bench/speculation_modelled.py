"""Models what each proposer gains or loses on an H100 and a v6e, with the production scheduler on a roofline.

Each cell is the output tokens a second with drafts, over those without. Exits 1 if any is below 0.95.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from jaxserve.cli import main as jaxserve
from scripts.bench.configs import EAGLE3_8B, LLAMA_1B, LLAMA_8B, PUBLISHED, write_config

ACCEPTANCES = 0, 0.3, 0.8
LOADS = {  # each with the chip's default options
    "1 stream": "--num-prompts 2 --max-concurrency 1 --input-len 512 --output-len 192",
    "32 streams": "--num-prompts 32 --input-len 256 --output-len 96",
    "256 streams": "--num-prompts 256 --input-len 64 --output-len 48",
}
LEAST = 0.95


def throughputs(folder: Path, words: str) -> list[float]:
    with contextlib.redirect_stdout(io.StringIO()):
        assert jaxserve(["simulate", *words.split(), "--json", str(folder / "runs.json")]) == 0
    return [run["output_throughput"] for run in json.loads((folder / "runs.json").read_text())["runs"]]


def main() -> int:
    worst = 1.0
    with tempfile.TemporaryDirectory() as scratch:

        def written(name: str, config: dict[str, Any]) -> Path:
            Path(scratch, name).mkdir()
            return write_config(Path(scratch, name), config)

        llama, qwen = written("llama", LLAMA_8B), written("qwen", PUBLISHED["qwen3_5"])
        for_llama = {"`ngram`": "ngram", "EAGLE-3": written("head", EAGLE3_8B), "1B model": written("small", LLAMA_1B)}
        print("| Chip | Load | Drafts from | " + " | ".join(f"{one:.0%} right" for one in ACCEPTANCES) + " |")
        print("|---" * (3 + len(ACCEPTANCES)) + "|")
        for chip in "h100", "v6e":
            for title, load in LOADS.items():
                for model, proposers in (llama, for_llama), (qwen, {"`mtp`": "mtp"}):
                    variants = " ".join(f"speculative={proposer}" for proposer in proposers.values())
                    words = f"{model} --chip {chip} --max-model-len 1024 {load} --compare continuous {variants}"
                    runs = [throughputs(Path(scratch), f"{words} --draft-acceptance {one}") for one in ACCEPTANCES]
                    for number, name in enumerate(proposers, start=1):
                        ratios = [run[number] / run[0] for run in runs]
                        worst = min(worst, *ratios)
                        print(
                            f"| {chip} | {title} | {name} | {' | '.join(f'{one:.2f}' for one in ratios)} |", flush=True
                        )
    return int(worst < LEAST)


if __name__ == "__main__":
    sys.exit(main())
