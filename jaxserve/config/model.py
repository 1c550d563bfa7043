"""The numbers and choices from which the one decoder is built."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
Scheme = Literal["none", "int8", "w8a8", "fp8", "int4", "mxfp4", "nvfp4"]
Packing = Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "modelopt", "mxfp4"]  # published 4-bit formats
ScaleType = Literal["float16", "bfloat16", "float32", "uint8", "float8_e4m3fn"]  # uint8 holds E8M0
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]
# What attention computes from a token. With `qk` its values come from its keys' projection, and with `q` it reads the
# KV of the last earlier layer that has some and has the same window.
Projections = Literal["qkv", "qk", "q"]

FOUR_BITS = "int4", "mxfp4", "nvfp4"
LARGEST_BLOCK = 128  # the most inputs that share an 8-bit scale; a larger stored block has its scale repeated
DEEP = 16  # with so many layers, a model can spare two of them the rounding of activations at little cost in speed


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """How a quantized checkpoint differs from one with a scale for each output of every layer's matrices."""

    block: Size | None = None  # how many inputs share a scale, if not all do
    static_activations: bool = False  # whether activations are rounded by stored scales, and not by each token's own
    unquantized: tuple[tuple[int, str], ...] = ()  # the layer and module of each matrix that has no scales
    int8_layers: tuple[int, ...] = ()  # the layers whose matrices, but for the experts', are in the scheme `int8`
    # The rest is for 4-bit weights, whose blocks are called groups.
    packing: Packing | None = None  # if they were published so
    scale_dtype: ScaleType = "float32"
    zero_points: bool = False  # whether each group has its own
    input_orders: tuple[tuple[str, int], ...] = ()  # each module with an activation order, and how many its parts have


def rounded_scaling(scheme: Scheme, layers: int) -> Scaling:
    """Returns the scaling of weights that `--quantization` rounds."""
    if scheme == "int4":
        return Scaling(block=64, scale_dtype="bfloat16", zero_points=True)
    # The first and last layers have the largest outliers, and by themselves cause a third of the loss.
    return Scaling(int8_layers=(0, layers - 1) if scheme in ("w8a8", "fp8") and layers >= DEEP else ())


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary positions. The fields after `kind` belong to the scalings."""

    theta: Positive
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0  # the share of a head that turns
    kind: Literal["default", "linear", "dynamic", "llama3", "yarn", "proportional"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Size = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """Says how a token's experts are chosen and weighed, from the router's logits."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: bool = False  # whether a stored bias is added to the scores for the choice, but not for the weights
    groups: Size = 1  # equal runs of experts
    active_groups: Size = 1  # a token's experts all come from its best groups
    group_leaders: Literal[1, 2] = 1  # a group's score is the sum of its best so many
    normalized: bool = True  # whether the chosen experts' weights are made to sum to 1
    scale: Positive = 1.0  # what the weights are then multiplied by
    expert_scales: bool = False  # whether each is also multiplied by a stored scale of its expert's


@dataclass(frozen=True, kw_only=True)
class ClampedGate:
    """The activation `(up + 1) * gate * sigmoid(gain * gate)`, after `up` is clamped and `gate` is capped."""

    gain: float
    limit: Positive


@dataclass(frozen=True, kw_only=True)
class Experts:
    """Describes the mixture of experts that stands for the MLP."""

    count: Size
    active: Size  # how many each token goes to
    size: Size
    routing: Routing = Routing()
    bias: bool = False  # on the router's logits and on both matrices of each expert
    interleaved: bool = False  # whether a checkpoint alternates the rows of the gate with those that it gates
    clamped_gate: ClampedGate | None = None  # in place of the model's activation
    shared_size: Annotated[int, Meta(ge=0)] = 0  # the size of an MLP that every token takes besides
    shared_gate: bool = False  # whether each token weighs that MLP by a sigmoid
    own_norms: bool = False  # whether the router, the experts and the shared MLP have norms of their own
    dense_layers: tuple[int, ...] = ()  # the layers that have a plain MLP instead


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The gated delta net of a `linear_attention` layer."""

    key_heads: Size
    heads: Size
    key_dim: Size
    value_dim: Size
    taps: Annotated[int, Meta(ge=2)]  # the length of its convolution
    by_channel: bool = False  # whether it is Kimi's, in which each of a key's channels decays at its own rate

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of a token's queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Latent attention. The model then has one KV head, and its `head_dim` is the size of the shared rope key."""

    rank: Size  # the size of a token's latent
    query_rank: Size | None  # of the low rank that queries pass through, if they do
    key_dim: Size  # of the part of a head's key that comes from the latent
    value_dim: Size
    interleaved: bool = False  # whether rope pairs neighbouring lanes, and not the two halves


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Describes the KV heads of one type of attention layer."""

    kv_heads: Size
    head_dim: Size
    projections: Projections = "qkv"


@dataclass(frozen=True, kw_only=True)
class SharedKV:
    """Describes a model's last layers, which read earlier layers' KV and keep none."""

    layers: Size
    mlp_size: Size


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """Describes a model of one layer that drafts from its target's hidden states, as `models/draft_head.py` draws."""

    form: Literal["mtp", "eagle3"]
    stored_layer: str  # what the names of its layer's tensors start with
    taps: tuple[int, ...] = ()  # EAGLE-3 reads the target's residual stream after so many layers
    feature_norm: Literal["none", "whole", "each"] = "none"  # on what it reads there
    norm_before_residual: bool = False  # whether its residual stream starts from the normed state
    feeds_normed: bool = False  # whether its output is normed before it is the next draft's state
    own_embedding: bool = False
    outputs: Annotated[int, Meta(ge=0)] = 0  # the rows of its output matrix, or 0 if it uses the target's
    mapped: bool = False  # whether those stand for only some of the target's tokens


