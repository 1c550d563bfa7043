"""Times whole steps of Llama-3.1-8B's shape through the engine's own `Runner`, with no scheduler and no server."""

import random
import statistics
import tempfile
import time
from itertools import batched

from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import Bind, Executor, Plan, Row
from jaxserve.core.settings import load_options
from jaxserve.core.shapes import Shapes
from jaxserve.front.model import open_model
from jaxserve.launch import claim_gpu_memory
from jaxserve.runtime.startup import start_runner
from scripts.bench.configs import write_config
from scripts.bench.gpu_cases import (
    BARE,
    BARE_SAMPLED,
    OURS,
    QUANTIZED,
    TEMPERATURE,
    TOP_P,
    Spans,
    make_parser,
    record,
    sizes,
)
from scripts.bench.load import random_prompt

GREEDY, SAMPLED = Sampling(temperature=0), Sampling(temperature=TEMPERATURE, top_p=TOP_P)


def make_binds(shapes: Shapes, spans: Spans, sampling: Sampling) -> list[Bind]:
    """A request for each span, with its cursor at the span's start. Rows of one length always get the same pages."""
    generator, binds = random.Random(0), []
    pages = shapes.pages_for(max(position + count for position, count in spans))
    if pages * len(spans) > shapes.pages:
        raise RuntimeError(f"the step needs {pages * len(spans)} pages, and the pool has {shapes.pages}")
    for slot, (position, count) in enumerate(spans):
        prompt = random_prompt(generator, position + count, vocab_size=500)
        spec = RequestSpec(id=slot, prompt=prompt, limit=len(prompt) + 1, sampling=sampling)
        binds.append(Bind(slot, spec, prompt, position, [range(slot * pages, (slot + 1) * pages)]))
    return binds


def standing_plan(shapes: Shapes, binds: list[Bind]) -> Plan:
    """Computes each request from its cursor to its end. The tokens count as padding, so the step can be repeated."""
    rows = [Row(one.slot, one.spec, one.cursor, 0, len(one.tokens) - one.cursor, True, (), range(0)) for one in binds]
    decodes = [row.start for row in rows if row.padding == 1]
    return Plan(rows=rows, work=shapes.work(decodes, [(row.start, row.padding) for row in rows if row.padding > 1]))


def fill_pool(runner: Executor, shapes: Shapes, spans: Spans) -> None:
    """Compute real KV for these rows, since a chip is faster on zeros."""
    whole = [(0, position + count) for position, count in spans]
    for binds in batched(make_binds(shapes, whole, GREEDY), max(shapes.budget // whole[0][1], 1)):
        run_once(runner, standing_plan(shapes, list(binds)), list(binds))


def run_once(runner: Executor, plan: Plan, binds: list[Bind]) -> None:
    runner.forward(Plan(binds=binds, rows=plan.rows, work=plan.work))
    runner.sample(plan)()


def seconds_a_step(runner: Executor, shapes: Shapes, binds: list[Bind], steps: int) -> float:
    """As in the engine, the host starts a step before it reads the last one's tokens."""
    plan = standing_plan(shapes, binds)
    run_once(runner, plan, binds)
    began = time.perf_counter()
    runner.forward(plan)
    for left in reversed(range(steps)):
        wait = runner.sample(plan)
        if left:
            runner.forward(plan)
        if not all(result.finite for result in wait()):
            raise RuntimeError("a step's logits are not finite")
    return (time.perf_counter() - began) / steps


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--quantization", choices=QUANTIZED, help="time only the step that it is meant to speed up")
    arguments = parser.parse_args()

    work, scheme = sizes(arguments.toy), arguments.quantization
    # The server's share. The pool then has the server's size, and the programs are in the cache if it has run.
    claim_gpu_memory()
    with tempfile.TemporaryDirectory() as folder:
        given = {"model": str(write_config(folder, work.config)), "attention": arguments.attention, **work.options}
        options = load_options(given | {"load_format": "dummy", "tensor_parallel_size": 1, "quantization": scheme})
        runner, ready = start_runner(open_model(options).start)
    shapes = ready.shapes
    fill_pool(runner, shapes, work.bare_step)

    def median_seconds(spans: Spans, sampling: Sampling) -> float:
        binds = make_binds(shapes, spans, sampling)
        rounds, steps = (1, 2) if arguments.toy else (3, 30)
        return statistics.median(seconds_a_step(runner, shapes, binds, steps) for _ in range(rounds))

    if scheme:
        seconds = median_seconds(work.steps[QUANTIZED[scheme]], GREEDY)
        record(arguments.figures, f"{QUANTIZED[scheme]}, {scheme}", OURS, seconds * 1e3, "ms")
        return
    for name, spans in work.steps.items():
        record(arguments.figures, name, OURS, median_seconds(spans, GREEDY) * 1e3, "ms")
    for name, sampling in (BARE, GREEDY), (BARE_SAMPLED, SAMPLED):
        rate = len(work.bare_step) / median_seconds(work.bare_step, sampling)
        record(arguments.figures, name, OURS, rate, "tokens/s")


if __name__ == "__main__":
    main()
