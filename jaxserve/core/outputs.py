"""What a caller gets back: chunks as they stream, and the outputs that they add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import groupby
from operator import attrgetter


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
class ToolCall:
    """What is new in the answer's call `index`. Its first part has the `id` and the `name`."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON


@dataclass(frozen=True, slots=True)
class Chunk:
    """What is new in sample `index`. Its last chunk has the `finish_reason`, `matched_stop` and `usage`."""

    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    matched_stop: str | None = None
    usage: Usage | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    weights_version: int = 0  # of the weights that made its last token
    leading_versions: tuple[int, ...] = ()  # for each of its first tokens, if an update came after them
    prompt_token_ids: Sequence[int] = ()  # in an `Output` and its samples, and not in a stream

    @property
    def token_versions(self) -> list[int]:
        """The version of the weights that made each of `token_ids`."""
        return [*self.leading_versions, *[self.weights_version] * (len(self.token_ids) - len(self.leading_versions))]


@dataclass(frozen=True, slots=True)
class PooledChunk(Chunk):
    """The only chunk of a `PoolingInput`."""

    pooled: bytes = b""  # float32


@dataclass(frozen=True, slots=True)
class Output(Chunk):
    """A whole answer. It reads as its first sample; `samples` holds all `n`."""

    samples: list[Chunk] = field(default_factory=list, repr=False)


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Joins consecutive chunks of one sample into one."""
    if len(chunks) == 1:
        return chunks[0]
    leading_versions: tuple[int, ...] = ()
    if any(chunk.leading_versions or chunk.weights_version != chunks[-1].weights_version for chunk in chunks):
        leading_versions = tuple(version for chunk in chunks for version in chunk.token_versions)
    return replace(
        chunks[-1],
        leading_versions=leading_versions,
        text="".join(chunk.text for chunk in chunks),
        token_ids=[id for chunk in chunks for id in chunk.token_ids],
        logprobs=[entry for chunk in chunks for entry in chunk.logprobs],
        prompt_logprobs=chunks[0].prompt_logprobs,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=join_calls(call for chunk in chunks for call in chunk.tool_calls),
    )


def join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls = (list(own) for _, own in groupby(parts, attrgetter("index")))
    return [replace(own[0], arguments="".join(part.arguments for part in own)) for own in calls]


def collect(stream: Iterable[Chunk]) -> Output:
    by_index: dict[int, list[Chunk]] = defaultdict(list)
    for chunk in stream:
        by_index[chunk.index].append(chunk)
    prompt = [id for chunks in by_index.values() for id in chunks[0].prompt_token_ids]  # which one chunk brings
    samples = [replace(join(by_index[index]), prompt_token_ids=prompt) for index in sorted(by_index)]
    return Output(**{name: getattr(samples[0], name) for name in Chunk.__match_args__}, samples=samples)
