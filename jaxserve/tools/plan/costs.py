"""Counts the bytes and the arithmetic of the decoder that the server would build, for the roofline."""

from typing import Any

from flax import nnx

from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import total_bytes
from jaxserve.runtime.step.caches import one_page, one_state
from jaxserve.tools.sim.model_size import ModelSize


def model_size(model: Decoder, model_context: ModelContext, page_size: int) -> ModelSize:
    """Returns the figures of one whole copy of the model, however it is spread over devices."""
    spec = model_context.spec
    layout = model_context.layout
    dense: list[tuple[Any, Any]] = []  # each parameter's path and array
    experts: list[tuple[Any, Any]] = []
    for path, param in nnx.to_flat_state(nnx.state(model.layers)):
        (experts if any(str(part).startswith("experts_") for part in path) else dense).append((path, param.get_value()))
    dense_bytes, expert_bytes = (total_bytes([array for _, array in part]) for part in (dense, experts))
    dense_count, expert_count = (
        sum(array.size for path, array in part if path[-1] == "weight") for part in (dense, experts)
    )
    share = spec.experts.active / spec.experts.count if spec.experts else 0
    head = model.stem.tokens if model.stem.head is None else model.stem.head  # an embedding is only looked up
    windows = [kind.window for kind in spec.kinds if not kind.recurrent]
    return ModelSize(
        context=spec.context,
        weight_bytes=total_bytes(model),
        kv_bytes=total_bytes(one_page(model_context, page_size)) / page_size * len(windows) / layout.pools,
        read_bytes=dense_bytes + total_bytes(head),
        token_flops=2 * (dense_count + expert_count * share),
        pair_flops=4 * len(windows) * spec.heads * spec.head_dim,
        row_flops=2 * spec.vocab_size * spec.hidden_size,
        expert_bytes=expert_bytes,
        expert_share=share,
        window=spec.window or 0,
        window_share=sum(window is not None for window in windows) / len(windows),
        state_bytes=total_bytes(one_state(model_context)),
        page_share=layout.pools / len(windows),
    )
