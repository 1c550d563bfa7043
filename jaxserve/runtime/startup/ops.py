"""The ops that have kernels, and the forms that each can take. `kernel_choice.py` chooses among them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxserve.config.model import ModelSpec
from jaxserve.models.context import ModelContext
from jaxserve.models.layers import moe
from jaxserve.runtime.startup import kernel_checks
from pallas_kernels import add_norm, gated_delta, paged_attention


class Op(NamedTuple):
    name: str  # in `Kernels`, the log, `GetInfo` and the metric
    forms: Mapping[str, tuple[str, ...]]  # for each `--attention`, its kernels, best first; XLA comes after them
    used_by: Callable[[ModelSpec], bool]
    why_unsupported: Callable[[ModelContext, str, int], str | None]  # given a backend and the page size
    error: Callable[[ModelContext, int], float]  # against the XLA version, given the page size
    required: bool = False  # whether a named `--attention` refuses a shape that this op's kernel cannot take

    def backend(self, model_context: ModelContext) -> str:
        return str(getattr(model_context.kernels, self.name))

    def on(self, model_context: ModelContext, backend: str) -> ModelContext:
        return model_context.with_kernels(**{self.name: backend})


def _attention_unsupported(model_context: ModelContext, backend: str, page_size: int) -> str | None:
    heads, kv_heads, head_dim = model_context.head_shape.values()
    cells, dtype, kv_dtype = page_size // model_context.cp_size, model_context.dtype, model_context.kv_dtype
    reason = paged_attention.unsupported(
        backend, heads // kv_heads, head_dim, cells, dtype, model_context.invariant, kv_dtype=kv_dtype
    )
    if reason and cells < page_size:
        return f"{reason} (each stripe has {cells} of a page's {page_size} tokens)"
    return reason


def _delta_unsupported(model_context: ModelContext, backend: str, page_size: int) -> str | None:
    sizes = model_context.spec.delta
    assert sizes
    return gated_delta.unsupported(
        backend, sizes.key_dim, sizes.value_dim, model_context.dtype, model_context.invariant
    )


ONE_FORM = {"gpu": ("gpu",), "tpu": ("tpu",)}
ATTENTION = Op(
    "attention",
    {"gpu": ("gpu",), "tpu": ("tpu", "tpu-plain"), "tpu-plain": ("tpu-plain",)},
    lambda spec: True,
    _attention_unsupported,
    kernel_checks.attention_error,
    required=True,
)
OPS = (
    ATTENTION,
    Op(
        "gated_delta",
        ONE_FORM,
        lambda spec: spec.delta is not None,
        _delta_unsupported,
        kernel_checks.gated_delta_error,
        required=True,
    ),
    Op(
        "grouped_matmul",
        ONE_FORM,
        lambda spec: any(kind.sparse for kind in spec.kinds),
        lambda model_context, backend, _: moe.why_unsupported(model_context, backend),
        kernel_checks.grouped_matmul_error,
    ),
    Op(
        "add_norm",
        {"gpu": ("gpu",)},
        lambda spec: True,
        lambda model_context, backend, _: add_norm.unsupported(backend, model_context.spec.hidden_size),
        kernel_checks.add_norm_error,
    ),
)


def kernels_of(model_context: ModelContext) -> dict[str, str]:
    """Returns the backend of each op that the model uses."""
    return {op.name: op.backend(model_context) for op in OPS if op.used_by(model_context.spec)}


def ops_with_kernels(model_context: ModelContext) -> list[Op]:
    return [op for op in OPS if op.used_by(model_context.spec) and op.backend(model_context) != "xla"]
