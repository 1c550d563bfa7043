"""The table of ops that have kernels: each op's backends, the shapes that they take, and how they are checked.

`kernel_choice.py` chooses and checks the kernels of every op in the same way, from this table alone.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxserve.config.model import FOUR_BITS
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Layer
from jaxserve.models.four_bit import FourBit
from jaxserve.models.layers.basic import Linear
from jaxserve.models.sharding import TENSOR
from jaxserve.runtime.startup import expert_checks
from pallas_kernels import add_norm, four_bit, gated_delta, paged_attention
from pallas_kernels.add_norm.samples import sample_tokens
from pallas_kernels.four_bit.samples import sample_matrix
from pallas_kernels.gated_delta import samples as delta_samples
from pallas_kernels.paged_attention.samples import sample_batch

# (position, count) of the rows in a check: long and short decodes, a first chunk, a later one and a few drafts.
CHECK_ROWS = (1100, 1), (0, 1), (0, 150), (333, 70), (127, 1), (500, 3)
CHECK_TOKENS = 272  # in a matmul's check: more than one tile, and no whole number of them
# The most that a token's error may be, as a share of its output, since outputs shrink as contexts grow. Rounding to
# bfloat16 gives about 0.003, and one KV position missing in a thousand about 0.03.
TOLERANCE = 0.015


def output_error(found: Any, expected: Any) -> float:
    """Returns the worst token's error in any of the arrays, relative to its output."""
    errors = []
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        one, other = (np.asarray(output, np.float32).reshape(len(output), -1) for output in pair)
        errors.append((np.linalg.norm(one - other, axis=1) / (np.linalg.norm(other, axis=1) + 1e-9)).max())
    return float(np.max(errors))


class Check(NamedTuple):
    """A call, at the shape that each device will see, whose results a kernel and the XLA version must agree on."""

    function: Callable[..., Any]  # takes the arguments and a `backend`
    arguments: Sequence[Any]
    error: Callable[[Any, Any], float] = output_error  # takes the kernel's results and the XLA version's


class Op(NamedTuple):
    name: str  # in `Kernels`, the log, `GetInfo` and the metric
    backends: Mapping[str, tuple[str, ...]]  # for each `--attention`, its kernels, best first; XLA comes after them
    used_by: Callable[[ModelContext], bool]
    why_unsupported: Callable[[ModelContext, str, int], str | None]  # takes a backend and the page size
    checks: Callable[[ModelContext, int], Iterable[Check]]  # takes the page size
    required: bool = False  # whether a named `--attention` refuses a shape that this op's kernel cannot take

    def backend(self, model_context: ModelContext) -> str:
        return str(getattr(model_context.kernels, self.name))

    def on(self, model_context: ModelContext, backend: str) -> ModelContext:
        return model_context.with_kernels(**{self.name: backend})

    def error(self, model_context: ModelContext, page_size: int) -> float:
        """Runs the checks on the chip, and returns the worst error. It lets a compiler's refusal through."""
        backends = self.backend(model_context), "xla"
        errors = [
            check.error(*(jax.jit(partial(check.function, backend=one))(*check.arguments) for one in backends))
            for check in self.checks(model_context, page_size)
        ]
        return float(np.max(errors))


def _attention_unsupported(model_context: ModelContext, backend: str, page_size: int) -> str | None:
    positions = page_size // model_context.cp_size
    for shape in model_context.head_shapes:
        sizes = shape.heads // shape.kv_heads, shape.head_dim, positions, model_context.dtype
        reason = paged_attention.unsupported(
            backend,
            *sizes,
            model_context.invariant,
            kv_dtype=model_context.kv_dtype,
            rank=shape.rank,
            parts=shape.parts,
        )
        if reason and positions < page_size:
            return f"{reason} (each context-parallel rank has {positions} of a page's {page_size} tokens)"
        if reason:
            return reason
    return None


def _attention_checks(model_context: ModelContext, page_size: int) -> Iterator[Check]:
    """Checks each shape of heads. Where layers share KV, a second call reads what the first one stored."""

    def attend(queries: Any, keys: Any, values: Any, pool: Any, *batch: Any, backend: str) -> Any:
        op = partial(model_context.attend, check_bounds=True)  # which the TPU kernel pays for only here
        if backend == "xla":
            op = partial(model_context.with_kernels(attention="xla", attention_tiles=()).attend)
        output, log_sum_exp, pool = op(queries, keys, values, pool, *batch)
        if model_context.spec.shared_kv:
            return (output, op(-queries, None, None, pool, *batch)[0]), log_sum_exp, pool
        return output, log_sum_exp, pool

    cp_size = model_context.cp_size
    for shape in model_context.head_shapes:
        sample = sample_batch(
            CHECK_ROWS,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            rank=shape.rank,
            page_size=page_size // cp_size,
            view=paged_attention.View(cp_size - 1, cp_size, parts=shape.parts),
            dtype=model_context.dtype,
            kv_dtype=model_context.kv_dtype,
        )
        sinks = [np.linspace(-2, 9, shape.heads, dtype=np.float32)] * model_context.spec.sinks
        yield Check(attend, [*sample, *sinks], _attention_error)


def _attention_error(found: Any, expected: Any) -> float:
    """Compares the outputs and the log-sum-exps. The pools must be the same, bit for bit."""
    for pair in zip(jax.tree.leaves(found[2]), jax.tree.leaves(expected[2]), strict=True):
        one, other = (np.asarray(pool, np.float64) for pool in pair)
        if not np.array_equal(one, other, equal_nan=True):
            return np.inf
    sums = np.abs(np.asarray(found[1]) - np.asarray(expected[1])).max()
    return float(np.maximum(output_error(found[0], expected[0]), sums))


