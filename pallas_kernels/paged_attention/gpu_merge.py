"""Puts the attention kernel's results in the batch's order, in one launch. Its thread blocks are of two kinds:

    copiers   one for each token. If the token has a single work item it copies that, and if none it copies zeros
    mergers   one for each 64 values of each token whose tile was cut. It weighs the items by their log-sum-exp

Few tokens can have several items, so merging costs the same in a batch of any size.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import Ref
from pallas_kernels.hopper import INTERPRETER, iota, load_along, store
from pallas_kernels.paged_attention.gpu_work import Locations, Results, Split
from pallas_kernels.paged_attention.layout import MASKED
from pallas_kernels.ragged import expand

BATCH = 64  # work items that a merger loads at once, as the rows of one matrix in registers
COLUMNS = 64  # of that matrix; a whole head would spill out of the registers


class Launched(NamedTuple):
    """One launch of the attention kernel. Each token is in one launch at most, and only the first launch cuts tiles."""

    results: Results
    locations: Locations


class Arrays(NamedTuple):
    """The kernel's arguments, in global memory."""

    sources: Ref  # [tokens, 4]: the number of a token's launch, then its `Locations`
    cut_tokens: Ref  # [most cut tokens]: each one's index in the batch, or -1
    outputs: Sequence[Ref]  # of each launch, as in `Results`
    log_sum_exp: Ref  # of the first launch
    zeros: Ref  # [kv_heads, group, head_dim]


def room_for(split: Split | None) -> int:
    """Returns how many work items the first launch's results need room for, so that a merger's loads stay inside."""
    return BATCH if split else 0


def merge_outputs(launches: Sequence[Launched], group: int, split: Split | None, *, interpret: bool) -> Array:
    """Returns `[tokens, heads, head_dim]`."""
    first = launches[0].results
    _, kv_heads, _, head_dim = first.output.shape
    number, locations = _sources(launches)
    tokens, most_cut = len(number), min(len(number), split.tokens) if split else 0
    token, _, is_cut = expand((locations.items > 1).astype(jnp.int32), jnp.arange(max(most_cut, 1)))
    zeros = jnp.zeros((kv_heads, group, head_dim), first.output.dtype)
    outputs = [launch.results.output for launch in launches]
    arrays = Arrays(
        jnp.stack([number, *locations], axis=1), jnp.where(is_cut, token, -1), outputs, first.log_sum_exp, zeros
    )
    inputs, structure = jax.tree.flatten(arrays)
    mergers = most_cut * zeros.size // COLUMNS

    def kernel(*references: Ref) -> None:
        arrays = jax.tree.unflatten(structure, references[:-1])
        merged = references[-1]
        block = lax.axis_index("block")
        pl.when(block < tokens)(lambda: _copy(arrays, merged, block))
        if mergers:
            pl.when(block >= tokens)(lambda: _merge(arrays, merged, block - tokens))

    merged: Array = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tokens, *zeros.shape), zeros.dtype),
        grid=(tokens + mergers,),
        grid_names=("block",),
        kernel_name="paged_attention_merge",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=INTERPRETER if interpret else None,
    )(*inputs)
    return merged.reshape(tokens, -1, head_dim)


