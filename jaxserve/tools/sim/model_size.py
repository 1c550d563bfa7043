"""What a model costs to hold and to run, and estimates of that for a model that jaxserve cannot serve.

For a model that it can serve, `families` reads the config and `tools/plan/counting.py` counts the real decoder.
"""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxserve.config.options import Options
from jaxserve.utils.errors import InvalidArgument, brief

logger = logging.getLogger(__name__)

INT4_BYTES = 1 / 2 + 3 / 64  # of a weight, with its share of a group's scale and zero point
USUAL_ASPECT = 128  # a model's hidden size over its layers
_UNGATED = "gpt2", "gptj", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2", "mpt", "nemotron"


class ModelSize(NamedTuple):
    context: int
    weight_bytes: float
    kv_bytes: float  # a token
    read_bytes: float  # by every step
    token_flops: float
    pair_flops: float  # of a query and a key
    row_flops: float = 0  # for logits
    expert_bytes: float = 0
    expert_share: float = 0  # of those, that one token uses
    kv_reads: float = 1  # how often a step reads a token's KV, which is more than once if layers share it
    window: int = 0
    window_kv_share: float = 0  # of the KV that is read, by layers that see only the window
    window_pair_share: float = 0  # of `pair_flops`, in those layers
    state_bytes: float = 0  # of a request's recurrent layers
    page_share: float = 1  # of a token's KV, that is in one page
    sent_share: float = 1  # of a page, that a handoff sends
    follow_bytes: float = 0  # of the weights with which a draft head stores its KV, in every step
    follow_flops: float = 0  # for each token
    layers: int = 0
    hidden_bytes: float = 0  # of a token between two layers

    def kv_bytes_read(self, positions: float, in_windows: float) -> float:
        """Returns the bytes that attention reads for so many KV positions, of which windows leave `in_windows`."""
        return (positions - self.window_kv_share * max(positions - in_windows, 0)) * self.kv_bytes * self.kv_reads

    def attention_flops(self, pairs: float, in_windows: float) -> float:
        """Returns the arithmetic for so many pairs of a query and a key, of which windows leave `in_windows`."""
        return (pairs - self.window_pair_share * max(pairs - in_windows, 0)) * self.pair_flops

    def bytes_read(self, tokens: int) -> float:
        """Returns the bytes of weights that a step reads. Tokens are taken to choose their experts independently."""
        return self.read_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)

    def stored_as(self, options: Options) -> "ModelSize":
        """Returns the size when quantized as the options say. The embedding, head and arithmetic do not change."""
        width, kv = number_bytes(options), options.kv_cache_dtype != "auto"
        saved = 1 - {"auto": width, "none": width, "int4": INT4_BYTES}.get(options.quantization, 1) / width
        dense = self.read_bytes - self.row_flops / 2 * width
        return self._replace(
            weight_bytes=self.weight_bytes - saved * (dense + self.expert_bytes),
            read_bytes=self.read_bytes - saved * dense,
            expert_bytes=self.expert_bytes * (1 - saved),
            kv_bytes=self.kv_bytes / (width if kv else 1),
        )


def number_bytes(options: Options) -> int:
    return 4 if options.dtype == "float32" else 2


def size_from_figures(weight_bytes: float, kv_bytes: float, context: int, width: int) -> ModelSize:
    """Describes a dense model with a KV head for each head, in which every weight meets every token."""
    size = ModelSize(context, weight_bytes, kv_bytes, weight_bytes, 2 * weight_bytes / width, 2 * kv_bytes / width)
    layers = round((weight_bytes / width / (12 * USUAL_ASPECT**2)) ** (1 / 3))  # a layer has 12 * hidden**2 weights
    return size._replace(layers=layers, hidden_bytes=layers * USUAL_ASPECT * width)


def size_from_config(config: Mapping[str, Any], width: int) -> ModelSize:
    """Estimates from the keys that most families share. `width` is the bytes of a number."""

    def number(*names: str, default: float | None = None) -> int:
        value = next((config[name] for name in names if config.get(name)), default)
        if not isinstance(value, int | float) or not 0 <= value < 2**40:
            found = "no" if value is None else f"{brief(value, 40)} for"
            raise InvalidArgument(f"the config has {found} {names[0]}; give --weights-gb and --kv-mib in its place")
        return int(value)

    hidden, layers, heads = number("hidden_size"), number("num_hidden_layers"), number("num_attention_heads")
    head_dim = number("head_dim", default=hidden // heads)
    table = number("vocab_size") * hidden
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else number("num_key_value_heads", "num_kv_heads", default=heads)
    kv_numbers = 2 * kv_heads * head_dim
    attention = 2 * hidden * head_dim * (heads + kv_heads)
    if latent := number("kv_lora_rank", default=0):  # keys and values are cached as one compressed vector
        rope, plain, value = number("qk_rope_head_dim"), number("qk_nope_head_dim"), number("v_head_dim")
        rank, query = number("q_lora_rank", default=0), heads * (plain + rope)
        kv_numbers, head_dim = latent + rope, plain + rope
        attention = (rank * (hidden + query) or hidden * query) + hidden * kv_numbers
        attention += heads * (latent * (plain + value) + value * hidden)

    kinds = config.get("layer_types") or []
    kv_layers = max(layers - sum("linear" in kind or "mamba" in kind for kind in kinds), 1)
    if kv_layers < layers:
        logger.warning("Recurrent layers are modelled as attention layers with no KV, and their state is left out")
    if any("sliding" in kind for kind in kinds) or (not kinds and config.get("sliding_window")):
        logger.warning("Sliding windows are modelled as full attention, which overstates the KV of long contexts")

    unit = hidden * (2 if config.get("model_type") in _UNGATED else 3)  # weights for each of an MLP's units
    mlp = number("intermediate_size", "ffn_dim", "n_inner", default=4 * hidden)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=0)
    sparse_layers = layers - number("first_k_dense_replace", default=0) if experts else 0
    expert = number("moe_intermediate_size", default=mlp)
    shared = number("shared_expert_intermediate_size", default=number("n_shared_experts", default=0) * expert)
    dense = layers * attention + unit * (mlp * (layers - sparse_layers) + shared * sparse_layers)
    sparse = unit * expert * experts * sparse_layers
    share = min(number("num_experts_per_tok") / experts, 1) if experts else 0
    return ModelSize(
        context=number("max_position_embeddings", default=4096),
        weight_bytes=width * (dense + sparse + table * (1 if config.get("tie_word_embeddings") else 2)),
        kv_bytes=width * kv_layers * kv_numbers,
        read_bytes=width * (dense + table),  # the head; an embedding is looked up
        token_flops=2 * (dense + sparse * share),
        pair_flops=4 * kv_layers * heads * head_dim,
        row_flops=2 * table,
        expert_bytes=width * sparse,
        expert_share=share,
        layers=layers,
        hidden_bytes=width * hidden,
    )
