"""The scheduler's record of a request. It holds confirmed facts only, so nothing ever rolls back."""

from dataclasses import dataclass

from jaxserve.core.messages import Ending, RequestSpec
from jaxserve.core.outputs import Logprob
from jaxserve.scheduler.prefix import PageKeys


class Request:
    def __init__(self, spec: RequestSpec, page_size: int) -> None:
        self.spec = spec
        self.rank = spec.priority, spec.id  # lower runs first
        self.tokens = list(spec.prompt)  # append-only
        self.keys = PageKeys(self.tokens, page_size, spec.salt)
        self.lease: Lease | None = None
        self.cached_tokens: int | None = None  # the prefix hit of its first admission
        self.prompt_logprobs: list[Logprob] = []  # entry i is for prompt token i + 1

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for prompt logprobs."""
        wanted = self.spec.sampling.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), len(self.spec.prompt) - 1 if wanted else 0)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits: never the last, nor unscored ones."""
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def ending(self) -> Ending | None:
        if len(self.tokens) > len(self.spec.prompt) and self.tokens[-1] in self.spec.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.spec.limit else None


@dataclass(eq=False, slots=True)
class Lease:
    """One stay on the device. Late results are matched by lease, since its slot may already be someone else's."""

    request: Request
    slot: int
    pages: list[int]
    computed: int  # tokens whose KV is confirmed

    @property
    def open(self) -> bool:
        return self.request.lease is self
