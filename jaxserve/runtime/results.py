"""What the device sends back for a step, as a `Result` for each row."""

from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Result, Row
from jaxserve.runtime.compile.programs import SCORE_TILE
from jaxserve.runtime.step.forward import Sampled
from jaxserve.runtime.step.sampling import IMPOSSIBLE, Choice


def read_results(
    rows: Sequence[Row], sampled: Sampled, scores: list[Choice], drafted: Callable[[], Iterable[list[int]]]
) -> list[Result]:
    """Wait for a step."""
    (cursors, accepted, sound, choice), scores = jax.tree.map(np.asarray, (sampled, scores))
    scored = ((tile, index) for tile in scores for index in range(SCORE_TILE))
    results, tokens, first = [], choice.token.tolist(), 0
    for row, cursor, more, finite, drafts in zip(
        rows, cursors.tolist(), accepted.tolist(), sound.tolist(), drafted(), strict=False
    ):
        sampling, end = row.spec.sampling, first + row.samples + more
        logprobs, prompt_logprobs = [], []
        if sampling.logprobs is not None:
            logprobs = [_logprob(choice, pick, sampling.logprobs) for pick in range(first, end)]
        for _ in row.scored:
            tile, place = next(scored)
            finite = finite and bool(tile.finite[place])
            prompt_logprobs.append(_logprob(tile, place, sampling.prompt_logprobs or 0))
        results.append(Result(cursor, tokens[first:end], logprobs, prompt_logprobs, finite, drafts))
        first += 1 + row.drafts
    return results


def _logprob(choice: Choice, index: int, alternatives: int) -> Logprob:
    """Tokens that could not have been drawn are left out of the alternatives."""
    tokens, values = choice.top_tokens[index, :alternatives].tolist(), choice.top_logprobs[index].tolist()
    top = [Logprob(token, value) for token, value in zip(tokens, values, strict=False) if value > IMPOSSIBLE]
    return Logprob(int(choice.token[index]), float(choice.logprob[index]), top)
