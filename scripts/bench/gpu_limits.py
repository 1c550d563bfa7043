"""Measures how fast the card reads memory and multiplies in bfloat16, for the figures that are set against it."""

import jax
import jax.numpy as jnp
from transformers import AutoConfig

from jaxserve.families.registry import describe_model
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import make_mesh
from jaxserve.tools.tune.timing import measure_limits
from pallas_kernels.backends import Kernels
from scripts.bench.gpu_cases import CARD, MULTIPLYING, READING, make_parser, record, sizes


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    spec = describe_model(AutoConfig.for_model(**sizes(arguments.toy).config))
    limits = measure_limits(ModelContext(spec, make_mesh(jax.devices()), jnp.bfloat16, Kernels(jax.default_backend())))
    record(arguments.figures, READING, CARD, limits.bytes / 1e9, "GB/s")
    record(arguments.figures, MULTIPLYING, CARD, limits.operations / 1e12, "TFLOP/s")


if __name__ == "__main__":
    main()
