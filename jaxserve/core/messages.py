"""What the front and the engine say to each other. No text crosses here, only token ids."""

from hashlib import sha256
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from jaxserve.config.adapter import AdapterConfig
from jaxserve.config.matrices import MatrixName
from jaxserve.config.model import ModelSpec, Scaling
from jaxserve.config.options import Options
from jaxserve.core.outputs import Logprob
from jaxserve.core.pooling import Pooling
from jaxserve.core.shapes import Shapes
from jaxserve.core.step_stats import Step


class Adapter(Struct, frozen=True):
    """Says where a LoRA's weights are, and how to apply them."""

    file: str
    config: AdapterConfig


class Weights(Struct, frozen=True):
    """Says where a model's weights are. With no shards and no folder, they are random."""

    shards: list[str] = []  # safetensors files
    adapter: Adapter | None = None  # to be merged into the shards as they load
    orbax: str = ""  # the weights' folder in a converted checkpoint
    checksums: dict[str, str] = {}  # of the files under `orbax`, as its manifest had them when the front read it
    scaling: Scaling = Scaling()  # as the shards' own config has it, which for an update may not be the served one
    may_lack_head: bool = False  # as an embedding model may
    version: int = 0  # which every output that they make carries


class DraftModel(Struct, frozen=True):
    spec: ModelSpec
    weights: Weights


class Start(Struct, frozen=True, tag=True):
    """The front's first message: the model to load."""

    options: Options
    spec: ModelSpec
    vocab_size: int  # ids below this exist in both the model and the tokenizer
    weights: Weights
    draft: DraftModel | None = None
    vocabulary: str = ""  # the tokenizer as JSON, for grammars
    end_ids: tuple[int, ...] = ()
    replica: int = 0
    restart: bool = False  # whether another engine of this server has started before


class ThoughtLimit(Struct, frozen=True):
    """Closes a reply's thinking once that has `budget` tokens."""

    budget: int
    opener: bytes
    closer: bytes
    closings: tuple[tuple[int, ...], ...]  # the runs of tokens, one of which is then forced
    is_open: bool  # whether the prompt has opened the thought
    reopens: bool  # whether a thought may begin anywhere, and not only at the reply's start


class Sampling(Struct, frozen=True):
    """Sampling values with every default filled in."""

    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    grammar: str = ""  # in llguidance's form
    slow_grammar: bool = False  # whether its check took long
    allowed: bytes = b""  # a bit for each token that may be drawn, in whole 32-bit words; empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of several tokens that the output never has
    thought_limit: ThoughtLimit | None = None

    @property
    def has_rules(self) -> bool:
        return bool(self.allowed or self.bad_words or self.thought_limit)

    @property
    def masked(self) -> bool:
        """Whether the host says at each step which tokens may be drawn."""
        return bool(self.grammar) or self.has_rules

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5

    @property
    def adjusts_logits(self) -> bool:
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.logit_bias or self.min_tokens)


type Rank = tuple[int, int, int]  # a priority, a turn and an id


class RequestSpec(Struct, frozen=True, tag=True):
    """One sample to make. The front has checked it against the engine's `Shapes`."""

    id: int  # rises with arrival
    prompt: list[int]
    max_total_tokens: int  # of prompt plus output
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0
    salt: str = ""
    output: list[int] = []  # what an earlier engine made of it
    transfer: int = 0  # the KV transfer that it fills or starts from; an engine ignores one that it lacks
    tenant: str = ""  # the caller's name, which shows no key
    turn: int = 0  # rises with arrival, but is later for a large request, so that small ones pass it
    weight: float = 1  # of its tenant
    privileged: bool = False  # whether a priority below 0 also puts it ahead of other tenants
    # It is refused if it would miss one of these times, on the engine's clock. One that has been accepted has none.
    first_token_by: float | None = None
    last_token_by: float | None = None
    adapter: str = ""  # the digest of its content, or nothing for the base. Cached pages are shared only within one
    pooling: Pooling | None = None  # if it gets a vector in place of its one token

    @property
    def cache_scope(self) -> str:
        """The scope within which requests share cached pages. No tenant has a NUL, so no salt imitates one."""
        return sha256(f"{self.tenant}\0{self.salt}".encode()).hexdigest() if self.tenant else self.salt

    @property
    def rank(self) -> Rank:
        """The order of a tenant's requests, lowest first."""
        return self.priority, self.turn, self.id

    @property
    def shared_priority(self) -> int:
        """The priority that counts against other tenants. Anyone may stand back, but not push ahead."""
        return self.priority if self.privileged else max(self.priority, 0)

    @property
    def has_deadline(self) -> bool:
        return self.first_token_by is not None or self.last_token_by is not None

    def accepted(self) -> "RequestSpec":
        """Returns the request in a form that no engine refuses."""
        return replace(self, first_token_by=None, last_token_by=None) if self.has_deadline else self


