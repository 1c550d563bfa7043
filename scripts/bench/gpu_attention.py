"""Times the GPU attention kernel at Llama-3.1-8B's shape, after checking it against the XLA version.

A figure covers all that the kernel needs round it, such as laying out queries and merging pieces, but not the KV write.
"""

import dataclasses
import statistics
import sys
import time
import traceback
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxserve.core.defaults import DEFAULTS
from jaxserve.runtime.kernel_choice import TOLERANCE
from pallas_kernels.paged_attention import Rows, View, gpu, reference
from scripts.bench.gpu_cases import CHUNK, EVEN, LONG, MIXED, OURS, RAGGED, Spans, make_parser, record, sizes

NARROW = [{"narrow_stages": 3}, {"narrow_cells": 128}, {"split_tokens": 0}, {"invariant": True}]
WIDE = [{"wide_stages": 3}, {"wide_cells": 64, "wide_stages": 4}, {"wide_from": 2**20}]
SWEEP: dict[str, list[Any]] = {  # changes to `gpu.Tuning`
    EVEN: NARROW,
    RAGGED: NARROW,
    LONG: [{"narrow_stages": 3}, {"resident": 132}, {"resident": 528}, {"resident": 132, "narrow_stages": 6}],
    CHUNK: WIDE,
    MIXED: WIDE,
}


class Batch(NamedTuple):
    queries: Array
    pool: Array
    rows: Rows


def make_batch(spans: Spans, config: dict[str, Any]) -> Batch:
    """Random values in shuffled pages. As in the engine, the rows are padded and the page table has its full size."""
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_dim, page_size, slots = config["hidden_size"] // heads, DEFAULTS["gpu"].page_size, DEFAULTS["gpu"].max_num_seqs
    position, count = np.array(spans, np.int32).T
    needs, tokens = -(-(position + count) // page_size), int(count.sum())
    table = np.zeros((slots, config["max_position_embeddings"] // page_size), np.int32)
    for slot, pages in enumerate(np.split(np.random.default_rng(0).permutation(needs.sum()), np.cumsum(needs)[:-1])):
        table[slot, : len(pages)] = pages
    padding = 0, min(tokens, slots) - len(spans)
    fields = (np.pad(values, padding) for values in (count, position, np.arange(len(spans), dtype=np.int32)))
    return Batch(
        jax.random.normal(jax.random.key(0), (tokens, heads, head_dim), jnp.bfloat16),
        jax.random.normal(jax.random.key(1), (int(needs.sum()), kv_heads, page_size, 2 * head_dim), jnp.bfloat16),
        Rows(*map(jnp.asarray, (*fields, table))),
    )


@jax.jit
def expected_output(batch: Batch) -> Array:
    return reference.attend(*batch, View(), batch.queries.shape[2] ** -0.5, False)[0]


def seconds_a_call(batch: Batch, expected: Array, changes: dict[str, Any], calls: int, toy: bool) -> float:
    """One program makes `calls` calls that each need the last, as a step's layers do, and is timed whole."""
    tuning = dataclasses.replace(gpu.Tuning(), **{name: changes[name] for name in changes.keys() - {"invariant"}})
    attend = partial(gpu.attend, interpret=toy, invariant="invariant" in changes, tuning=tuning)

    @jax.jit
    def chain(queries: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
        outputs = [queries]
        for _ in range(calls):
            output, _ = attend(outputs[-1], pool, rows, View(), queries.shape[2] ** -0.5)
            outputs.append(lax.optimization_barrier(output))  # or its end would fuse with the next call's start
        return outputs[1], outputs[-1]

    found, wanted = (np.asarray(output, np.float32).reshape(len(output), -1) for output in (chain(*batch)[0], expected))
    error = (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()
    if not error <= TOLERANCE:
        raise RuntimeError(f"the kernel differs from the XLA version by {error:.3g}")

    def timed(programs: int) -> float:
        began = time.perf_counter()
        jax.block_until_ready([chain(*batch) for _ in range(programs)])
        return (time.perf_counter() - began) / programs / calls

    return timed(1) if toy else statistics.median(timed(10) for _ in range(5))


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--sweep", action="store_true", help="time other tile sizes, and not the default ones")
    arguments = parser.parse_args()

    work, failures = sizes(arguments.toy), 0
    calls = work.config["num_hidden_layers"]
    for name, spans in work.attention.items():
        batch = make_batch(spans, work.config)
        expected = expected_output(batch)
        variants = SWEEP[name] if arguments.sweep else [{}]
        for changes in variants[:1] if arguments.toy else variants:
            side = " ".join(f"{field}={value}" for field, value in changes.items()) or OURS
            try:
                seconds = seconds_a_call(batch, expected, changes, calls, arguments.toy)
            except Exception:  # the other cases may still run
                print(f"{name}: {side}: FAILED\n{traceback.format_exc(limit=-3)}", flush=True)
                failures += 1
            else:
                record(arguments.figures, name, side, seconds * 1e6, "us")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
