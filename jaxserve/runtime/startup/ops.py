"""The ops that have kernels, and the forms that each can take. `kernel_choice.py` chooses among them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxserve.config.model import ModelSpec
from jaxserve.models.context import Blueprint
from jaxserve.models.layers import moe
from jaxserve.runtime.startup import kernel_checks
from pallas_kernels import add_norm, gated_delta, paged_attention


class Op(NamedTuple):
    name: str  # in the log, `GetInfo` and the metric
    field: str  # of `Blueprint`, which holds its backend
    forms: Mapping[str, tuple[str, ...]]  # for each `--attention`, its kernels, best first; XLA comes after them
    used_by: Callable[[ModelSpec], bool]
    why_unsupported: Callable[[Blueprint, str, int], str | None]  # given a backend and the page size
    error: Callable[[Blueprint, int], float]  # against the XLA version, given the page size
    required: bool = False  # whether a named `--attention` refuses a shape that this op's kernel cannot take

    def backend(self, blueprint: Blueprint) -> str:
        return str(getattr(blueprint, self.field))

    def on(self, blueprint: Blueprint, backend: str) -> Blueprint:
        change: dict[str, Any] = {self.field: backend}
        return replace(blueprint, **change)


def _attention_unsupported(blueprint: Blueprint, backend: str, page_size: int) -> str | None:
    heads, kv_heads, head_dim = blueprint.head_shape.values()
    cells, dtype, kv_dtype = page_size // blueprint.stripes, blueprint.dtype, blueprint.kv_dtype
    reason = paged_attention.unsupported(
        backend, heads // kv_heads, head_dim, cells, dtype, blueprint.invariant, kv_dtype=kv_dtype
    )
    if reason and cells < page_size:
        return f"{reason} (each stripe has {cells} of a page's {page_size} tokens)"
    return reason


def _delta_unsupported(blueprint: Blueprint, backend: str, page_size: int) -> str | None:
    sizes = blueprint.spec.delta
    assert sizes
    return gated_delta.unsupported(backend, sizes.key_dim, sizes.value_dim, blueprint.dtype, blueprint.invariant)


ONE_FORM = {"gpu": ("gpu",), "tpu": ("tpu",)}
ATTENTION = Op(
    "attention",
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
        "delta_kernel",
        ONE_FORM,
        lambda spec: spec.delta is not None,
        _delta_unsupported,
        kernel_checks.gated_delta_error,
        required=True,
    ),
    Op(
        "grouped_matmul",
        "experts_kernel",
        ONE_FORM,
        lambda spec: any(kind.sparse for kind in spec.kinds),
        lambda blueprint, backend, _: moe.why_unsupported(blueprint, backend),
        kernel_checks.grouped_matmul_error,
    ),
    Op(
        "add_norm",
        "norm_kernel",
        {"gpu": ("gpu",)},
        lambda spec: True,
        lambda blueprint, backend, _: add_norm.unsupported(backend, blueprint.spec.hidden_size),
        kernel_checks.add_norm_error,
    ),
)


def kernels_of(blueprint: Blueprint) -> dict[str, str]:
    """Returns the backend of each op that the model uses."""
    return {op.name: op.backend(blueprint) for op in OPS if op.used_by(blueprint.spec)}


def ops_with_kernels(blueprint: Blueprint) -> list[Op]:
    return [op for op in OPS if op.used_by(blueprint.spec) and op.backend(blueprint) != "xla"]
