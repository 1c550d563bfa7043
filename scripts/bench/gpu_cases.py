"""The GPU suite's work, which jaxserve and its peer both read, and the file of figures that both write.

The peer's Python may have none of jaxserve's dependencies, so this needs none.
"""

import argparse
import functools
import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.configs import LLAMA_8B, MXFP4, PUBLISHED, TOY, TOY_EXPERTS, TOY_GPT_OSS, TOY_HYBRID

type Spans = list[tuple[int, int]]  # (position, count) a row

OURS, PEER, CARD, GREEDY, BASE = "jaxserve", "peer", "card", "greedy", "base"
TEMPERATURE, TOP_P = 0.8, 0.95
EXPERTS_OPTIONS = {"num_pages": 128 * 17}  # beside 61 GB of weights, an H100 has little more room than this


class Load(NamedTuple):
    requests: int
    prompt: int
    output: int


class Sizes(NamedTuple):
    """A case is named for its real size, at a toy size too."""

    config: dict[str, Any]
    experts: dict[str, Any]  # the config of a mixture of experts
    hybrid: dict[str, Any]  # and of a model with recurrent layers
    options: dict[str, int]  # the engine's, where they are not the defaults
    attention: dict[str, Spans]
    steps: dict[str, Spans]
    saturated: Load
    one_stream: Load
    streams: Load  # its mean context is that of `bare_step`
    saturated_fp8: Load  # the server has half as many slots, which is as many as an H100 has KV for
    gpt_oss: dict[str, Any]
    saturated_gpt_oss: Load  # likewise

    @property
    def flags(self) -> list[str]:
        return as_flags(self.options)

    @property
    def adapters(self) -> Load:
        """One full batch."""
        return self.streams

    @property
    def bare_step(self) -> Spans:
        return decodes([self.streams.prompt + self.streams.output // 2] * self.streams.requests)


def as_flags(options: dict[str, Any]) -> list[str]:
    """Spell the engine's options for `jaxserve serve`."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def decodes(contexts: list[int]) -> Spans:
    return [(context - 1, 1) for context in contexts]


EVEN, RAGGED, LONG, CHUNK, MIXED = ATTENTION = (
    "attention, 128 decodes of 1,024",
    "attention, 128 decodes of 64 to 4,096",
    "attention, 1 decode of 32,768",
    "attention, 2,048 tokens at 4,096",
    "attention, that and 128 decodes",
)
STEPS = "step, 1 decode", "step, 128 decodes", "step, 2,048-token prompt"
BARE, BARE_SAMPLED = "bare step, greedy", "bare step, sampled"
STREAMS, SATURATED, ONE_STREAM = "served, 256 sampled streams", "served, saturated", "served, one stream"
ADAPTERS = "saturated, 8 adapters"
INVARIANT = "served, saturated, batch-invariant"
# The step that each scheme is meant to speed up.
QUANTIZED = {"int8": STEPS[0], "int4": STEPS[0], "w8a8": STEPS[2], "fp8": STEPS[2]}
COLD, WARM = "start, cold", "start, warm"
READING, MULTIPLYING = "limit, reading", "limit, multiplying"
EXPERT_STEPS = "experts, 1 decode", "experts, 128 decodes", "experts, 2,048-token prompt"
DRAFT_STEPS = {drafts: f"step, 1 decode, EAGLE-3 drafts: {drafts}" for drafts in (1, 3, 5, 7)}
NEEDED_ACCEPTANCE = "acceptance needed for 373 tokens/s"
SGLANG_EAGLE3 = 373  # tokens a second, as SGLang publishes for one stream of Llama-3.1-8B on an H100
HYBRID_STEP = "hybrid, 128 decodes"
SAMPLING = "step, 256 sampled decodes"
SATURATED_FP8, TRAFFIC_FP8 = "served, saturated, fp8", "served, saturated, fp8, its reads"
SATURATED_GPT_OSS = "served, saturated, gpt-oss-20b"
# The heads and rows of each case of latent attention. DeepSeek V3 has 128 heads, and so 16 on each of eight GPUs.
LATENT = {
    "latent 16, 128 decodes of 4,096": (16, decodes([4096] * 128)),
    "latent 128, 128 decodes of 4,096": (128, decodes([4096] * 128)),
    "latent 16, 1 decode of 32,768": (16, decodes([32768])),
    "latent 20, 2,048 tokens at 4,096": (20, [(2048, 2048)]),
}


def sizes(toy: bool) -> Sizes:
    if toy:
        few, chunk = decodes([8] * 2), [(16, 64)]
        attention = few, decodes([5, 70]), decodes([256]), chunk, few + chunk
        steps = decodes([8]), few, [(0, 8)]
        options = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "page_size": 64, "num_pages": 2}
        configs, loads = (TOY, TOY_EXPERTS, TOY_HYBRID), (Load(3, 4, 3), Load(1, 4, 4), Load(2, 2, 12), Load(4, 4, 3))
        gpt_oss = TOY_GPT_OSS | MXFP4, Load(4, 4, 3)
    else:
        many, chunk = decodes([1024] * 128), [(2048, 2048)]
        ragged = decodes(random.Random(0).choices(range(64, 4097), k=128))
        attention = many, ragged, decodes([32768]), chunk, many + chunk
        steps = decodes([1024]), many, [(0, 2048)]
        configs, options = (LLAMA_8B, PUBLISHED["qwen3_moe"], PUBLISHED["qwen3_5"]), {}
        loads = Load(512, 1000, 1000), Load(1, 896, 256), Load(256, 768, 512), Load(896, 1000, 1000)
        gpt_oss = PUBLISHED["gpt_oss"] | MXFP4, Load(1536, 1000, 1000)
    return Sizes(
        *configs,
        options,
        dict(zip(ATTENTION, attention, strict=True)),
        dict(zip(STEPS, steps, strict=True)),
        *loads,
        *gpt_oss,
    )


class Figure(NamedTuple):
    name: str
    side: str  # OURS, PEER, CARD, or a variant of ours
    value: float
    unit: str
    device: str


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--figures", type=Path, metavar="FILE", help="append a line of JSON for each figure")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script on a CPU")
    return parser


def record(file: Path | None, name: str, side: str, value: float, unit: str) -> None:
    """Written at once, so that a run that is cut short keeps what it has measured."""
    print(f"{name}: {side}: {value:,.2f} {unit}", flush=True)
    if file:
        with file.open("a") as lines:
            lines.write(json.dumps(Figure(name, side, value, unit, _device())._asdict()) + "\n")


@functools.cache
def _device() -> str:
    """The card's model and UUID, so that no ratio is taken between two cards."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    command = "nvidia-smi", "--id=" + first, "--query-gpu=name,uuid", "--format=csv,noheader"
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
