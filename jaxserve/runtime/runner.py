"""The `Executor` for real devices."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, batched
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.core.messages import Weights
from jaxserve.core.outputs import Logprob
from jaxserve.core.plan import Plan, Result, Row
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import shardings
from jaxserve.models.weights import list_targets, load_weights
from jaxserve.runtime import compile_cache
from jaxserve.runtime.batch import pack
from jaxserve.runtime.programs import SCORE_TILE, Key, Programs
from jaxserve.runtime.sampling import IMPOSSIBLE, Choice
from jaxserve.runtime.slots import EMPTY, fill_slot
from jaxserve.runtime.swap import Places
from jaxserve.runtime.updates import accept_update


class Runner:
    """Owns the device's state. Every program takes it donated and gives it back, so device work has one order."""

    def __init__(self, model: Decoder, programs: Programs) -> None:
        self._model, self._programs = model, programs
        self._shapes, self._vocab_size = programs.shapes, programs.vocab_size
        self._list_weights()
        # Compiling comes before the pool, because a GPU's autotuner needs free memory.
        self._compiled = programs.compile()
        self._empty_caches = _zeros(programs.caches)
        self.slots, self.caches = _zeros(programs.slots)(), self._empty_caches()
        self._places = [Places(kind, variant, self._compiled) for variant, kind in enumerate(programs.kinds)]
        self._warm_up(programs.samplers)
        self._compilations_at_warmup = compile_cache.compilations()

    def _list_weights(self) -> None:
        layers, self._stem = self._model.layers, jax.tree.leaves(self._model.stem)
        self._blocks = [
            (block, jax.tree.leaves([layers[layer] for layer in block.layers])) for block in self._programs.blocks
        ]

    @property
    def compilations_after_warmup(self) -> int:
        return compile_cache.compilations() - self._compilations_at_warmup

    def stand_in(self, key: Key, other: Key) -> None:
        """From now on run `other` where `key` is due. Any bucket's program can take a smaller one's step."""
        self._compiled[key] = self._compiled[other]

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        blueprint = self._programs.blueprint
        targets, source = accept_update(new, list_targets(self._model, blueprint), blueprint)

        def load() -> None:
            self._stem, self._blocks = [], []  # or they would keep every old tensor alive
            load_weights(targets, source)
            self._list_weights()

        return load

    def sleep(self) -> None:
        for array in jax.tree.leaves(jax.block_until_ready(self.caches)):
            array.delete()
        self.caches = []
        for places in self._places:
            places.clear()

    def wake_up(self) -> None:
        self.caches = self.caches or jax.block_until_ready(self._empty_caches())

    def forward(self, plan: Plan, tokens: int = 0) -> None:
        caches = self.caches
        for places, copies in zip(self._places, (plan.copies, plan.state_copies), strict=True):
            places.copy(caches, copies)
        for bind in plan.binds:
            values = fill_slot(bind, self._shapes, self._vocab_size)
            self.slots = self._compiled[Key("bind")](self.slots, np.int32(bind.slot), values)
        tokens = tokens or plan.work.token_bucket
        begin = self._compiled[Key("begin", tokens)]
        self.slots, self._step, self.hidden = begin(self._stem, self.slots, pack(plan, self._shapes))
        for block, weights in self._blocks:
            run_layers = self._compiled[Key("layers", tokens, block.variant)]
            own, tables = [caches[at] for at in block.caches], [self.slots.page_tables[at] for at in block.tables]
            own, self.hidden = run_layers(weights, own, self.hidden, self._step, tables)
            for at, cache in zip(block.caches, own, strict=True):
                caches[at] = cache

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
        for places in self._places:
            places.warm_up(self.caches)
        for tokens in self._shapes.token_buckets:
            self.forward(plan, tokens)
        for rows in self._shapes.row_buckets:
            for name in samplers:
                self.sample(plan, Key(name, rows))()
        jax.block_until_ready(self._score([0], 1))


def _zeros(tree: Any) -> Callable[[], Any]:
    def make() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)

    return jax.jit(make, out_shardings=shardings(tree))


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
