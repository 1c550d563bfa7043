"""Finds the sizes by which the scheduler prices drafts, from the bytes that a step reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from flax import nnx

from jaxserve.config.model import ModelSpec
from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.draft_head import Head, build_model, stem_matrices
from jaxserve.models.layers.moe import GroupedLinear
from jaxserve.models.sharding import total_bytes


class WeightReads(NamedTuple):
    """Counts the bytes of weights that a step reads."""

    always: int
    experts: int  # all of them
    expert_share: float  # of those, that one token meets

    @property
    def for_one_token(self) -> float:
        return self.always + self.experts * self.expert_share


def count_reads(model: Decoder | Head, spec: ModelSpec) -> WeightReads:
    experts = total_bytes([one for _, one in nnx.iter_modules(model.layers) if isinstance(one, GroupedLinear)])
    always = total_bytes([model.layers, stem_matrices(model)]) - experts
    return WeightReads(always, experts, spec.experts.active / spec.experts.count if spec.experts else 0)


def with_draft_prices(shapes: Shapes, model_contexts: Sequence[ModelContext]) -> Shapes:
    """Takes the target's context, and then that of any draft model or head."""
    if not shapes.drafts:
        return shapes
    target, *drafters = (count_reads(build_model(one), one.spec) for one in model_contexts)
    return replace(
        shapes,
        draft_cost=sum(drafter.for_one_token for drafter in drafters) / target.for_one_token,
        draft_head=model_contexts[-1].spec.draft_head is not None,
        expert_weights=target.experts / target.always,
        expert_share=target.expert_share,
    )
