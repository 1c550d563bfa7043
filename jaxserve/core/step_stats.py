"""What a step was made of and how long it took: what pacing, calibration and reports all read."""

from collections.abc import Sequence

from msgspec import Struct

# What a slot does in a step, as one letter.
IDLE, PROMPT, DECODE, PADDING, PREEMPTED = ACTIVITIES = ".pd-x"

type Copied = tuple[int, int]  # pages to the host, and from it


class Work(Struct, frozen=True, kw_only=True):
    """The sizes that a step's time depends on."""

    tokens: int = 0  # padding included
    token_bucket: int = 0
    rows: int = 0  # padding rows included
    row_bucket: int = 0  # of the rows and the drafts, each of which gets logits
    context: int = 0  # tokens of KV that the rows read
    prompt_context: int = 0  # those of them that rows of several tokens read, which they do once for each tile
    pairs: int = 0  # pairs of a query and a key that it sees
    pages_out: int = 0  # copied to host memory
    pages_in: int = 0
    drafts: int = 0  # how many of the tokens are drafts
    drafting: bool = False  # whether the proposer follows this step
    lookahead: int = 0  # the most drafts that it then makes for a row


class Step(Struct, frozen=True, kw_only=True):
    end: float  # on the engine's clock, in seconds
    seconds: float  # since the step before it ended, or since it was planned if that is later
    work: Work
    padding: int  # tokens computed only to be thrown away
    slots: str  # one of `ACTIVITIES` a slot, up to the last busy one. A victim is PREEMPTED while it catches up
    victims: Sequence[int]  # the slots whose requests were preempted for this step
    waiting: int
    pages_used: int
    accepted: int = 0  # how many drafts were accepted

    @property
    def mixed(self) -> bool:
        """Whether the step had both decodes and prompt tokens, so that streams waited for the prompts."""
        return DECODE in self.slots and (PROMPT in self.slots or PREEMPTED in self.slots)
