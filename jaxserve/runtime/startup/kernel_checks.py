"""Compares each kernel with its op's XLA version on the real chip, at the shape that each device will see.

Each function returns the difference, to compare with `TOLERANCE`, and lets the compiler's refusal through.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxserve.models.context import ModelContext
from jaxserve.models.layers.moe import sample_experts
from jaxserve.models.sharding import TENSOR
from pallas_kernels.add_norm import add_norm
from pallas_kernels.add_norm.samples import sample_tokens
from pallas_kernels.gated_delta import fold_drafts, gated_delta
from pallas_kernels.gated_delta import samples as delta_samples
from pallas_kernels.paged_attention import View
from pallas_kernels.paged_attention.samples import sample_batch

# (position, count) of the rows in the check: long and short decodes, a first chunk, a later one and a few drafts.
CHECK_ROWS = (1100, 1), (0, 1), (0, 150), (333, 70), (127, 1), (500, 3)
# Of a token's error to its output, since outputs shrink as contexts grow. Rounding to bfloat16 gives about 0.003, and
# one cell missing in a thousand about 0.03.
TOLERANCE = 0.015


def attention_error(model_context: ModelContext, page_size: int) -> float:
    """The pools must be the same, bit for bit. Only here does the TPU kernel pay for checking its copies' bounds."""
    cp_size = model_context.cp_size
    shape: dict[str, Any] = model_context.head_shape | {
        "page_size": page_size // cp_size,
        "view": View(cp_size - 1, cp_size),
    }
    sample = sample_batch(CHECK_ROWS, **shape, dtype=model_context.dtype, kv_dtype=model_context.kv_dtype)
    expected = jax.jit(model_context.with_kernels(attention="xla", attention_tiles=()).attend)(*sample)
    found = jax.jit(partial(model_context.attend, check_bounds=True))(*sample)
    sums = np.abs(np.asarray(found[1]) - np.asarray(expected[1])).max()
    pools = zip(jax.tree.leaves(found[2]), jax.tree.leaves(expected[2]), strict=True)
    same = all(np.array_equal(_wide(one), _wide(other), equal_nan=True) for one, other in pools)
    return float(np.maximum(output_error(found[0], expected[0]), sums)) if same else np.inf


def gated_delta_error(model_context: ModelContext, page_size: int) -> float:
    sizes, split = model_context.spec.delta, model_context.mesh.shape[TENSOR]
    assert sizes
    sample = delta_samples.sample_batch(
        CHECK_ROWS,
        key_heads=sizes.key_heads // split,
        heads=sizes.heads // split,
        key_dim=sizes.key_dim,
        value_dim=sizes.value_dim,
        dtype=model_context.dtype,
        drafts=min(model_context.drafts, 2),
    )
    found, expected = _run_both(
        partial(gated_delta, invariant=model_context.invariant), model_context.kernels.gated_delta, sample
    )
    states = (np.nan_to_num(_wide(results[1])) for results in (found, expected))  # a spare slot's is NaN
    errors = [output_error(found[0], expected[0]), output_error(*states)]
    if model_context.drafts:
        fold = partial(fold_drafts, invariant=model_context.invariant)
        accepted = delta_samples.sample_accepted(sample, model_context.drafts)
        errors.append(output_error(*_run_both(fold, model_context.kernels.gated_delta, accepted)))
    return float(np.max(errors))


def grouped_matmul_error(model_context: ModelContext, page_size: int) -> float:
    op, sample = sample_experts(model_context)
    return output_error(*_run_both(op, model_context.kernels.grouped_matmul, sample))


def add_norm_error(model_context: ModelContext, page_size: int) -> float:
    spec = model_context.spec
    form = {"bias": spec.norm == "layer", "update_norm": spec.after_norms}
    sample = sample_tokens(
        5, spec.hidden_size, model_context.dtype, parts=2, offset=spec.norm == "rms_plus_one", **form
    )
    return float(np.max(list(map(output_error, *_run_both(add_norm, model_context.kernels.add_norm, sample)))))


def output_error(found: Any, expected: Any) -> float:
    """Returns the worst token's error, relative to its output."""
    one, other = (np.asarray(output, np.float32).reshape(len(output), -1) for output in (found, expected))
    return float((np.linalg.norm(one - other, axis=1) / (np.linalg.norm(other, axis=1) + 1e-9)).max())


def _run_both(op: Callable[..., Any], backend: str, sample: Sequence[Any]) -> list[Any]:
    """Returns the kernel's results, and the XLA version's."""
    return [jax.jit(partial(op, backend=one))(*sample) for one in (backend, "xla")]


def _wide(array: Array) -> np.ndarray:
    return np.asarray(array, np.float64)
