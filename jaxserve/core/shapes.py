"""The fixed sizes of one engine, and the buckets that a step is padded to."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxserve.core.step_stats import Copied, Work


@dataclass(frozen=True, kw_only=True)
class Shapes:
    context: int  # longest prompt plus output; never more than the pool holds
    slots: int  # requests that can run at once
    max_num_batched_tokens: int  # tokens in a step
    page_size: int
    pages: int
    host_pages: int = 0  # pages that fit the swap space
    swaps: bool = True  # whether preempted requests and cached pages may use the swap space, or only handoffs
    windows: tuple[int | None, ...] = (None,)  # a request has a page table for each; None sees the whole context
    recurrent: bool = False  # whether a slot also has a state, which stands for all the tokens before its cursor
    state_snapshots: int = 0  # such states that the prefix cache can keep
    host_states: int = 0  # such states that fit the swap space
    drafts: int = 0  # the most draft tokens that a row tries
    adapter_slots: int = 0  # adapters that are on the device at once
    ridge_tokens: int = 256  # tokens that take a step as long to compute as its weights take to read
    draft_cost: float = 0  # the time of a draft model's or head's step, as a share of the target's
    draft_head: bool = False  # whether drafts come from a head, whose KV at each position depends on the next token too
    expert_weights: float = 0  # the bytes of all experts over those that every step reads, if there are drafts to price
    expert_share: float = 0  # of the experts, that one token chooses

    @property
    def rows(self) -> int:
        """The most rows in a step: each takes a slot and at least one token."""
        return min(self.slots, self.max_num_batched_tokens)

    @property
    def max_sampled_tokens(self) -> int:
        """The most tokens that a step samples: one a row and one a draft. Each has logits, which are large."""
        return min(self.slots * (1 + self.drafts), max(self.slots, 256), self.max_num_batched_tokens)

    def with_drafts(self, tokens: int, limit: int) -> int:
        """Returns the positions to hold pages for. A row that ends at `tokens` may try drafts, and propose as many."""
        return min(tokens + 2 * self.drafts, limit - 1)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def spans(self, cursor: int, reach: int) -> list[range]:
        """Returns the pages that each table holds, for a request confirmed up to `cursor` that goes on to `reach`.

        A window has those that the cursor's page can see, and room for a step in flight and the one after it.
        """
        page = cursor // self.page_size
        end = self.pages_for(reach)
        ahead = self.pages_for(2 * self.max_num_batched_tokens + self.drafts + self.page_size - 1)
        behind = (None if window is None else self.pages_for(window - 1) for window in self.windows)
        return [
            range(end) if back is None else range(max(page - back, 0), min(max(page, back) + ahead, end))
            for back in behind
        ]

    def most_pages(self, tokens: int) -> int:
        """Returns the most pages that a request of this length ever holds."""
        return sum(map(len, self.spans(0, tokens)))

    @cached_property
    def token_buckets(self) -> list[int]:
        return _buckets(self.max_num_batched_tokens)

    @cached_property
    def row_buckets(self) -> list[int]:
        return _buckets(self.max_sampled_tokens)

    def work(
        self, decodes: Sequence[int], chunks: Sequence[tuple[int, int]] = (), copied: Copied = (0, 0), drafts: int = 0
    ) -> Work:
        """Returns the work of a step with one token at each of `decodes`, and a row for each `(start, tokens)`."""
        rows = len(decodes) + len(chunks)
        tokens = len(decodes)
        pairs = read = sum(decodes) + len(decodes)
        prompt_context = 0
        for start, count in chunks:
            tokens += count
            prompt_context += start + count
            pairs += count * start + count * (count + 1) // 2
        return Work(
            tokens=tokens,
            token_bucket=bucket_for(min(tokens, self.max_num_batched_tokens), self.token_buckets),
            rows=rows,
            row_bucket=bucket_for(min(rows + drafts, self.max_sampled_tokens), self.row_buckets),
            context=read + prompt_context,
            prompt_context=prompt_context,
            pairs=pairs,
            pages_out=copied[0],
            pages_in=copied[1],
            drafts=drafts,
        )


def _buckets(limit: int) -> list[int]:
    """Returns 1, then powers of two from 8. Past 256 padding costs real compute, so a size lies between each pair."""
    sizes = [1, *(2**power for power in range(3, 31)), *(3 * 2**power for power in range(7, 30))]
    return [*sorted(size for size in sizes if size < limit), limit]


def bucket_for(size: int, buckets: list[int]) -> int:
    return buckets[bisect_left(buckets, size)]
