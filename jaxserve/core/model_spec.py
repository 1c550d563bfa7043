"""The numbers and choices from which the one decoder is built."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

Size = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary positions. The fields after `kind` belong to the scalings."""

    theta: float
    kind: Literal["default", "linear", "llama3"] = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    vocab_size: Size  # rows of the stored embedding, which may be padded past the tokenizer's last id
    context: Size
    layers: Size
    hidden_size: Size
    mlp_size: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    activation: Literal["silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"]
    gated_mlp: bool
    attention_bias: bool
    mlp_bias: bool
    rope: Rope | None  # None means learned positions
    tied_head: bool
