"""Answers within five minutes whether jaxserve works on this GPU. It times nothing, so its servers all run at once.

Each check is a server, reached over gRPC. As it starts, it compares each op's kernel with the XLA version at the
model's own sizes, and the check fails if any op then runs on XLA. Published shapes must serve with dummy weights. Small
checkpoints must give, in bfloat16, the logprobs that transformers gives in float32.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

import psutil
from prometheus_client.parser import text_string_to_metric_families

from jaxserve import Client, SamplingParams
from scripts.bench import gpu_cases as cases
from scripts.bench.configs import write_config
from scripts.bench.gpu_checkpoints import CHECKPOINTS
from scripts.bench.load import random_prompt
from scripts.bench.server import Server

SECONDS = 260  # for the servers; the rest of five minutes is for the scores
# Servers share the GPU, so each takes memory only as it needs it, and keeps no program that was tuned in that crowd.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
OPTIONS = {"dtype": "bfloat16", "tensor_parallel_size": 1, "compilation_cache_dir": "off"}
LAST_LINES = 25  # of a failed server's log
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 256, "page_size": 64, "num_pages": 256}
TWO_TOKENS = {200: 50.0, 201: 50.0}  # an answer of these alone repeats itself, so that drafts are made and accepted


class Check(NamedTuple):
    config: dict[str, Any]
    options: dict[str, Any]
    prompts: tuple[int, ...]  # their lengths
    output: int


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    greedy: bool


def list_checks(toy: bool, attention: str) -> dict[str, Check]:
    """The largest come first. Two of the published shapes keep only as many layers as have every kind."""
    work, dummy = cases.sizes(toy), {"load_format": "dummy"}
    prompts = 1, 63, 200, 570, 1100
    checks = {
        "llama-8b": Check(work.config, dummy | {"num_pages": 1280}, (1000,) * 64, 64),
        "qwen3-30b-a3b": Check(work.experts | ({} if toy else {"num_hidden_layers": 1}), dummy | SMALL, prompts, 16),
        "qwen3.5-9b": Check(work.hybrid | ({} if toy else {"num_hidden_layers": 4}), dummy | SMALL, prompts, 16),
        **{name: Check(one.config, {**SMALL, **one.options}, prompts, 80) for name, one in CHECKPOINTS.items()},
    }
    options = OPTIONS | {"attention": attention} | work.options | ({"max_model_len": 64} if toy else {})
    checks = {name: check._replace(options=check.options | options) for name, check in checks.items()}
    return {name: check._replace(prompts=(1, 11), output=6) for name, check in checks.items()} if toy else checks


def fallbacks(kernels: Mapping[str, str], wanted: str) -> list[str]:
    """The ops that `GetInfo` names on another backend than the `wanted` one. It must at least name attention."""
    backends = {"attention": "nothing", **kernels}
    return [f"{op} runs on {backend}" for op, backend in sorted(backends.items()) if backend != wanted]


def accepted_drafts(server: Server) -> float:
    with urlopen(f"http://{server.http_address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name.endswith("accepted_draft_tokens_total"))


@contextmanager
def connect(folder: Path, check: Check) -> Iterator[tuple[Server, Client]]:
    """A failure carries the server's log, which has the cause of any fallback."""
    with Server(folder, "--log-requests=off", *cases.as_flags(check.options), env=os.environ | SHARING) as server:
        try:
            with Client(server.address) as client:
                yield server, client
        except Exception as error:
            raise RuntimeError(f"{error}\n{server.log}") from error


def serve(name: str, folder: Path, check: Check) -> list[Answer]:
    """Ask for each prompt with sampling, and then greedily, from the prefix cache."""
    asked, generator = check.options["attention"], random.Random(0)
    prompts = [random_prompt(generator, length, check.config["vocab_size"]) for length in check.prompts]
    common: dict[str, Any] = {"max_tokens": check.output, "ignore_eos": True, "seed": 0}
    common["logprobs"] = 0 if name in CHECKPOINTS else None
    bias = TWO_TOKENS if "speculative" in check.options else None
    greedy = SamplingParams(temperature=0, **common)
    sampled = SamplingParams(temperature=cases.TEMPERATURE, top_p=cases.TOP_P, logit_bias=bias, **common)
    with connect(folder, check) as (server, client):
        if wrong := fallbacks(client.info().kernels, "gpu" if asked == "auto" else asked):
            raise RuntimeError(", ".join(wrong))
        answers = [
            Answer(prompt, output.token_ids, [entry.logprob or 0 for entry in output.logprobs], params is greedy)
            for params in (sampled, greedy)
            for prompt, output in zip(prompts, client.generate(prompts, params, progress=False), strict=True)
        ]
        if any(len(answer.tokens) != check.output for answer in answers):
            raise RuntimeError("the server gave other lengths than were asked for")
        stats, accepted = client.stats(), accepted_drafts(server)
        if stats.compilations_after_warmup and not asked.endswith("-interpret"):  # an interpreter compiles as it goes
            raise RuntimeError("the server compiled after its start")
    print(f"{name}: served, with {stats.preemptions} preemptions and {accepted:.0f} accepted drafts", flush=True)
    return answers


