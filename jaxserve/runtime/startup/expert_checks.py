"""Says whether a backend of the grouped matmul takes a model's experts, and makes the samples that check it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.models.context import ModelContext
from jaxserve.models.four_bit import FourBit
from jaxserve.models.layers.moe import EXPERTS, multiply_experts
from jaxserve.models.quantization import Arrays, QuantizationMethod
from jaxserve.models.sharding import TENSOR
from pallas_kernels import four_bit
from pallas_kernels.grouped_matmul import unsupported
from pallas_kernels.grouped_matmul.samples import Sample, sample_groups

SAMPLE_SIZES = 8, 0, 168  # rows of each expert in `sample_experts`: part of a tile, none, and several tiles


def why_unsupported(model_context: ModelContext, backend: str) -> str | None:
    """Returns why a backend of the grouped matmul cannot take each device's experts, as "needs ...", or None."""
    for inputs, outputs, method in _local_matrices(model_context.with_kernels(grouped_matmul=backend)):
        if isinstance(method, FourBit):
            reason = four_bit.unsupported(backend, method.packed.layout, model_context.dtype)
        else:
            reason = unsupported(backend, inputs, outputs, model_context.dtype, method.block_size(inputs))
        if reason:
            return reason
    return None


def sample_experts(model_context: ModelContext) -> tuple[Callable[..., Array], list[Sample]]:
    """Returns an op and its arguments, to compare backends at each device's sizes: `op(*arguments, backend=...)`.

    The op returns `[rows, width]`, with the two matmuls' results side by side. Each has inputs of its own, since
    rounding one's result to 8 bits for the other would magnify harmless differences.
    """
    matrices = _local_matrices(model_context)
    up_method, down_method = (method for _, _, method in matrices)
    assert model_context.spec.experts
    shape = len(SAMPLE_SIZES), matrices[0][1]
    bias = np.random.default_rng(0).standard_normal(shape, np.float32) if model_context.spec.experts.bias else None

    def op(up: Sample, down: Sample, *, backend: str) -> Array:
        few, _, many = SAMPLE_SIZES  # so that one has the tiles of decodes, and the other those of a prompt
        multiply = partial(multiply_experts, model_context, backend)
        first = multiply(few, up_method, up.x, _arrays_of(up), up.offsets, gated=True, bias=bias)
        second = multiply(many, down_method, down.x, _arrays_of(down), down.offsets)
        return jnp.concatenate([first, second], axis=1)[: sum(SAMPLE_SIZES)]

    def sample(inputs: int, outputs: int, method: QuantizationMethod) -> Sample:
        return sample_groups(
            SAMPLE_SIZES,
            inputs=inputs,
            outputs=outputs,
            dtype=model_context.dtype,
            scheme=method.form.scheme,
            block=method.block_size(inputs),
            layout=method.packed.layout if isinstance(method, FourBit) else None,
        )

    return op, [sample(*matrix) for matrix in matrices]


def _arrays_of(sample: Sample) -> Arrays:
    weights, scales = sample.matrices
    if isinstance(weights, four_bit.Packed):
        return Arrays(weights.codes, weights.scales, zero=weights.zeros, output_scale=weights.output_scales)
    return Arrays(weights, scales)


def _local_matrices(model_context: ModelContext) -> list[tuple[int, int, QuantizationMethod]]:
    """Returns the inputs, outputs and method of an expert's two matrices on one device.

    Each counts as quantized if it is in any layer. It stands alone, with no activation order and no other shares.
    """
    spec = model_context.spec
    assert spec.experts
    size = spec.experts.size // (1 if model_context.expert_parallel else model_context.mesh.shape[TENSOR])

    def matrix(path: str, inputs: int, outputs: int) -> tuple[int, int, QuantizationMethod]:
        methods = (model_context.method(kind, path) for kind in spec.kinds if kind.sparse)
        method = next((one for one in methods if one != model_context.unquantized), model_context.unquantized)
        if isinstance(method, FourBit):
            method = replace(method, orders=0).for_matrix(model_context, {"whole_mlp": outputs}, {"hidden": inputs})
        return inputs, outputs, method

    up, down = EXPERTS
    return [matrix(up, spec.hidden_size, 2 * size), matrix(down, size, spec.hidden_size)]
