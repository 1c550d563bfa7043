"""Lowers paged attention for a TPU, and reads the Mosaic code that the TPU compiler would be given.

Run as a script, it records what the installed JAX makes of the kernel that the real compiler accepted. Each minor
version of JAX has its own record, since they lower the same kernel differently:

    mkdir /tmp/accepted && git archive 3c69fb9 pallas_kernels | tar -xC /tmp/accepted
    PYTHONPATH=/tmp/accepted:. JAX_PLATFORMS=cpu python -P -m tests.kernels.mosaic
"""

import base64
import functools
import json
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.paged_attention import Rows, View, paged_attention
from tests.tpu import TOPOLOGIES, abstract_mesh

RECORD = Path(__file__).parents[1] / "data/accepted_mosaic/jax-{}.{}.json".format(*jax.__version_info__)
V5E, V5P, V6E, TPU7X = TOPOLOGIES
# The tests of 3c69fb9 gave the real compiler these shapes. The last stands for their whole layer at one token, of
# which a device had a quarter of Llama's 8B.
ACCEPTED = {
    "llama_8b": (V6E, {}),
    "llama_8b_16_tokens": (TPU7X, {"tokens": 16, "page_size": 128}),
    "groups_of_3": (V5E, {"heads": 9, "kv_heads": 3, "head_dim": 64, "tokens": 200, "page_size": 32}),
    "no_grouping": (V5P, {"heads": 12, "kv_heads": 12, "head_dim": 64, "tokens": 5, "page_size": 64}),
    "heads_of_256": (V6E, {"heads": 8, "kv_heads": 4, "head_dim": 256, "tokens": 128, "window": 1024}),
    "32_kv_heads": (TPU7X, {"kv_heads": 32, "tokens": 128, "page_size": 256}),
    "stride_and_window": (V5E, {"heads": 8, "kv_heads": 2, "tokens": 16, "stride": 4, "window": 4096}),
    "float32": (V5P, {"heads": 4, "kv_heads": 1, "tokens": 16, "page_size": 8, "dtype": jnp.float32}),
    "one_token": (V5E, {"heads": 8, "kv_heads": 2, "tokens": 1}),
}
UNSHOWN = {"backend_config", "stable_mosaic.version"}  # the kernel's own bytes, and the version of their format


def lower_for(
    mesh,
    backend="tpu",
    *,
    heads=32,
    kv_heads=8,
    head_dim=128,
    tokens=2048,
    page_size=16,
    dtype=jnp.bfloat16,
    kv_dtype=None,
    stride=1,
    window=None,
    **options,
):
    """Returns `paged_attention` lowered for 256 rows of up to 131,072 tokens, and its donated pool of about 1 GiB."""

    def array(*shape, dtype=jnp.int32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P()))

    pages = 2**29 // (kv_heads * page_size * head_dim * jnp.dtype(kv_dtype or dtype).itemsize)
    pool = array(pages, kv_heads, page_size, 2 * head_dim, dtype=dtype)
    if kv_dtype:
        from pallas_kernels.paged_attention import pool_shapes  # which the accepted commit lacks

        shapes = pool_shapes(pages, kv_heads, page_size, head_dim, kv_dtype)
        pool = jax.tree.map(lambda leaf: array(*leaf.shape, dtype=leaf.dtype), shapes)
    fresh = [array(tokens, count, head_dim, dtype=dtype) for count in (heads, kv_heads, kv_heads)]
    rows = Rows(array(256), array(256), array(256), array(256, 131072 // page_size))
    step = jax.jit(functools.partial(paged_attention, backend=backend, **options), donate_argnums=3)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_matmul_precision("highest"):
        return step.trace(*fresh, pool, rows, View(array(), stride, window)).lower(lowering_platforms=("tpu",)), pool


def read_kernel(lowered):
    """Returns the compiler's parameters, the call's types and aliases, and how often the kernel has each operation."""
    [call] = [op for op in _operations(lowered.compiler_ir()) if op.name == "stablehlo.custom_call"]
    parameters = json.loads(call.attributes["backend_config"].value)
    parameters["custom_call_config"].pop("debug_locations", None)  # places in the source, which JAX 0.12 keeps here
    with ir.Context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # JAX renames each operation when it serializes the kernel
        kernel = ir.Module.parse(base64.b64decode(parameters["custom_call_config"].pop("body")))
        operations = Counter(_describe(op) for op in _operations(kernel))
    return {"parameters": parameters, "call": _describe(call), "operations": dict(sorted(operations.items()))}


def _operations(module):
    found = []

    def note(op):
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return found


def _describe(op):
    """Returns the operation's name, attributes and types, without its place in the source."""
    shown = {name: str(op.attributes[name]) for name in op.attributes if name not in UNSHOWN}
    attributes = ", ".join(f"{name} = {value}" for name, value in shown.items() if not value.endswith("<none>"))
    operands, results = (", ".join(str(value.type) for value in values) for values in (op.operands, op.results))
    text = f"{op.name.removeprefix('stable_mosaic.')} {{{attributes}}} ({operands}) -> ({results})"
    return re.sub(r"#tpu\.memory_space<(\w+)>", r"\1", text)


if __name__ == "__main__":
    if find_spec("pallas_kernels.paged_attention.tpu_plain"):
        raise SystemExit("this is today's kernel; put the accepted one first on PYTHONPATH, as this file's top shows")
    lowered = {case: lower_for(abstract_mesh(topology), **shape)[0] for case, (topology, shape) in ACCEPTED.items()}
    RECORD.write_text(json.dumps({case: read_kernel(one) for case, one in lowered.items()}, indent=0) + "\n")
