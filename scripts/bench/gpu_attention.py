"""Times the GPU attention kernel at Llama-3.1-8B's shape, after checking it against the XLA version.

A figure covers all that the kernel needs round it, such as laying out queries and merging pieces, but not the KV write.
"""

import sys
import traceback
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from transformers import AutoConfig

from jaxserve.core.defaults import DEFAULTS
from jaxserve.families.registry import describe_model
from jaxserve.models.context import ModelContext
from jaxserve.models.sharding import make_mesh
from jaxserve.tools.tune.cases import make_batch
from jaxserve.tools.tune.timing import seconds_a_call
from pallas_kernels.backends import Kernels
from pallas_kernels.paged_attention import View, gpu, reference
from pallas_kernels.ragged import Rows
from scripts.bench.gpu_cases import OURS, make_parser, record, sizes


def attend(queries: Array, _keys: Array, _values: Array, pool: Array, rows: Rows, toy: bool) -> tuple[Array, ...]:
    return *gpu.attend(queries, pool, rows, View(), queries.shape[2] ** -0.5, interpret=toy), pool


@jax.jit
def expected_output(queries: Array, pool: Array, rows: Rows) -> Array:
    return reference.attend(queries, pool, rows, View(), queries.shape[2] ** -0.5, False)[0]


def main() -> int:
    arguments = make_parser(__doc__).parse_args()
    work, failures = sizes(arguments.toy), 0
    spec = describe_model(AutoConfig.for_model(**work.config))
    model_context = ModelContext(spec, make_mesh(jax.devices()), jnp.bfloat16, Kernels("gpu", attention="gpu"))
    for name, spans in work.attention.items():
        batch = make_batch(spans, model_context, DEFAULTS["gpu"].page_size, DEFAULTS["gpu"].max_num_seqs)
        expected = expected_output(batch.queries, batch.pool, batch.rows)
        try:
            seconds = seconds_a_call(partial(attend, toy=arguments.toy), batch, expected, spec.layers)
        except Exception:  # the other cases may still run
            print(f"{name}: FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
            failures += 1
        else:
            record(arguments.figures, name, OURS, seconds * 1e6, "us")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
