"""Times latent attention against the card's limits, after checking it against the XLA version.

A figure covers the whole op: the write of the new latents, the kernel and the merge. The card's side is the longer of
the time to read each latent once and the time to do the folded arithmetic, at the rates measured in the same run.
"""

import sys
import traceback
from typing import Any

import jax
import jax.numpy as jnp
from transformers import AutoConfig

from jaxserve.core.defaults import DEFAULTS
from jaxserve.families.registry import describe_model
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import make_mesh
from jaxserve.tools.tune.cases import least_work, make_batch
from jaxserve.tools.tune.timing import measure_limits, seconds_a_call
from pallas_kernels.backends import Kernels
from scripts.bench.configs import PUBLISHED
from scripts.bench.gpu_cases import CARD, LATENT, OURS, decodes, make_parser, record

CALLS = 16  # in one program, as a step's layers are


def context_for(heads: int, toy: bool) -> ModelContext:
    sizes: dict[str, Any] = {"num_attention_heads": heads, "num_key_value_heads": heads}
    if toy:  # a longer context would give the interpreter many more thread blocks
        sizes |= {"kv_lora_rank": 128, "max_position_embeddings": 128}
    spec = describe_model(AutoConfig.for_model(**PUBLISHED["glm4_moe_lite"] | sizes))
    kernels = Kernels(jax.default_backend(), attention="gpu-interpret" if toy else "gpu")
    return ModelContext(spec, make_mesh(jax.devices()), jnp.bfloat16, kernels)


def main() -> int:
    arguments = make_parser(__doc__).parse_args()
    toy = arguments.toy
    limits = measure_limits(context_for(16, toy))
    failures = 0
    for name, (heads, spans) in LATENT.items():
        model_context = context_for(2 if toy else heads, toy)
        spans = decodes([8, 70]) if toy else spans
        batch = make_batch(spans, model_context, DEFAULTS["gpu"].page_size, DEFAULTS["gpu"].max_num_seqs)
        expected = jax.jit(model_context.with_kernels(attention="xla").attend)(*batch)[0]
        try:
            seconds = seconds_a_call(model_context.attend, batch, expected, 2 if toy else CALLS)
        except Exception:  # the other cases may still run
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
            failures += 1
            continue
        moved, operations = least_work(spans, model_context)
        record(arguments.figures, name, OURS, seconds * 1e6, "us")
        record(arguments.figures, name, CARD, max(moved / limits.bytes, operations / limits.operations) * 1e6, "us")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
