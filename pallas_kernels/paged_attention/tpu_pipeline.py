"""The copies that feed the TPU kernel's attention. `tpu_kernel.py` draws them."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import Ref
from pallas_kernels.paged_attention.layout import Tiles
from pallas_kernels.paged_attention.pool import Scaled, kv_vectors

type Copy = Any  # Pallas has no public type for a copy between two references

LANES = 128
CORES = 2  # a v5p device has two; a device with one runs both shares in turn
start, wait = methodcaller("start"), methodcaller("wait")  # what can be done with a `Copy`


class Sweep(NamedTuple):
    queries: int  # in a tile
    pages: int  # in a block; divides LANES, so that one segment of the page table covers a block
    heads: int  # KV heads a turn of the innermost loop, which Mosaic unrolls whole; divides their number


class Operands(NamedTuple):
    """The arrays that are copied to or from HBM: the arrays themselves, their buffers or their semaphores."""

    queries: Ref
    pool: Ref  # `Scaled` for int8, but with one semaphore
    page_table: Ref
    output: Ref
    log_sum_exp: Ref


class Step(NamedTuple):
    """One block of one tile. Past a core's last tile, `tile` is an unused one and the step copies nothing."""

    side: Array  # which half of the table's and the pool's buffers; alternates
    number: Array  # of the tile
    tile: Tiles
    block: Array


@dataclass(frozen=True)
class Pipeline:
    """One core's copies in one sweep.

    A copy is started and awaited by the same `copy_` method with the same step or tile, so the two always agree on
    whether it happens and on its size.
    """

    sweep: Sweep
    tiles: Ref  # `[fields of Tiles, tiles]`; each core takes every other tile, up to its first unused one
    hbm: Operands
    buffers: Operands
    semaphores: Operands

    @property
    def group(self) -> int:
        return self.hbm.queries.shape[2]

    @property
    def page_size(self) -> int:
        return kv_vectors(self.hbm.pool).shape[2]

    @property
    def block_size(self) -> int:
        """The number of KV positions in a block."""
        return self.sweep.pages * self.page_size

    def tile(self, number: Array) -> Tiles:
        fields, length = self.tiles.shape
        return Tiles(*(self.tiles[field, jnp.minimum(number, length - 1)] for field in range(fields)))

    def blocks(self, tile: Tiles) -> tuple[Array, Array]:
        """Returns a tile's range of blocks. It is never empty, so that a tile which sees no key still has a step."""
        first = tile.kv_start // self.block_size
        return first, jnp.maximum(pl.cdiv(tile.kv_end, self.block_size), first + 1)

    def pages(self, step: Step) -> tuple[Array, Array]:
        """Returns the range of the row's pages that a step needs. It may be empty."""
        first = jnp.maximum(step.tile.kv_start // self.page_size, step.block * self.sweep.pages)
        return first, jnp.minimum(pl.cdiv(step.tile.kv_end, self.page_size), (step.block + 1) * self.sweep.pages)

    def first_step(self, side: Array, number: Array) -> Step:
        tile = self.tile(number)
        return Step(side, number, tile, self.blocks(tile)[0])

    def after(self, step: Step) -> Step:
        return lax.cond(
            step.block + 1 < self.blocks(step.tile)[1],
            lambda: step._replace(side=1 - step.side, block=step.block + 1),
            lambda: self.first_step(1 - step.side, step.number + CORES),
        )

    def fill(self, core: Array) -> tuple[Step, Step]:
        """Starts the copies that earlier steps would have started, and returns the first two steps."""
        now = self.first_step(jnp.int32(0), core)
        soon = self.after(now)
        self.copy_queries(start, now.number, now.tile)
        self.copy_table(start, now)
        self.copy_table(start, soon)
        self.copy_table(wait, now)
        self.copy_pages(start, now)
        return now, soon

    def fetch_queries(self, now: Step) -> Ref:
        """Starts on the next tile's queries, and returns this tile's."""
        self.copy_queries(start, now.number + CORES, self.tile(now.number + CORES))
        self.copy_queries(wait, now.number, now.tile)
        return self.buffers.queries.at[now.number // CORES % 2]

    def fetch_block(self, now: Step, soon: Step, later: Step) -> Ref:
        """Moves each stage of the pipeline on by a step, and returns this step's block."""
        self.copy_table(wait, soon)
        self.copy_pages(start, soon)
        self.copy_pages(wait, now)
        self.copy_table(start, later)  # over the segment that `now` has just finished with
        return jax.tree.map(lambda buffer: buffer.at[now.side], self.buffers.pool)

    def copy_queries(self, act: Callable[[Copy], None], number: Array, tile: Tiles) -> None:
        @pl.when(tile.count > 0)
        def _() -> None:
            side = number // CORES % 2
            source = self.hbm.queries.at[:, pl.ds(tile.token, tile.count)]
            target = self.buffers.queries.at[side, :, pl.ds(0, tile.count)]
            act(pltpu.make_async_copy(source, target, self.semaphores.queries.at[side]))

    def copy_table(self, act: Callable[[Copy], None], step: Step) -> None:
        """Copies the aligned segment of the page table that holds the step's pages. A whole table may not fit SMEM."""
        first, end = self.pages(step)

        @pl.when(first < end)
        def _() -> None:
            segment = pl.ds(pl.multiple_of(first // LANES * LANES, LANES), LANES)
            source = self.hbm.page_table.at[pl.ds(step.tile.slot, 1), segment]
            target = self.buffers.page_table.at[step.side]
            act(pltpu.make_async_copy(source, target, self.semaphores.page_table.at[step.side]))

    def copy_pages(self, act: Callable[[Copy], None], step: Step) -> None:
        @pl.loop(*self.pages(step))
        def _(page: Array) -> None:
            source = self.buffers.page_table[step.side, 0, page % LANES]
            done = self.semaphores.pool.at[step.side]
            positions = pl.ds(pl.multiple_of(page % self.sweep.pages * self.page_size, self.page_size), self.page_size)
            pool, block = self.hbm.pool, self.buffers.pool
            if isinstance(pool, Scaled):
                act(pltpu.make_async_copy(pool.scales.at[source], block.scales.at[step.side, :, :, positions], done))
                pool, block = pool.vectors, block.vectors
            act(pltpu.make_async_copy(pool.at[source], block.at[step.side, :, positions], done))

    def copy_results(self, act: Callable[[Copy], None], tile: Tiles) -> None:
        @pl.when(tile.count > 0)
        def _() -> None:
            real, tokens = pl.ds(0, tile.count), pl.ds(tile.token, tile.count)
            buffers, hbm, semaphores = self.buffers, self.hbm, self.semaphores
            act(pltpu.make_async_copy(buffers.output.at[:, real], hbm.output.at[:, tokens], semaphores.output))
            act(pltpu.make_async_copy(buffers.log_sum_exp.at[real], hbm.log_sum_exp.at[tokens], semaphores.log_sum_exp))