def _delta_unsupported(model_context: ModelContext, backend: str, page_size: int) -> str | None:
    sizes = model_context.spec.delta
    assert sizes
    shape = sizes.key_dim, sizes.value_dim, model_context.dtype
    return gated_delta.unsupported(backend, *shape, model_context.invariant)


def _delta_checks(model_context: ModelContext, page_size: int) -> Iterator[Check]:
    sizes = model_context.spec.delta
    assert sizes
    split = model_context.mesh.shape[TENSOR]
    sample = delta_samples.sample_batch(
        CHECK_ROWS,
        key_heads=sizes.key_heads // split,
        heads=sizes.heads // split,
        key_dim=sizes.key_dim,
        value_dim=sizes.value_dim,
        dtype=model_context.dtype,
        drafts=min(model_context.drafts, 2),
        by_channel=sizes.by_channel,
    )
    yield Check(partial(gated_delta.gated_delta, invariant=model_context.invariant), sample, _delta_error)
    if model_context.drafts:
        accepted = delta_samples.sample_accepted(sample, model_context.drafts)
        yield Check(partial(gated_delta.fold_drafts, invariant=model_context.invariant), accepted)


def _delta_error(found: Any, expected: Any) -> float:
    """Compares the outputs and the states. A spare slot's state is NaN in both."""
    states = [np.nan_to_num(np.asarray(results[1], np.float32)) for results in (found, expected)]
    return output_error((found[0], states[0]), (expected[0], states[1]))


def _four_bit_layouts(model_context: ModelContext) -> list[four_bit.Layout]:
    """Returns those of the dense matrices. The experts' belong to the grouped matmul."""
    if model_context.quantization not in FOUR_BITS:
        return []
    layers = [Layer(model_context, kind) for kind in dict.fromkeys(model_context.spec.kinds)]
    methods = [module.method for layer in layers for _, module in nnx.iter_modules(layer) if isinstance(module, Linear)]
    return [method.packed.layout for method in methods if isinstance(method, FourBit)]


def _four_bit_unsupported(model_context: ModelContext, backend: str, page_size: int) -> str | None:
    layouts = _four_bit_layouts(model_context.with_kernels(four_bit_matmul=backend))
    return next(filter(None, (four_bit.unsupported(backend, layout, model_context.dtype) for layout in layouts)), None)


def _four_bit_checks(model_context: ModelContext, page_size: int) -> Iterator[Check]:
    """One token meets the matrix that is cut into the most parts, and a prompt chunk the one with the most blocks."""
    layouts = _four_bit_layouts(model_context)
    method = model_context.unquantized.form

    def multiply(x: jax.Array, matrix: four_bit.Packed, *, backend: str) -> jax.Array:
        return four_bit.four_bit_matmul(x, matrix, x.dtype, method=method, backend=backend).sum(axis=0)

    for tokens, size in (1, "inputs"), (CHECK_TOKENS, "outputs"):
        layout = max(layouts, key=attrgetter(size))
        x = np.random.default_rng(0).standard_normal((tokens, layout.inputs), np.float32).astype(model_context.dtype)
        yield Check(multiply, (x, sample_matrix(layout)))


def _add_norm_checks(model_context: ModelContext, page_size: int) -> Iterator[Check]:
    spec = model_context.spec
    form = {"bias": spec.norm == "layer", "update_norm": spec.after_norms, "offset": spec.norm == "rms_plus_one"}
    form["scale"] = spec.layer_scales
    yield Check(add_norm.add_norm, sample_tokens(5, spec.hidden_size, model_context.dtype, parts=2, **form))


ONE_KERNEL = {"gpu": ("gpu",), "tpu": ("tpu",)}
ATTENTION = Op(
    "attention",
    {"gpu": ("gpu",), "tpu": ("tpu", "tpu-plain"), "tpu-plain": ("tpu-plain",)},
    lambda _: True,
    _attention_unsupported,
    _attention_checks,
    required=True,
)
OPS = (
    ATTENTION,
    Op(
        "gated_delta",
        ONE_KERNEL,
        lambda model_context: bool(model_context.spec.delta),
        _delta_unsupported,
        _delta_checks,
        required=True,
    ),
    Op(
        "grouped_matmul",
        ONE_KERNEL,
        lambda model_context: any(kind.sparse for kind in model_context.spec.kinds),
        lambda model_context, backend, _: expert_checks.why_unsupported(model_context, backend),
        lambda model_context, _: [Check(*expert_checks.sample_experts(model_context))],
    ),
    Op(
        "four_bit_matmul",
        ONE_KERNEL,
        lambda model_context: bool(_four_bit_layouts(model_context)),
        _four_bit_unsupported,
        _four_bit_checks,
    ),
    Op(
        "add_norm",
        {"gpu": ("gpu",)},
        lambda _: True,
        lambda model_context, backend, _: add_norm.unsupported(backend, model_context.spec.hidden_size),
        _add_norm_checks,
    ),
)


def kernels_of(model_context: ModelContext) -> dict[str, str]:
    """Returns the backend of each op that the model uses."""
    return {op.name: op.backend(model_context) for op in OPS if op.used_by(model_context)}


def ops_with_kernels(model_context: ModelContext) -> list[Op]:
    return [op for op in OPS if op.used_by(model_context) and op.backend(model_context) != "xla"]
