"""Lists a model's matrices with the sizes that checkpoints give them, so that an adapter is checked without JAX."""

from typing import NamedTuple

from jaxserve.config.model import Delta, Latent, LayerKind, ModelSpec

TABLES = "tokens", "positions", "layer_embeddings.tokens"  # whose rows are looked up, and not multiplied by
HEAD = "head"


class MatrixName(NamedTuple):
    module: str  # its path in a layer, or in the stem
    layer: int | None = None


class MatrixShape(NamedTuple):
    inputs: int
    parts: tuple[int, ...]  # the outputs of each matrix that it fuses
    experts: int = 0


class LoraLimits(NamedTuple):
    """What an engine has room for on its devices."""

    slots: int
    rank: int
    modules: tuple[str, ...]  # those that an adapter may change


def list_matrices(spec: ModelSpec) -> dict[MatrixName, MatrixShape]:
    matrices = {MatrixName(module): shape for module, shape in _stem(spec).items()}
    for layer, kind in enumerate(spec.kinds):
        matrices |= {MatrixName(module, layer): shape for module, shape in _layer(spec, kind).items()}
    return matrices


def _plain(inputs: int, outputs: int) -> MatrixShape:
    return MatrixShape(inputs, (outputs,))


def _stem(spec: ModelSpec) -> dict[str, MatrixShape]:
    matrices = dict.fromkeys(("tokens", HEAD), _plain(spec.hidden_size, spec.vocab_size))
    if not (spec.rope or spec.latent):
        matrices["positions"] = _plain(spec.hidden_size, spec.context)
    if every_layer := spec.layers * spec.layer_embedding_size:
        matrices["layer_embeddings.tokens"] = _plain(every_layer, spec.vocab_size)
        matrices["layer_embeddings.projection"] = _plain(spec.hidden_size, every_layer)
    return matrices


def _layer(spec: ModelSpec, kind: LayerKind) -> dict[str, MatrixShape]:
    if kind.recurrent and spec.delta:
        attention = _delta_net(spec.hidden_size, spec.delta)
    else:
        attention = _latent_attention(spec, kind.latent) if kind.latent else _attention(spec, kind)
    matrices = {f"attention.{module}": shape for module, shape in attention.items()}
    matrices |= _mixture(spec) if kind.sparse else _mlp(spec, "mlp", kind.mlp_size)
    if size := spec.layer_embedding_size:
        matrices |= {"embedding.gate": _plain(spec.hidden_size, size), "embedding.out": _plain(size, spec.hidden_size)}
    return matrices


def _attention(spec: ModelSpec, kind: LayerKind) -> dict[str, MatrixShape]:
    heads = spec.heads * kind.head_dim
    keys = kind.kv_heads * kind.head_dim
    parts = ((1 + spec.output_gate) * heads, keys, keys)[: len(kind.projections)]
    return {kind.projections: MatrixShape(spec.hidden_size, parts), "out": _plain(heads, spec.hidden_size)}


def _latent_attention(spec: ModelSpec, sizes: Latent) -> dict[str, MatrixShape]:
    hidden = spec.hidden_size
    matrices = {"query_down": _plain(hidden, sizes.query_rank)} if sizes.query_rank else {}
    matrices["query_up"] = _plain(sizes.query_rank or hidden, spec.heads * (sizes.key_dim + spec.head_dim))
    matrices["kv_down"] = _plain(hidden, sizes.rank + spec.head_dim)
    matrices["key_up"] = matrices["value_up"] = _plain(sizes.rank, spec.heads * (sizes.key_dim + sizes.value_dim))
    return matrices | {"out": _plain(spec.heads * sizes.value_dim, hidden)}


def _delta_net(hidden: int, sizes: Delta) -> dict[str, MatrixShape]:
    values = sizes.widths[2]
    matrices = {"output": _plain(values, hidden)}
    if not sizes.by_channel:
        inputs = MatrixShape(hidden, (sum(sizes.widths), values))
        return matrices | {"inputs": inputs, "rates": MatrixShape(hidden, (sizes.heads, sizes.heads))}
    for gate, width in ("forgetting", sizes.key_dim), ("output_gate", sizes.value_dim):
        matrices |= {f"{gate}.down": _plain(hidden, width), f"{gate}.up": _plain(width, sizes.heads * width)}
    return matrices | {"inputs": MatrixShape(hidden, sizes.widths), "rates": _plain(hidden, sizes.heads)}


def _mlp(spec: ModelSpec, path: str, size: int) -> dict[str, MatrixShape]:
    up = MatrixShape(spec.hidden_size, (size,) * (1 + spec.gated_mlp))
    return {f"{path}.up": up, f"{path}.down": _plain(size, spec.hidden_size)}


def _mixture(spec: ModelSpec) -> dict[str, MatrixShape]:
    experts = spec.experts
    assert experts
    hidden = spec.hidden_size
    parts = (2 * experts.size,) if experts.interleaved else (experts.size, experts.size)
    matrices = {
        "mlp.router": _plain(hidden, experts.count),
        "mlp.experts_up": MatrixShape(hidden, parts, experts.count),
        "mlp.experts_down": MatrixShape(experts.size, (hidden,), experts.count),
    }
    if experts.shared_size:
        matrices |= _mlp(spec, "mlp.shared", experts.shared_size)
    if experts.shared_size and experts.shared_gate:
        matrices["mlp.shared_gate"] = _plain(hidden, 1)
    return matrices
