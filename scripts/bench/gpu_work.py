"""Counts the work that no step can avoid, to set its time against the card's limits."""

from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.layers.moe import MoE
from jaxserve.models.sharding import total_bytes
from jaxserve.runtime.step.caches import one_page, one_state
from scripts.bench.gpu_cases import Spans


def decode_bytes(model_context: ModelContext, spans: Spans) -> float:
    """What a step of decodes must move, for a model with no window.

    That is the weights but for the embedding and idle experts, each row's KV, and its recurrent state in and out. Rows
    are taken to choose their experts evenly and apart from one another.
    """
    model, experts = Decoder(model_context), model_context.spec.experts
    weights: float = total_bytes(model) - (0 if model.stem.head is None else total_bytes(model.stem.tokens))
    if experts:
        mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, MoE)]
        idle = (1 - experts.active / experts.count) ** len(spans)
        weights -= idle * total_bytes([(mixture.experts_up, mixture.experts_down) for mixture in mixtures])
    kv = sum(position + count for position, count in spans) * total_bytes(one_page(model_context, 1))
    return weights + kv + 2 * len(spans) * total_bytes(one_state(model_context))


def expert_operations(model_context: ModelContext, spans: Spans) -> int:
    """The multiplications and additions in the three matrices of each token's experts."""
    spec = model_context.spec
    assert spec.experts
    choices = sum(count for _, count in spans) * spec.experts.active * sum(kind.sparse for kind in spec.kinds)
    return choices * 2 * 3 * spec.hidden_size * spec.experts.size
