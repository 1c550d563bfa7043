"""Finds the sizes by which the scheduler prices drafts, from the bytes that a step reads."""

from collections.abc import Sequence
from dataclasses import replace

from flax import nnx

from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.draft_head import build_model, stem_matrices
from jaxserve.models.layers.moe import GroupedLinear
from jaxserve.models.sharding import total_bytes


def with_draft_prices(shapes: Shapes, model_contexts: Sequence[ModelContext]) -> Shapes:
    """Takes the target's context, and then that of any draft model or head."""
    if not shapes.drafts:
        return shapes
    sizes = list(map(_read_bytes, model_contexts))
    target, *drafters = (always + experts * share for always, experts, share in sizes)
    always, experts, share = sizes[0]
    return replace(
        shapes,
        draft_cost=sum(drafters) / target,
        draft_head=model_contexts[-1].spec.draft_head is not None,
        expert_weights=experts / always,
        expert_share=share,
    )


def _read_bytes(model_context: ModelContext) -> tuple[int, int, float]:
    """Returns the bytes that every step reads, those of all the experts, and the share of them that a token meets."""
    model = build_model(model_context)
    experts = model_context.spec.experts
    of_experts = total_bytes([one for _, one in nnx.iter_modules(model.layers) if isinstance(one, GroupedLinear)])
    always = total_bytes([model.layers, stem_matrices(model)]) - of_experts
    return always, of_experts, experts.active / experts.count if experts else 0
