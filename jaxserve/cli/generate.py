import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from jaxserve.cli.parser import given_sampling
from jaxserve.cli.prompt_files import Entry, read_prompts
from jaxserve.cli.terminal import connect, show, show_chunk
from jaxserve.core.console import progress
from jaxserve.core.errors import Error, InvalidArgument
from jaxserve.core.outputs import Chunk, Output
from jaxserve.generator import Ask, TextGenerator, answer_all


def run(arguments: Namespace) -> None:
    if bool(arguments.prompts) == bool(arguments.input):
        raise InvalidArgument("give either a PROMPT or --input FILE")
    params = given_sampling(arguments)
    if arguments.input:
        entries = read_prompts(arguments.input, params)
    else:
        entries = [Entry(f"prompt {number}", prompt, params, {}) for number, prompt in enumerate(arguments.prompts, 1)]
    asks = [
        Ask([{"role": "user", "content": prompt}] if arguments.chat and isinstance(prompt, str) else prompt, own)
        for _, prompt, own, _ in entries
    ]
    with connect(arguments) as generator:
        if arguments.input or arguments.json or params.logprobs is not None or params.prompt_logprobs is not None:
            _print_records(generator, entries, asks)
        else:
            for ask in asks:
                _print_text(generator, ask)


def _print_text(generator: TextGenerator, ask: Ask) -> None:
    """Sample 0 streams, and any others follow it."""
    later = [""] * (ask.params.n or 1)
    for chunk in generator.stream(ask.prompt, ask.params):
        if chunk.index:
            later[chunk.index] += chunk.text
        else:
            show_chunk(chunk)
    show("\n---\n".join(later) + "\n")


def _print_records(generator: TextGenerator, entries: Sequence[Entry], asks: Sequence[Ask]) -> None:
    """A prompt that fails gets a line with its error, and costs the others nothing."""
    failures = []
    with closing(answer_all(generator, asks, keep_going=True)) as outcomes:
        shown = outcomes if sys.stdout.isatty() else progress(outcomes, "Generating", len(asks))
        for outcome, (index, entry) in zip(shown, enumerate(entries), strict=True):
            record = {"index": index, "prompt": entry.prompt} | ({"extra": entry.extra} if entry.extra else {})
            print(json.dumps(record | _describe(outcome)), flush=True)
            if isinstance(outcome, Error):
                failures.append((entry.place, outcome))
    if failures:
        place, error = failures[0]
        raise Error(f"{len(failures)} of {len(entries)} prompts failed; the first is {place}: {error}", error.code)


def _describe(outcome: Chunk | Error) -> dict[str, Any]:
    if isinstance(outcome, Error):
        return {"error": {"code": outcome.code, "message": str(outcome)}}
    values = asdict(outcome)
    record = {name: values[name] for name in ("text", "token_ids", "finish_reason", "usage")}
    record |= {
        name: values[name] for name in ("reasoning", "matched_stop", "logprobs", "prompt_logprobs") if values[name]
    }
    if isinstance(outcome, Output) and len(outcome.samples) > 1:
        record["samples"] = [_describe(sample) for sample in outcome.samples]
    return record
