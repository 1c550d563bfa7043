"""Which programs sample, and which of them a request needs.

On a GPU each condition makes the host wait for the chip, so a program does all of its stages for every batch, and the
host picks the cheapest one that serves all rows. Elsewhere one program skips the stages that no row uses.
"""

from typing import NamedTuple

from jaxserve.core.messages import Sampling

# `sampling._draw_from_shortlist` says why these three go together.
SHORTLIST = 64  # tokens
RECORDS = 16
LEAST_SHORTLIST_TOP_P = 0.5

FEW_ROWS = 32
MANY_ROWS = 128  # up to here, a GPU makes logits in the time that it takes to read the head's weights


class Sampler(NamedTuple):
    """A program that samples. Each serves all that the ones before it serve, and gives them the same tokens."""

    name: str
    draws: bool = False  # with a temperature, min-p, and the top-k and top-p that a shortlist can decide
    extras: bool = False  # biases, penalties, masks and logprobs
    searches: bool = False  # for the cut-off of any top-k and top-p

    def serves(self, sampling: Sampling, vocab_size: int, *, processed_logprobs: bool) -> bool:
        has_logprobs = sampling.logprobs is not None
        if not self.extras and (has_logprobs or sampling.adjusts_logits or sampling.masked):
            return False
        if sampling.greedy or self.searches:
            return True
        # A shortlist finds the token, but not where top-p cuts, which processed logprobs show.
        least_top_p = 1 if has_logprobs and processed_logprobs else LEAST_SHORTLIST_TOP_P
        return self.draws and sampling.top_p >= least_top_p and not SHORTLIST < sampling.top_k < vocab_size


ARGMAX = Sampler("argmax")
DRAW = Sampler("draw", draws=True)
ADJUST = Sampler("adjust", draws=True, extras=True)
SAMPLE = Sampler("sample", draws=True, extras=True, searches=True)
SAMPLERS = {sampler.name: sampler for sampler in (ARGMAX, DRAW, ADJUST, SAMPLE)}


def least_tier(sampling: Sampling, vocab_size: int, *, processed_logprobs: bool) -> int:
    """Returns a request's tier: the index in `SAMPLERS` of the first that serves it."""
    served = [one.serves(sampling, vocab_size, processed_logprobs=processed_logprobs) for one in SAMPLERS.values()]
    return served.index(True)


def choose_samplers(
    row_buckets: list[int], *, branches: bool, invariant: bool
) -> dict[tuple[int, int], tuple[Sampler, int]]:
    """Maps a step's bucket of rows, and the highest tier that they need, to the sampler and bucket that it runs."""
    buckets = {ARGMAX: row_buckets, SAMPLE: row_buckets} if branches else _buckets_on_a_gpu(row_buckets)
    if invariant:  # where a row must not change its program with its neighbours
        buckets = {SAMPLE: buckets[ARGMAX]}
    samplers = list(SAMPLERS.values())
    programs = sorted((size, samplers.index(sampler)) for sampler, sizes in buckets.items() for size in sizes)
    return {
        (rows, needed): next((samplers[tier], size) for size, tier in programs if size >= rows and tier >= needed)
        for rows in row_buckets
        for needed in range(len(samplers))
    }


def _buckets_on_a_gpu(row_buckets: list[int]) -> dict[Sampler, list[int]]:
    """Gives each sampler few buckets, so that more samplers do not slow the start. A little padding is cheap."""
    most = row_buckets[-1]
    if most < MANY_ROWS:
        return {ARGMAX: [most], DRAW: [most], SAMPLE: [most]}
    common = [FEW_ROWS, *(rows for rows in row_buckets if rows >= MANY_ROWS)]
    return {ARGMAX: common, DRAW: common, ADJUST: [FEW_ROWS, most], SAMPLE: [FEW_ROWS, most]}
