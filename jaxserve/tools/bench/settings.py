"""What a user says about the load. It imports little, since `--help` needs it."""

from dataclasses import dataclass, field

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "End to end"}  # with their titles
OF_A_REQUEST = "ttft", "tpot", "e2el"  # those with one value a request, which a limit can apply to
DEFAULT_REQUESTS = 100
DEFAULT_TIMEOUT = 3600  # seconds, in `bench`
TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "days": 86400}  # in seconds
FORMS = "N, uniform:LOW:HIGH, exponential:MEAN, lognormal:MEAN:SIGMA or cycle:N,N,..."


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    num_prompts: int | None = None
    input_len: str = "128"
    output_len: str | None = None  # a file's own, or else 128
    dataset: str | None = None
    timestamp_unit: str | None = None  # of the dataset's numbers, if the user says
    prefix_len: int = 0
    num_prefixes: int = 1
    turns: str = "1"  # of each conversation
    turn_len: str = "128"  # the tokens that a later turn adds, as a tool's result does
    pause_ms: str = "exponential:1000"  # between an answer and the next turn
    num_tenants: int = 1
    timeout: float | None = None  # each request's deadline, in seconds
    request_rate: list[float] = field(default_factory=list)  # a run for each
    burstiness: float | None = None
    max_concurrency: int | None = None
    goodput: dict[str, float] = field(default_factory=dict)  # the most milliseconds, by latency
    find_rate: bool = False
    attainment: float = 0.9
    seed: int = 0
