"""Lists the programs of a draft head."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

import jax

from jaxserve.core.shapes import Shapes, bucket_for
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import EmbeddingAndHead
from jaxserve.models.draft_head import Head
from jaxserve.models.sharding import shardings
from jaxserve.runtime.compile.programs import Program, Programs
from jaxserve.runtime.step import heads


class HeadPrograms(Programs):
    """Has a draft model's caches and copies, and two programs in place of its step.

    Both take the head's weights and then those of the target's stem.
    """

    def __init__(self, model_context: ModelContext, shapes: Shapes, vocab_size: int, **settings: Any) -> None:
        super().__init__(model_context, shapes, vocab_size, **settings)
        (pool,) = self.caches
        batch = self._activations.batch
        states = self._values(shapes.rows, model_context.spec.hidden_size)
        hidden = self._values(shapes.max_num_batched_tokens, model_context.of_target.spec.hidden_size)
        most = bucket_for(shapes.rows, shapes.token_buckets)
        self.follow = Program(
            "follow the target",
            buckets=shapes.token_buckets,
            function=lambda tokens: partial(heads.follow, tokens=tokens, rows=shapes.rows),
            weights=lambda: self._modules,
            arguments=lambda tokens: (pool, self.slots, hidden, batch, self.features(tokens)),
            donated=(1,),
            outputs=lambda _: (shardings(pool), self._replicated),
        )
        self.propose = Program(
            "propose from the head",
            buckets=[tokens for tokens in shapes.token_buckets if tokens <= most],
            function=lambda _: partial(heads.propose, branches=self._branches),
            weights=lambda: self._modules,
            arguments=lambda tokens: (pool, self.slots, states, batch, self._int32(tokens + 1)),
            donated=(1, 2),
            outputs=lambda _: (shardings(pool), *[self._replicated] * 3),
        )
        self.layers = [self.propose]  # which has every kernel

    def features(self, tokens: int) -> list[jax.ShapeDtypeStruct]:
        """Returns the shapes of what the target has at its taps."""
        assert self.model_context.spec.draft_head
        width = self.model_context.of_target.spec.hidden_size
        return [self._values(tokens, width) for _ in self.model_context.spec.draft_head.taps]

    @property
    def all(self) -> list[Program]:
        return [self.propose, self.follow, *self.exports, *self.imports]

    def with_blocks(self, runs: Iterable[tuple[int, ...]]) -> Programs:
        return self

    @cached_property
    def _modules(self) -> tuple[Head, EmbeddingAndHead]:
        return Head(self.model_context), EmbeddingAndHead(self.model_context.of_target)

    def _values(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, self.model_context.dtype, sharding=self._replicated)


def make_programs(model_context: ModelContext, shapes: Shapes, vocab_size: int, **settings: Any) -> Programs:
    return (HeadPrograms if model_context.spec.draft_head else Programs)(model_context, shapes, vocab_size, **settings)