def merge_log_sum_exp(launches: Sequence[Launched], group: int, split: Split | None) -> Array:
    """Returns `[tokens, heads]`. It is plain XLA, which leaves it out of a step with no context parallelism."""

    def read(launch: Launched, most_items: int) -> Array:
        sums, (item, items, q_row) = launch.results.log_sum_exp, launch.locations
        part = jnp.arange(most_items)[:, None, None]
        head = jnp.arange(sums.shape[1] * group)
        found = sums.at[item[:, None] + part, head // group, q_row[:, None] + head % group].get(mode="clip")
        return jnp.where(part < items[:, None], found, MASKED)

    first, *others = launches
    parts = [read(first, split.shares if split else 1), *(read(launch, 1) for launch in others)]
    return jax.nn.logsumexp(jnp.concatenate(parts), axis=0)


def _sources(launches: Sequence[Launched]) -> tuple[Array, Locations]:
    """Returns which launch has each token, and where."""
    locations = launches[0].locations
    number = jnp.zeros_like(locations.item)
    for later, launch in enumerate(launches[1:], 1):
        has_it = launch.locations.items > 0
        number = jnp.where(has_it, later, number)
        locations = jax.tree.map(functools.partial(jnp.where, has_it), launch.locations, locations)
    return number, locations


def _locate(arrays: Arrays, token: Array) -> tuple[Array, Locations]:
    number, *locations = (arrays.sources[token, field] for field in range(arrays.sources.shape[1]))
    return number, Locations(*locations)


def _copy(arrays: Arrays, merged: Ref, token: Array) -> None:
    number, location = _locate(arrays, token)
    q_rows = pl.ds(location.q_row, merged.shape[2])

    def through(buffer: Ref, arrived: Ref) -> None:
        def fetch(source: Ref) -> None:
            plgpu.copy_gmem_to_smem(source, buffer, arrived)

        pl.when(location.items == 0)(functools.partial(fetch, arrays.zeros))
        for launch, output in enumerate(arrays.outputs):
            pl.when((location.items == 1) & (number == launch))(
                functools.partial(fetch, output.at[location.item, :, q_rows])
            )
        plgpu.barrier_wait(arrived)
        plgpu.copy_smem_to_gmem(buffer, merged.at[token])
        plgpu.wait_smem_to_gmem(0)

    scratch = plgpu.SMEM(arrays.zeros.shape, merged.dtype), plgpu.Barrier()
    pl.when(location.items <= 1)(lambda: pl.run_scoped(through, *scratch))


def _merge(arrays: Arrays, merged: Ref, merger: Array) -> None:
    kv_heads, group, head_dim = merged.shape[1:]
    rest = lax.div(merger, head_dim // COLUMNS)
    columns = pl.ds(lax.rem(merger, head_dim // COLUMNS) * COLUMNS, COLUMNS)
    rest, head = lax.div(rest, group), lax.rem(rest, group)
    token, kv_head = arrays.cut_tokens[lax.div(rest, kv_heads)], lax.rem(rest, kv_heads)

    @pl.when(token >= 0)
    def _() -> None:
        location = _locate(arrays, token)[1]
        values = _weigh_items(arrays, location, kv_head, location.q_row + head, columns)
        store(merged.at[token, kv_head, head, columns], values.astype(merged.dtype))


def _weigh_items(arrays: Arrays, location: Locations, kv_head: Array, q_row: Array, columns: Any) -> Array:
    """Runs an online softmax over batches of work items. Each of its three values is `[COLUMNS]`."""
    output, end = arrays.outputs[0], location.item + location.items
    shape = BATCH, COLUMNS

    def fold(batch: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_peak, total, weighted = state
        first = location.item + batch * BATCH
        start = jnp.minimum(first, output.shape[0] - BATCH)
        at = pl.ds(start, BATCH), kv_head, q_row
        item = start + iota(shape, 0)
        own = (item >= first) & (item < end)
        # What is not the token's may hold NaN, so it is replaced, not weighted by 0.
        values = jnp.where(own, plgpu.load(output.at[*at, columns], layout=plgpu.Layout.WGMMA, optimized=False), 0)
        sums = load_along(0, arrays.log_sum_exp.at[at])
        sums = jnp.where(own, lax.broadcast_in_dim(sums, shape, [0]), -jnp.inf)
        peak = jnp.maximum(old_peak, sums.max(axis=0))
        decay = jnp.exp(old_peak - peak)
        weights = jnp.exp(sums - lax.broadcast_in_dim(peak, shape, [1]))
        total = total * decay + weights.sum(axis=0)
        return peak, total, weighted * decay + (weights * values.astype(jnp.float32)).sum(axis=0)

    def filled(value: float) -> Array:
        return plgpu.layout_cast(jnp.full(shape[1], value, jnp.float32), plgpu.Layout.WGMMA.reduce(0))

    batches = lax.div(location.items + BATCH - 1, BATCH)
    _, total, weighted = lax.fori_loop(0, batches, fold, (filled(MASKED), filled(0), filled(0)))
    return weighted / total
