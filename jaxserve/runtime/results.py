"""Waits for a step's arrays, and cuts them into a `Result` for each row."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import jax
import numpy as np

from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Result, Row
from jaxserve.runtime.step.forward import Pooled, Sampled
from jaxserve.runtime.step.sampling import IMPOSSIBLE, Choice


def read_results(
    rows: Sequence[Row],
    sampled: Sampled,
    scores: list[Choice],
    pooled: list[Pooled],
    wait_for_drafts: Callable[[], Iterable[list[int]]],
) -> list[Result]:
    """`scores` and `pooled` are tiles, which between them have an entry for each of the rows' scored tokens."""
    choice = sampled.choice
    if any(row.spec.sampling.logprobs is not None for row in rows):
        choice = _on_host(choice)
    tokens = np.asarray(choice.token).tolist()
    by_row = [np.asarray(field).tolist() for field in (sampled.cursor, sampled.accepted, sampled.finite)]
    scored_tokens = ((tile, index) for tile in map(_on_host, scores) for index in range(len(tile.token)))
    pooled_tokens = (entry for tile in map(_on_host, pooled) for entry in zip(*tile, strict=True))
    results = []
    first = 0
    for row, cursor, accepted, finite, drafts in zip(rows, *by_row, wait_for_drafts(), strict=False):
        sampling = row.spec.sampling
        end = first + row.samples + accepted
        logprobs = []
        prompt_logprobs = []
        states = None
        if sampling.logprobs is not None:
            logprobs = [_logprob(choice, index, sampling.logprobs) for index in range(first, end)]
        if row.scored and (pooling := row.spec.pooling):
            own = islice(pooled_tokens, len(row.scored))
            vectors = [logits[: len(pooling.logits)] if pooling.logits else state for state, logits in own]
            states = np.array(vectors, np.float32)
            finite = finite and bool(np.isfinite(states).all())
        elif row.scored:
            for tile, index in islice(scored_tokens, len(row.scored)):
                finite = finite and bool(tile.finite[index])
                prompt_logprobs.append(_logprob(tile, index, sampling.prompt_logprobs or 0))
        results.append(Result(cursor, tokens[first:end], logprobs, prompt_logprobs, finite, drafts, states))
        first += 1 + row.drafts
    return results


def _on_host[Arrays](arrays: Arrays) -> Arrays:
    copied: Arrays = jax.tree.map(np.asarray, arrays)
    return copied


def _logprob(choice: Choice, index: int, alternatives: int) -> Logprob:
    """Returns one token's logprob. Tokens that could not have been drawn are left out of its alternatives."""
    pairs = zip(choice.top_tokens[index, :alternatives].tolist(), choice.top_logprobs[index].tolist(), strict=False)
    top = [Logprob(token, value) for token, value in pairs if value > IMPOSSIBLE]
    return Logprob(int(choice.token[index]), float(choice.logprob[index]), top)
