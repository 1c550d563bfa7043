"""Defines every option once. `sources.py` reads them from keywords, variables and files, and `cli` makes flags."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_LORAS, DEFAULT_LORA_RANK, MOST_LORA_RANK = 8, 16, 512
GROUPS = "everyday", "server", "model", "adapter", "memory", "scheduling", "kernel", "parallelism", "cluster"
EVERYDAY, SERVER, MODEL, ADAPTERS, MEMORY, STEPS, KERNELS, PARALLEL, CLUSTER = GROUPS
SERVE_ONLY = SERVER, CLUSTER
# vLLM's switches that are taken and change nothing: each is always on here, or could not change an answer.
NEEDLESS_SWITCHES = "enable_auto_tool_choice", "grpc", "trust_remote_code", "enforce_eager"

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Words = tuple[str, ...]  # may be secret, so no error quotes one
NamedPaths = tuple[tuple[str, str], ...]


def _option(group: str, default: Any, help: str, *aliases: str) -> Any:
    return field(default=default, metadata={"group": group, "help": help, "aliases": aliases})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of an engine and its server. None means that the value is chosen at start."""

    model: str = _option(EVERYDAY, DEFAULT_MODEL, "a Hugging Face id, or a folder here or under gs://")
    dtype: Literal["auto", "bfloat16", "float32"] = _option(
        EVERYDAY, "auto", "auto is bfloat16, or float32 on a CPU that has no instructions for it"
    )
    max_model_len: Count | None = _option(
        EVERYDAY, None, "longest prompt plus output (default: the model's, cut to what the pool holds)"
    )
    max_num_seqs: Count | None = _option(EVERYDAY, None, "most requests running at once (default: 256; 64 on a CPU)")
    max_num_batched_tokens: Count | None = _option(
        EVERYDAY, None, "most tokens in a step (default: 2048; 256 on a CPU or with --batch-invariant)"
    )
    tensor_parallel_size: Count | None = _option(
        EVERYDAY, None, "devices that share the model (default: as many accelerators as its heads allow)"
    )

    host: str = _option(SERVER, "127.0.0.1", "address to listen on")
    port: Port = _option(SERVER, 50051, "gRPC port; 0 picks a free one")
    http_port: Port = _option(SERVER, 8000, "HTTP port; 0 picks a free one")
    max_waiting: Annotated[int, Meta(ge=0)] = _option(SERVER, 4096, "most requests in the waiting queue")
    tenant_weight: Words = _option(SERVER, (), "TENANT=WEIGHT, a key's or a name's share under load; repeatable")
    priority_tenant: Words = _option(SERVER, (), "a tenant, or *, whose priorities below 0 pass others; repeatable")
    target_ttft_ms: Annotated[float, Meta(gt=0, le=3_600_000)] | None = _option(
        SERVER, None, "refuse a request at once if the queue would make its first token later than this"
    )
    request_memory: Annotated[float, Meta(ge=0.001, le=2**20)] = _option(
        SERVER, 1.0, "GiB that requests and their unread answers may hold in the front; one may ask for a quarter"
    )
    response_store_memory: Annotated[float, Meta(ge=0, le=2**20)] = _option(
        SERVER, 0.25, "GiB for the stored responses of /v1/responses; 0 stores none"
    )
    response_store_seconds: Annotated[float, Meta(gt=0, le=366 * 86400)] = _option(
        SERVER, 86400, "how long a response stays stored"
    )
    watchdog_seconds: Annotated[float, Meta(gt=0)] = _option(
        SERVER, 300, "how long a step may take before the engine counts as lost"
    )
    max_restarts: Annotated[int, Meta(ge=0)] = _option(SERVER, 5, "most engine restarts in a row; then the server ends")
    drain_seconds: Annotated[float, Meta(ge=0, le=86400)] = _option(
        SERVER, 25, "how long open streams may go on after SIGTERM"
    )
    drain_delay_seconds: Annotated[float, Meta(ge=0, le=86400)] = _option(
        SERVER, 0, "for how much of the drain new calls are still taken, while a proxy notices that health has flipped"
    )
    api_key: Words = _option(SERVER, (), "a key that clients must send; repeat it, or use commas, for several")
    tls_cert: str | None = _option(SERVER, None, "a PEM certificate chain, for TLS on both ports", "ssl_certfile")
    tls_key: str | None = _option(SERVER, None, "its PEM private key", "ssl_keyfile")
    tls_client_ca: str | None = _option(SERVER, None, "PEM certificates, by one of which every client must be signed")
    allowed_origins: Words = _option(SERVER, (), "a web origin whose pages may call the HTTP API, or *; repeatable")
    allowed_hosts: Words = _option(SERVER, (), "a host name by which a proxy reaches the HTTP API, or *; repeatable")
    log_format: Literal["text", "json"] = _option(SERVER, "text", "how log lines are written")
    log_requests: Literal["off", "ids", "prompts"] = _option(
        SERVER, "ids", "a line for each request: with its id and sizes, or with its prompt too"
    )
    profile_dir: str | None = _option(SERVER, None, "where POST /start_profile and /stop_profile put a trace")
    allow_weight_updates: str | None = _option(SERVER, None, "a folder, from under which weights and adapters may load")
    admin_tenant: Words = _option(SERVER, (), "a tenant, or *, that may change the weights and adapters; repeatable")

    revision: str | None = _option(MODEL, None, "branch, tag or commit of a Hugging Face model")
    download_dir: str | None = _option(MODEL, None, "where downloads go (default: Hugging Face's cache)")
    served_model_name: str | None = _option(MODEL, None, "the name that clients see (default: the model)")
    tokenizer: str | None = _option(MODEL, None, "a Hugging Face id or folder (default: the model's own)")
    chat_template: str | None = _option(MODEL, None, "a Jinja file, or the template itself")
    tool_call_parser: Literal[
        "auto",
        "hermes",
        "qwen3_coder",
        "qwen3_xml",
        "llama3_json",
        "llama4_json",
        "pythonic",
        "llama4_pythonic",
        "mistral",
        "openai",
        "gemma4",
        "deepseek_v3",
        "deepseek_v31",
        "kimi_k2",
        "glm45",
        "glm47",
    ] = _option(MODEL, "auto", "how the model writes tool calls; auto is what the chat template shows")
    reasoning_parser: Literal[
        "auto", "qwen3", "deepseek_r1", "deepseek_v3", "kimi_k2", "glm45", "glm47", "mistral", "gemma4", "openai_gptoss"
    ] = _option(MODEL, "auto", "how the model marks its thinking; auto is what the chat template shows")
    generation_config: str = _option(
        MODEL, "auto", "sampling defaults: auto for the model's, vllm for neutral ones, or a folder that has the file"
    )
    load_format: Literal["auto", "dummy"] = _option(MODEL, "auto", "dummy makes random weights from config.json")
    quantization: Literal["auto", "none", "int8", "w8a8", "fp8", "int4"] = _option(
        MODEL, "auto", "8-bit or 4-bit weights, and with w8a8 or fp8 activations too; auto is what the checkpoint has"
    )
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = _option(
        MODEL, None, "seeds dummy weights, and the seeds of requests that bring none"
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _option(
        MODEL, "raw_logprobs", "logprobs from before or after penalties, temperature and filters"
    )

    lora: bool = _option(ADAPTERS, False, "make room for LoRA adapters, though --lora-modules names none")
    lora_modules: NamedPaths = _option(ADAPTERS, (), "NAME=PATH ..., PEFT adapters that a request may ask for by name")
    max_loras: Annotated[int, Meta(ge=1, le=1024)] | None = _option(
        ADAPTERS, None, "most adapters in a step; the rest wait in host memory (default: 8)"
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=MOST_LORA_RANK)] | None = _option(
        ADAPTERS, None, "highest rank of an adapter (default: 16, or more if --lora-modules needs it)"
    )
    lora_target_modules: Words = _option(
        ADAPTERS, (), "the modules that adapters may change, such as q_proj or experts (default: all)"
    )

    page_size: Count | None = _option(
        MEMORY, None, "tokens in a page (default: 16 a context-parallel rank; 64 on a GPU, 128 on a TPU)", "block_size"
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = _option(MEMORY, "auto", "the KV pool's type; auto is --dtype")
    num_pages: Count | None = _option(MEMORY, None, "pages in the pool (default: from free memory)")
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = _option(
        MEMORY,
        None,
        "share of an accelerator's memory to use (default: 0.9), or of a CPU's free memory for the pool (0.1)",
        "gpu_memory_utilization",
    )

    batching: Literal["continuous", "dynamic", "static"] = _option(
        STEPS, "continuous", "whether requests join and leave at every step, or run as whole, padded batches"
    )
    max_batch_delay_ms: Annotated[float, Meta(ge=0, le=3_600_000)] | None = _option(
        STEPS, None, "how long a batch waits to fill (default: 10 for dynamic, 1000 for static)"
    )
    preemption: Literal["recompute", "swap"] = _option(
        STEPS, "recompute", "how a preempted request gets its KV back", "preemption_mode"
    )
    swap_space: Annotated[float, Meta(ge=0, le=2**20)] = _option(
        STEPS, 4.0, "GiB of host memory for swapping and for handoffs"
    )
    target_tpot_ms: Annotated[float, Meta(gt=0, le=3_600_000)] | None = _option(
        STEPS, None, "size each step's prompt chunks to hold this gap between tokens"
    )
    chunked_prefill: bool = _option(STEPS, True, "split prompts over steps")
    prefix_caching: bool = _option(STEPS, True, "reuse the pages of earlier prompts")
    async_scheduling: bool = _option(STEPS, True, "plan the next step while this one runs")
    speculative: str | None = _option(
        STEPS, None, "draft tokens: ngram, mtp, or the id or folder of an EAGLE-3 head or a smaller model"
    )
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=31)] = _option(
        STEPS, 7, "most drafts that a request tries in a step; acceptance and load decide how many"
    )
    attention: Literal[
        "auto", "tpu", "tpu-plain", "gpu", "xla", "tpu-interpret", "tpu-plain-interpret", "gpu-interpret"
    ] = _option(KERNELS, "auto", "the kernels, of attention and the other ops")
    tile_file: str | None = _option(
        KERNELS, None, "the tile sizes of `bench kernels`, or off (default: under the user's cache folder)"
    )
    batch_invariant: bool = _option(KERNELS, False, "give a request bit-identical logprobs, whatever else is running")
    compilation_cache_dir: str | None = _option(
        KERNELS, None, "where compiled steps are kept, or off (default: under the user's cache folder)"
    )

    context_parallel_size: Count | None = _option(
        PARALLEL, None, "ranks that share each sequence's KV, each with --tensor-parallel-size devices (default: 1)"
    )
    expert_parallel: bool | None = _option(
        PARALLEL, None, "give each device whole experts (default: on GPUs, where a slice of each would be slow)"
    )

    data_parallel_size: Annotated[int, Meta(ge=1, le=64)] = _option(
        CLUSTER, 1, "engines behind this front, each on its own share of the devices"
    )
    coordinator: str | None = _option(CLUSTER, None, "HOST:PORT on host 0, where the hosts of one server meet")
    num_hosts: Count | None = _option(CLUSTER, None, "hosts that share the model (default: those of a Cloud TPU slice)")
    host_index: Annotated[int, Meta(ge=0)] | None = _option(CLUSTER, None, "which of them this is; host 0 serves")
    role: Literal["both", "prefill", "decode"] = _option(
        CLUSTER, "both", "a decode server has its prompts computed by prefill servers"
    )
    prefill_server: Words = _option(CLUSTER, (), "the gRPC HOST:PORT of a prefill server; repeatable")
    prefill_tls_ca: str | None = _option(CLUSTER, None, "reach them over TLS, and trust these PEM certificates")
    handoff_key: Words = _option(CLUSTER, (), "a key that prefill servers accept; a decode server sends its first")
    handoff_seconds: Annotated[float, Meta(gt=0, le=3600)] = _option(
        CLUSTER, 60, "how long a handoff may take, its prefill included"
    )

    @property
    def adapter_slots(self) -> int:
        """The number of adapters that an engine holds on its devices."""
        return self.max_loras or DEFAULT_LORAS if self.lora or self.lora_modules else 0

    @property
    def devices(self) -> int:
        """The number of devices that one engine has been told to use."""
        return (self.tensor_parallel_size or 1) * (self.context_parallel_size or 1)

    @property
    def draft_model(self) -> str | None:
        """The id or folder of a draft model or an EAGLE-3 head."""
        return None if (self.speculative or "ngram").lower() in ("ngram", "mtp") else self.speculative

    @property
    def mtp(self) -> bool:
        return (self.speculative or "").lower() == "mtp"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
