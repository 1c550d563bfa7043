"""The GPU peer: FlashInfer's paged attention, and a step of cuBLAS and FlashInfer replayed from a CUDA graph.

That is the stack under vLLM and SGLang, without their schedulers. It needs torch and flashinfer-python 0.6.8.post1.
Each figure is the best of the peer's ways to run the case. Its planning, which is done on the host, is not timed.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate, groupby, product
from typing import Any, NamedTuple

import flashinfer  # type: ignore[import-not-found]
import torch
from torch import Tensor
from torch.nn.functional import linear

from scripts.bench.gpu_cases import PEER, Spans, make_parser, record, sizes

PAGE_SIZES = 16, 64
DTYPE, DEVICE = torch.bfloat16, "cuda"
WORKSPACE_BYTES = 2**29

type Config = dict[str, Any]


class Layer(NamedTuple):
    qkv: Tensor
    out: Tensor
    gate_up: Tensor
    down: Tensor
    cells: Tensor  # the pool, flat


def integers(values: Any) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def normal(*shape: int, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=DEVICE).normal_(std=deviation)


def head_shape(config: Config) -> tuple[int, int, int]:
    heads = config["num_attention_heads"]
    return heads, config["num_key_value_heads"], config["hidden_size"] // heads


def make_cells(config: Config, *batches: Spans) -> Tensor:
    """Random KV that is enough for any one of the batches, in pages of any size."""
    _, kv_heads, head_dim = head_shape(config)
    cells = max(sum(position + count + max(PAGE_SIZES) for position, count in spans) for spans in batches)
    return normal(cells * 2 * kv_heads * head_dim)


@cache
def workspace() -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=DEVICE)


class Attention:
    """A planned batch in shuffled pages. If `apart`, decodes and chunks take a launch each."""

    def __init__(self, spans: Spans, config: Config, page_size: int, apart: bool = True) -> None:
        heads, kv_heads, head_dim = head_shape(config)
        self._page = 2, page_size, kv_heads, head_dim
        page_starts = [0, *accumulate(-(-(position + count) // page_size) for position, count in spans)]
        token_starts = [0, *accumulate(count for _, count in spans)]
        self.page_starts, self.pages = integers(page_starts), integers(torch.randperm(page_starts[-1]).tolist())
        self.last_page = integers((position + count - 1) % page_size + 1 for position, count in spans)
        self._launches = []
        for decodes, run in groupby(range(len(spans)), lambda row: apart and spans[row][1] == 1):
            rows = list(run)
            first, end = rows[0], rows[-1] + 1
            pages = (
                self.page_starts[first : end + 1] - page_starts[first],
                self.pages[page_starts[first] : page_starts[end]],
                self.last_page[first:end],
            )
            shape, dtypes = (heads, kv_heads, head_dim, page_size), {"q_data_type": DTYPE, "kv_data_type": DTYPE}
            if decodes:
                wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "NHD", use_tensor_cores=True)
                wrapper.plan(*pages, *shape, **dtypes)
            else:
                wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD")
                starts = integers(start - token_starts[first] for start in token_starts[first : end + 1])
                wrapper.plan(starts, *pages, *shape, causal=True, **dtypes)
            self._launches.append((wrapper, slice(token_starts[first], token_starts[end])))

    def pool(self, cells: Tensor) -> Tensor:
        """`[pages, 2, page_size, kv_heads, head_dim]`, over the same memory."""
        return cells[: len(self.pages) * torch.Size(self._page).numel()].view(-1, *self._page)

    def __call__(self, queries: Tensor, cells: Tensor) -> Tensor:
        output = torch.empty(queries.shape, dtype=DTYPE, device=DEVICE)
        for wrapper, tokens in self._launches:
            wrapper.run(queries[tokens], self.pool(cells), out=output[tokens])
        return output


class Model:
    def __init__(self, config: Config, *batches: Spans) -> None:
        self._config = config
        heads, kv_heads, head_dim = head_shape(config)
        hidden, mlp, weight = config["hidden_size"], config["intermediate_size"], partial(normal, deviation=0.02)
        self._embedding, self._head = weight(config["vocab_size"], hidden), weight(config["vocab_size"], hidden)
        self._gain = torch.ones(hidden, dtype=DTYPE, device=DEVICE)
        matrices = ((heads + 2 * kv_heads) * head_dim, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)
        self._layers = [
            Layer._make([*(weight(*shape) for shape in matrices), make_cells(config, *batches)])
            for _ in range(config["num_hidden_layers"])
        ]

    def step(self, spans: Spans, page_size: int) -> Callable[[], Tensor]:
        """A function that runs the batch, from its token ids to each row's greedy token."""
        heads, kv_heads, head_dim = head_shape(self._config)
        attention, theta = Attention(spans, self._config, page_size), self._config.get("rope_theta", 1e4)
        positions = integers(position + index for position, count in spans for index in range(count))
        rows = integers(row for row, (_, count) in enumerate(spans) for _ in range(count))
        last = integers(end - 1 for end in accumulate(count for _, count in spans))
        tokens = torch.randint(len(self._embedding), positions.shape, device=DEVICE)
        pages = attention.pages, attention.page_starts, attention.last_page

        def run() -> Tensor:
            residual = self._embedding[tokens]
            x = flashinfer.rmsnorm(residual, self._gain)
            for layer in self._layers:
                fused = linear(x, layer.qkv).view(len(x), -1, head_dim)
                queries, keys, values = fused.split([heads, kv_heads, kv_heads], dim=1)
                flashinfer.apply_rope_pos_ids_inplace(queries, keys, positions, rope_theta=theta)
                flashinfer.append_paged_kv_cache(keys, values, rows, positions, attention.pool(layer.cells), *pages)
                x = linear(attention(queries, layer.cells).flatten(1), layer.out)
                flashinfer.fused_add_rmsnorm(x, residual, self._gain)
                x = linear(flashinfer.silu_and_mul(linear(x, layer.gate_up)), layer.down)
                flashinfer.fused_add_rmsnorm(x, residual, self._gain)
            return linear(x[last], self._head).argmax(dim=-1)

        return run


