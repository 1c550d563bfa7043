"""What a caller gets back: chunks as they stream, and the outputs that they add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list["Logprob"] = field(default_factory=list)  # the likeliest tokens at this position, best first


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new in sample `index`. The last three fields are set on that sample's last chunk."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class Output(Chunk):
    """A whole answer. It reads as its first sample; `samples` holds all `n`."""

    samples: list[Chunk] = field(default_factory=list, repr=False)


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Consecutive chunks of one sample as one."""
    if len(chunks) == 1:
        return chunks[0]
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[id for chunk in chunks for id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        prompt_logprobs=chunks[0].prompt_logprobs,
    )


def collect(stream: Iterable[Chunk]) -> Output:
    by_index: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in stream:
        by_index[chunk.index].append(chunk)
    samples = [join(by_index[index]) for index in sorted(by_index)]
    return Output(**{name: getattr(samples[0], name) for name in Chunk.__match_args__}, samples=samples)