class Cancel(Struct, frozen=True, tag=True):
    id: int


class AdapterMatrix(Struct, frozen=True, tag=True):
    """One matrix's factors in an adapter. An engine gets all of them before any request that names the adapter."""

    adapter: str
    name: MatrixName
    rank: int
    dtype: str
    down: bytes  # [experts, parts, rank, inputs]
    up: bytes  # [experts, rank, outputs], with the outputs in a checkpoint's order
    scales: list[float]  # [experts, parts], by which each product is multiplied


class DropAdapter(Struct, frozen=True, tag=True):
    """Tells the engine to free an adapter, which none of its requests has any more."""

    adapter: str


class Trace(Struct, frozen=True, tag=True):
    """Starts or stops the profiler. The next `EngineOutputs` has the reply."""

    on: bool


class Update(Struct, frozen=True, tag=True):
    """Loads other weights, on which any open requests then go on. The next `EngineOutputs` has the reply."""

    weights: Weights


class Reserve(Struct, frozen=True, tag=True):
    """Sets aside swap space for the handoff of a prompt. `Reserved` answers, once there is room."""

    transfer: int  # above 0, and rises with arrival
    spec: RequestSpec
    first_page: int | None = None  # the first that the other engine lacks; None if this is the engine that receives


class Reserved(Struct, frozen=True, tag=True):
    transfer: int
    first_page: int
    chunks: int  # 0 if there will be no handoff
    no_room: bool = False
    identity: dict[str, str] = {}  # which must be the same on both engines


class KVChunk(Struct, frozen=True, tag=True):
    """A page or a recurrent state, on its way out of one engine or into another."""

    transfer: int
    number: int
    data: bytes


class Release(Struct, frozen=True, tag=True):
    """Tells the engine to free a transfer's buffers, or tells the front that no more chunks will come."""

    transfer: int


type Delivery = Reserve | KVChunk | Release
type TransferMessage = Reserved | KVChunk | Release


class Ready(Struct, frozen=True, tag=True):
    """Tells the front that every program is compiled, and how the engine came out."""

    shapes: Shapes
    platform: str
    attention: str
    devices: int
    dtype: str = "float32"
    weight_bytes: int = 0  # over all devices
    kv_bytes_per_token: int = 0
    hosts: int = 1
    follows: bool = False  # whether another host leads
    kernels: dict[str, str] = {}  # the backend of each op
    identity: dict[str, str] = {}  # digests of the model's config and weights, and the options that shape its KV
    spec: ModelSpec | None = None  # with what only the weights could tell, which a later engine must keep


class Failed(Struct, frozen=True, tag=True):
    """Tells the front why the engine is about to exit."""

    code: str
    message: str


type Ending = Literal["stop", "length", "non_finite", "bad_grammar", "dead_end", "refused"]


class EngineOutput(Struct, frozen=True, array_like=True, gc=False):
    """What one step did for one request. A cancelled request gets no last output, since the front ended it."""

    id: int
    tokens: list[int] = []
    logprobs: list[Logprob] = []
    prompt_logprobs: list[Logprob] = []  # with the first token, from the prompt's second position on
    cached_tokens: int = 0
    ending: Ending | None = None
    admitted_at: float = 0  # when it first got a slot, on the engine's clock
    reason: str = ""  # for a bad grammar
    retry_seconds: float = 0  # for a request that was refused, since it would be late
    pooled: bytes = b""  # the float32 vector of a request that has a `pooling`
    weights_version: int = 0


class Stats(Struct, frozen=True):
    running: int = 0
    waiting: int = 0
    pages_total: int = 0
    pages_used: int = 0
    pages_cached: int = 0
    pages_on_host: int = 0
    steps: int = 0
    preemptions: int = 0
    pages_swapped_in: int = 0
    compilations_after_warmup: int = 0
    adapters_paged_in: int = 0


class EngineOutputs(Struct, frozen=True, tag=True):
    """All that the engine tells the front after one step."""

    outputs: list[EngineOutput]
    stats: Stats
    step: Step | None = None  # the one that ended, if any did
    control_replies: list[str] = []  # for each `ControlCall` since the last step, why it failed, or an empty string
    transfer_messages: list[TransferMessage] = []
    identity: dict[str, str] | None = None  # as in `Ready`, when an update has changed it


type Command = RequestSpec | Cancel
type ControlCall = Trace | Update
type AdapterChange = AdapterMatrix | DropAdapter
type ToEngine = Start | Command | AdapterChange | ControlCall | Delivery
type ToFront = Ready | Failed | EngineOutputs
