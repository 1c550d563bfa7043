"""Counts the bytes and arithmetic of the real decoder, for the roofline. It knows no family and no quantization."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from flax import nnx

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder, Layer, describe_cache, pair_flops
from jaxserve.models.draft_head import Head, stem_matrices
from jaxserve.models.layers.basic import Matrix
from jaxserve.models.layers.moe import GroupedLinear
from jaxserve.models.sharding import TENSOR, total_bytes
from jaxserve.runtime.startup.draft_prices import count_reads
from jaxserve.runtime.step.caches import one_page, one_state
from jaxserve.tools.sim.model_size import ModelSize


def count_model(model: Decoder | Head, model_context: ModelContext, page_size: int) -> ModelSize:
    """Returns the size of one whole copy of the model."""
    spec = model_context.spec
    head, *projections = stem_matrices(model)
    following = _kv_matrices(model) if isinstance(model, Head) else []
    reads = count_reads(model, spec)
    share = reads.expert_share
    multiplied = sum(count * _weights_used(model_context, kind, share) for kind, count in Counter(spec.kinds).items())
    multiplied += sum(matrix.weight.get_value().size for matrix in projections)

    def token_bytes(kind: LayerKind) -> float:
        return total_bytes(describe_cache(model_context, kind, 1, page_size)) / page_size

    paged = Counter(spec.paged_kinds)
    kv_read = {kind: count * token_bytes(kind) for kind, count in paged.items()}
    flops = {kind: count * pair_flops(spec, kind) for kind, count in paged.items()}
    kv_bytes = sum(size for kind, size in kv_read.items() if kind.keeps_pages)
    return ModelSize(
        context=spec.context,
        weight_bytes=total_bytes(model),
        kv_bytes=kv_bytes,
        read_bytes=reads.always,
        token_flops=2 * multiplied,
        pair_flops=sum(flops.values()),
        row_flops=2 * min(spec.vocab_size, head.shape[0]) * spec.hidden_size,
        expert_bytes=reads.experts,
        expert_share=share,
        kv_reads=sum(kv_read.values()) / kv_bytes,
        window=spec.window or 0,
        window_kv_share=_windowed_share(kv_read),
        window_pair_share=_windowed_share(flops),
        state_bytes=total_bytes(one_state(model_context)),
        page_share=total_bytes(one_page(model_context, page_size)) / page_size / kv_bytes,
        sent_share=1 / model_context.mesh.shape[TENSOR] if spec.latent else 1,
        layers=spec.layers,
        hidden_bytes=spec.hidden_size * np.dtype(model_context.dtype).itemsize,
        follow_bytes=total_bytes(following),
        follow_flops=sum(2 * math.prod(matrix.shape) for matrix in following),
    )


def _kv_matrices(head: Head) -> list[Matrix]:
    """Returns the matrices that make a draft head's KV from its target's states."""
    attention = "kv_down" if head.model_context.spec.latent else "qkv"
    return [head.stem.projection, getattr(head.layers[0].attention, attention)]


def _weights_used(model_context: ModelContext, kind: LayerKind, expert_share: float) -> float:
    """Counts the weights that a token meets in a layer. It is built unquantized, since packed arrays hide the count."""
    layer = Layer(replace(model_context, quantization="none"), kind)
    return sum(
        module.weight.get_value().size * (expert_share if isinstance(module, GroupedLinear) else 1)
        for _, module in nnx.iter_modules(layer)
        if isinstance(module, Matrix)
    )


def _windowed_share(amounts: Mapping[LayerKind, float]) -> float:
    return sum(amount for kind, amount in amounts.items() if kind.window) / sum(amounts.values())