class LayerKind(NamedTuple):
    """Holds all that may differ between one model's layers."""

    recurrent: bool
    window: int | None
    rope: Rope | None
    sparse: bool  # whether its MLP is a mixture of experts
    kv_heads: int
    head_dim: int
    mlp_size: int
    projections: Projections = "qkv"
    unquantized: tuple[str, ...] = ()  # modules that a quantized checkpoint left as they were
    int8: bool = False  # whether it is one of `Scaling.int8_layers`
    latent: Latent | None = None

    @property
    def rank(self) -> int:
        """The size of the latent that this layer caches, or 0 if it caches keys and values."""
        return self.latent.rank if self.latent else 0

    @property
    def keeps_pages(self) -> bool:
        return not self.recurrent and self.projections != "q"

    @property
    def page_shape(self) -> tuple[int, ...]:
        """The sizes that decide the shape of this layer's pages."""
        return self.kv_heads, self.head_dim


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a model. Its `repr` identifies it in a handoff, so a new field needs both servers upgraded."""

    family: str
    vocab_size: Size  # rows of the stored embedding, which may be padded past the tokenizer's last id
    context: Size
    layers: Size
    hidden_size: Size
    mlp_size: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    norm_epsilon: float
    activation: Literal["silu", "relu", "gelu", "gelu_new", "gelu_pytorch_tanh"]
    rope: Rope | None  # None means learned positions, or with `latent` none at all
    tied_head: bool
    headless: bool = False  # whether it has no head and so writes no text; the embedding then stands in, as if tied
    score_head: bool = False  # whether it gives a text one score, as a sequence classifier with one label does
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"  # the second stores its weights less 1
    gated_mlp: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # on each query and key
    value_norm: bool = False  # on each value, with no weight
    after_norms: bool = False  # on what attention and the MLP add to a token
    output_gate: bool = False  # each query comes with a gate for its head's output
    sinks: bool = False  # each head has one more logit in its softmax, with no value
    layer_scales: bool = False  # each layer ends by multiplying the residual stream by a stored number
    embedding_scale: float = 1.0
    layer_embedding_size: Annotated[int, Meta(ge=0)] = 0  # of the embedding that a token has for each layer, if any
    embedded_as: tuple[tuple[int, int], ...] = ()  # pairs of a token's id and the id whose embedding it takes
    logit_cap: Positive | None = None  # which the logits approach, by a tanh
    attention_scale: Positive | None = None  # by default from the head's size
    layer_types: tuple[LayerType, ...] = ()  # by default, all full attention
    window: Size | None = None
    window_rope: Rope | None = None  # where it is not `rope`
    full_heads: Heads | None = None  # of the `full_attention` layers, where the others' differ
    shared_kv: SharedKV | None = None
    experts: Experts | None = None
    delta: Delta | None = None
    latent: Latent | None = None  # in every layer that is not recurrent
    draft_head: DraftHead | None = None
    quantization: Scheme = "none"  # the checkpoint's own
    scaling: Scaling = Scaling()  # where the checkpoint has scales

    def held_as(self, option: Scheme | Literal["auto"]) -> tuple["ModelSpec", Scheme]:
        """Returns the scheme that a value of `--quantization` asks for, after the spec with that scheme's scaling."""
        if option == "auto" or option == self.quantization:
            return self, self.quantization
        return replace(self, scaling=rounded_scaling(option, self.layers)), option

    @property
    def attention_inputs(self) -> int:
        """The width of what attention projects. EAGLE-3's takes a token's embedding beside its state."""
        return self.hidden_size * (2 if self.draft_head and self.draft_head.form == "eagle3" else 1)

    @property
    def longest_sharing_prompt(self) -> int:
        """Beyond this length, dynamic rope makes each of a prompt's keys depend on how long the whole prompt is."""
        ropes = (rope for rope in (self.rope, self.window_rope) if rope and rope.kind == "dynamic")
        return min((rope.original_max_position_embeddings for rope in ropes), default=self.context)

    @property
    def kinds(self) -> list[LayerKind]:
        full: tuple[LayerType, ...] = ("full_attention",)
        types = self.layer_types or full * self.layers
        return [self._kind(layer, name) for layer, name in enumerate(types)]

    @property
    def paged_kinds(self) -> list[LayerKind]:
        """The kind of each layer that attends over pages, whether they are its own or not."""
        return [kind for kind in self.kinds if not kind.recurrent]

    @property
    def pool_head_dim(self) -> int:
        """The size of a head in the pools. A layer with wider heads stores each as several."""
        return math.gcd(*(kind.head_dim for kind in self.paged_kinds))

    def _kind(self, layer: int, name: LayerType) -> LayerKind:
        usual = Heads(kv_heads=self.kv_heads, head_dim=self.head_dim)
        heads = self.full_heads if self.full_heads and name == "full_attention" else usual
        shared = self.shared_kv if self.shared_kv and layer >= self.layers - self.shared_kv.layers else None
        return LayerKind(
            recurrent=name == "linear_attention",
            window=self.window if name == "sliding_attention" else None,
            rope=(self.window_rope if name == "sliding_attention" else None) or self.rope,
            sparse=self.experts is not None and layer not in self.experts.dense_layers,
            kv_heads=heads.kv_heads,
            head_dim=heads.head_dim,
            mlp_size=shared.mlp_size if shared else self.mlp_size,
            projections="q" if shared else heads.projections,
            unquantized=tuple(module for number, module in self.scaling.unquantized if number == layer),
            int8=layer in self.scaling.int8_layers,
            latent=None if name == "linear_attention" else self.latent,
        )