def worst_error(answers: list[Answer], scores: list[dict[str, list[float]]]) -> float:
    """The largest of the answers' mean errors. A greedy token must also be the best one, or within rounding of it."""

    def mean_error(answer: Answer, score: dict[str, list[float]]) -> float:
        entries = zip(answer.logprobs, score["own"], score["best"], strict=True)
        return statistics.fmean(abs(found - own) + answer.greedy * (best - own) for found, own, best in entries)

    errors = [mean_error(answer, score) for answer, score in zip(answers, scores, strict=True)]
    return max(error if error >= 0 else float("inf") for error in errors)  # `max` would pass over NaN


def ask_transformers(python: str, action: str, folders: list[Path]) -> None:
    if folders:
        subprocess.run([python, "-m", "scripts.bench.transformers_scores", action, *folders], check=True)


def serve_all(checks: dict[str, Check], root: Path, arguments: argparse.Namespace) -> dict[str, Future[list[Answer]]]:
    """Every result is ready on return. The published shapes start while the checkpoints are written."""
    deadline = time.monotonic() + arguments.seconds
    for name, check in checks.items():
        (root / name).mkdir()
        write_config(root / name, check.config)
    small = [name for name in checks if name in CHECKPOINTS]
    with ThreadPoolExecutor(arguments.jobs or len(checks)) as threads:
        runs = {name: threads.submit(serve, name, root / name, checks[name]) for name in checks if name not in small}
        try:
            ask_transformers(arguments.peer, "write", [root / name for name in small])
            runs |= {name: threads.submit(serve, name, root / name, checks[name]) for name in small}
            wait(runs.values(), deadline - time.monotonic())
        finally:
            for name in (name for name, run in runs.items() if not run.done()):
                print(f"{name}: stopped before it had finished", flush=True)
            threads.shutdown(wait=False, cancel_futures=True)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
    return runs


def compare_all(answers: dict[str, list[Answer]], root: Path, peer: str) -> list[str]:
    """The names of the checkpoints whose answers are not transformers'."""
    for name, own in answers.items():
        (root / name / "answers.json").write_text(json.dumps([answer._asdict() for answer in own]))
    ask_transformers(peer, "score", [root / name for name in answers])
    failed = []
    for name, own in answers.items():
        error = worst_error(own, json.loads((root / name / "scores.json").read_text()))
        print(f"{name}: logprobs differ from transformers' by {error:.4f}, of {CHECKPOINTS[name].tolerance} allowed")
        if error > CHECKPOINTS[name].tolerance:
            failed.append(name)
    return failed


def shorten(failure: str) -> str:
    """Keep a failure's first line, the warnings in its log, and the log's end."""
    first, _, rest = failure.partition("\n")
    log = [line for line in rest.splitlines() if line and not re.search(r"\d+/\d+ \|", line)]  # no progress bar
    return "\n".join([first, *(line for line in log[:-LAST_LINES] if " WARNING " in line), *log[-LAST_LINES:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"of: {' '.join(list_checks(False, 'auto'))}")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--peer", default=sys.executable, metavar="PYTHON", help="one that has torch and transformers")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the script on a CPU")
    parser.add_argument("--jobs", type=int, help="servers at once (default: all)")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="after which the servers are stopped")
    arguments = parser.parse_args()
    checks = list_checks(arguments.toy, arguments.attention)
    if unknown := set(arguments.names) - set(checks):
        parser.error(f"there is no check named {min(unknown)}")
    checks = {name: check for name, check in checks.items() if name in (arguments.names or checks)}

    failed, answers = [], {}
    with tempfile.TemporaryDirectory() as root:
        for name, run in serve_all(checks, Path(root), arguments).items():
            if error := "it never started" if run.cancelled() else run.exception():
                print(f"{name}: FAILED: {shorten(str(error))}", flush=True)
                failed.append(name)
            elif name in CHECKPOINTS:
                answers[name] = run.result()
        failed += compare_all(answers, Path(root), arguments.peer)
    print(f"First light FAILED: {' '.join(failed)}" if failed else f"First light passed: {' '.join(checks)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
