"""The `Executor` for real devices."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Plan, Result, Row
from jaxserve.models.decoder import Decoder
from jaxserve.runtime import compile_cache
from jaxserve.runtime.batch import pack
from jaxserve.runtime.programs import SCORE_TILE, Key, Programs
from jaxserve.runtime.sampling import IMPOSSIBLE, Choice
from jaxserve.runtime.slots import EMPTY, fill_slot
from jaxserve.runtime.swap import HostPages


class Runner:
    """Owns the device's state. Every program takes it donated and gives it back, so device work has one order."""

    def __init__(self, model: Decoder, programs: Programs) -> None:
        self._shapes, self._vocab_size = programs.shapes, programs.vocab_size
        self._stem = jax.tree.leaves(model.stem)
        self._blocks = [jax.tree.leaves(layers) for layers in batched(model.layers, programs.block)]
        # Compiling comes before the pool, because a GPU's autotuner needs free memory.
        self._compiled = programs.compile()
        self.slots = _zeros(programs.slots)
        self.pools = _zeros([[programs.pool] * programs.block for _ in self._blocks])
        self._host = HostPages(programs, self._compiled)
        self._warm_up(programs.samplers)
        self._compilations_at_warmup = compile_cache.compilations()

    @property
    def compilations_after_warmup(self) -> int:
        return compile_cache.compilations() - self._compilations_at_warmup

    def stand_in(self, key: Key, other: Key) -> None:
        """From now on run `other` where `key` is due. Any bucket's program can take a smaller one's step."""
        self._compiled[key] = self._compiled[other]

    def forward(self, plan: Plan, tokens: int = 0) -> None:
        self.pools = self._host.copy(self.pools, plan.copies)
        for bind in plan.binds:
            values = fill_slot(bind, self._shapes, self._vocab_size)
            self.slots = self._compiled[Key("bind")](self.slots, np.int32(bind.slot), values)
        tokens = tokens or plan.work.token_bucket
        begin, run_layers = self._compiled[Key("begin", tokens)], self._compiled[Key("layers", tokens)]
        self.slots, self._step, self.hidden = begin(self._stem, self.slots, pack(plan, self._shapes))
        for index, weights in enumerate(self._blocks):
            self.pools[index], self.hidden = run_layers(
                weights, self.pools[index], self.hidden, self._step, self.slots.page_table
            )

    def sample(self, plan: Plan, key: Key | None = None) -> Callable[[], list[Result]]:
        name = "argmax" if all(row.spec.sampling.argmax_only for row in plan.rows) else "sample"
        program = self._compiled[key or Key(name, plan.work.row_bucket)]
        self.slots, sampled = program(self._stem, self.slots, self.hidden, self._step)
        starts = accumulate((row.count + row.padding for row in plan.rows), initial=0)
        scored = [(start + index, row) for start, row in zip(starts, plan.rows, strict=False) for index in row.scored]
        scores = [
            self._score([token for token, _ in tile], max(row.spec.sampling.prompt_logprobs or 0 for _, row in tile))
            for tile in batched(scored, SCORE_TILE)
        ]
        return partial(_read_results, plan.rows, *jax.copy_to_host_async((sampled, scores)))

    def _score(self, tokens: list[int], alternatives: int) -> Choice:
        tile = np.resize(np.array(tokens, np.int32), SCORE_TILE)
        program = self._compiled[Key("score")]
        return program(self._stem, self.slots, self.hidden, self._step, tile, np.int32(alternatives))

    def _warm_up(self, samplers: Sequence[str]) -> None:
        """Run an empty plan through every program, so that the first request pays for no loading or allocation."""
        plan = Plan(binds=[EMPTY])
        self.pools = self._host.warm_up(self.pools)
        for tokens in self._shapes.token_buckets:
            self.forward(plan, tokens)
        for rows in self._shapes.row_buckets:
            for name in samplers:
                self.sample(plan, Key(name, rows))()
        jax.block_until_ready(self._score([0], 1))


def _zeros(tree: Any) -> Any:
    shardings = jax.tree.map(lambda leaf: leaf.sharding, tree)
    return jax.jit(
        lambda: jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree), out_shardings=shardings
    )()


def _read_results(rows: Sequence[Row], sampled: tuple[jax.Array, Choice], scores: list[Choice]) -> list[Result]:
    """Wait for a step. This is the only wait on the device."""
    (cursors, choice), scores = jax.tree.map(np.asarray, (sampled, scores))
    scored = ((tile, index) for tile in scores for index in range(SCORE_TILE))
    results = []
    for index, (row, cursor, token, finite) in enumerate(
        zip(rows, cursors.tolist(), choice.token.tolist(), choice.finite.tolist(), strict=False)
    ):
        sampling = row.spec.sampling
        logprobs = [_logprob(choice, index, sampling.logprobs)] if row.samples and sampling.logprobs is not None else []
        prompt_logprobs = []
        for _ in row.scored:
            tile, place = next(scored)
            finite = finite and bool(tile.finite[place])
            prompt_logprobs.append(_logprob(tile, place, sampling.prompt_logprobs or 0))
        results.append(Result(cursor, [token] if row.samples else [], logprobs, prompt_logprobs, finite))
    return results


def _logprob(choice: Choice, index: int, alternatives: int) -> Logprob:
    """Tokens that could not have been drawn are left out of the alternatives."""
    tokens, values = choice.top_tokens[index, :alternatives].tolist(), choice.top_logprobs[index].tolist()
    top = [Logprob(token, value) for token, value in zip(tokens, values, strict=False) if value > IMPOSSIBLE]
    return Logprob(int(choice.token[index]), float(choice.logprob[index]), top)