def seconds_a_call(function: Callable[[], Tensor], calls: int = 1) -> float:
    """`calls` of them make one CUDA graph."""
    if not function().isfinite().all():  # this also loads the kernels, which a graph cannot do
        raise RuntimeError("the peer's result is not finite")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()

    def timed(replays: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / replays / calls

    return statistics.median(timed(10) for _ in range(5))


def build(config: Config) -> None:
    """FlashInfer compiles each of its modules on first use. All at once, they take the longest one's time."""
    uses: list[Callable[[], object]] = [
        partial(Attention, [(0, 1)], config, PAGE_SIZES[0]),
        partial(Attention, [(0, 2)], config, PAGE_SIZES[0]),
        lambda: flashinfer.rmsnorm(normal(1, 128), normal(128)),
        lambda: flashinfer.silu_and_mul(normal(1, 128)),
        flashinfer.rope.get_rope_module,
        flashinfer.page.get_page_module,
    ]
    workspace()
    with ThreadPoolExecutor(len(uses)) as threads:
        for built in [threads.submit(use) for use in uses]:
            built.result()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--build", action="store_true", help="compile FlashInfer's kernels, and time nothing")
    arguments = parser.parse_args()

    work = sizes(arguments.toy)
    config = work.config
    if arguments.build:
        build(config)
        return
    heads, _, head_dim = head_shape(config)
    for name, spans in work.attention.items():
        inputs = normal(sum(count for _, count in spans), heads, head_dim), make_cells(config, spans)
        mixed = len({count == 1 for _, count in spans}) > 1
        ways = (Attention(spans, config, *way) for way in product(PAGE_SIZES, {True, not mixed}))
        seconds = min(seconds_a_call(partial(way, *inputs), config["num_hidden_layers"]) for way in ways)
        record(arguments.figures, name, PEER, seconds * 1e6, "us")
    model = Model(config, *work.steps.values())
    for name, spans in work.steps.items():
        seconds = min(seconds_a_call(model.step(spans, page_size)) for page_size in PAGE_SIZES)
        record(arguments.figures, name, PEER, seconds * 1e3, "ms")


if __name__ == "__main__":
    main()
