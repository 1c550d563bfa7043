"""Models a step's time as the longer of its arithmetic and its memory traffic."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from jaxserve.core.step_stats import Step, Work
from jaxserve.tools.sim.chips import Chip
from jaxserve.tools.sim.model_size import ModelSize

NEVER = 2**31
ALL_REDUCE_SECONDS = 5e-6  # the least that one takes; an assumption


class Cost(Protocol):
    def seconds(self, work: Work) -> float: ...

    def doubts(self, steps: list[Step]) -> list[str]:
        """Returns reasons to trust the times of these steps less than usual."""

    @property
    def compute_batch(self) -> int:
        """The batch of decodes from which arithmetic takes longer than reading the weights."""

    def compute_batch_with_kv(self, context: float) -> int | str | None:
        """Returns `compute_batch` if each decode also reads so many tokens of KV, or `never`, or None if unknown."""


@dataclass(frozen=True)
class Roofline:
    chip: Chip
    size: ModelSize
    page_size: int
    draft: "Roofline | None" = None
    cp_size: int = 1  # each has a chip and all the weights, and a share of the KV and of a prompt's tokens

    def seconds(self, work: Work) -> float:
        """A step is padded to its buckets, as a real one is. It waits for pages from the host, not those to it."""
        size = self.size
        computed = work.token_bucket / (self.cp_size if work.prompt_context else 1)
        flops = computed * size.token_flops + work.row_bucket * size.row_flops
        flops += size.attention_flops(work.pairs, work.tokens * size.window) / self.cp_size
        cached = size.kv_bytes_read(work.context, work.rows * size.window + work.tokens) / self.cp_size
        traffic = size.bytes_read(work.tokens) + cached + 2 * work.rows * size.state_bytes  # a state is written back
        page = self.page_size * size.kv_bytes * size.page_share / (self.cp_size * self.chip.host_link_gb * 1e9)
        own = work.pages_in * page + max(self._compute(flops), self._read(traffic)) + self._all_reduces(computed)
        if not self.draft:
            return own
        rows, context = work.rows, work.context
        one_pass = Work(tokens=rows, token_bucket=rows, row_bucket=rows, context=context, pairs=context)
        return own + self.draft.following(work) + work.lookahead * self.draft.seconds(one_pass)

    def following(self, work: Work) -> float:
        """Returns the time in which a draft head stores a step's KV, or in which a draft model runs the step too."""
        if self.size.follow_bytes:
            return max(self._compute(work.token_bucket * self.size.follow_flops), self._read(self.size.follow_bytes))
        return self.seconds(replace(work, row_bucket=0)) if work.drafting else 0

    def doubts(self, steps: list[Step]) -> list[str]:
        return []

    @property
    def compute_batch(self) -> int:
        return self._first_bound(0)

    def compute_batch_with_kv(self, context: float) -> int | str:
        return batch if (batch := self._first_bound(context)) < NEVER else "never"

    def _first_bound(self, context: float) -> int:
        attention = self.size.attention_flops(context, self.size.window) / self.cp_size
        cached = self.size.kv_bytes_read(context, self.size.window) / self.cp_size

        def binds(batch: int) -> bool:
            flops = batch * (self.size.token_flops + self.size.row_flops + attention)
            traffic = self.size.bytes_read(batch) + batch * cached
            return self._compute(flops) >= self._read(traffic)

        return bisect_left(range(1, NEVER), True, key=binds) + 1

    def _all_reduces(self, tokens: float) -> float:
        """Under tensor parallelism a layer waits for two. In a ring, a device sends nearly all the values twice."""
        if (devices := self.chip.devices) <= 1:
            return 0
        sent = 2 * (devices - 1) / devices * tokens * self.size.hidden_bytes
        return 2 * self.size.layers * (ALL_REDUCE_SECONDS + sent / (self.chip.chip_link_gb * 1e9))

    def _compute(self, flops: float) -> float:
        return flops / (self.chip.tflops * 1e12)

    def _read(self, size: float) -> float:
        return size / (self.chip.bandwidth_tb * 1e12)
