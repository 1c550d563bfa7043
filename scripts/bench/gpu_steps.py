"""Times whole steps through the engine's own `Runner`, with no scheduler and no server, and lists their kernels."""

import random
import statistics
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from jaxserve.config.sources import load_options
from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import Bind, Plan, Row
from jaxserve.launch import claim_gpu_memory
from jaxserve.processing.served_model import open_model
from jaxserve.runtime.startup.start import start_runner
from scripts.bench import gpu_cases as cases
from scripts.bench import gpu_profile
from scripts.bench.configs import EAGLE3_8B, TOY_EAGLE3, write_config
from scripts.bench.gpu_cases import OURS, QUANTIZED, Sizes, Spans
from scripts.bench.gpu_work import decode_bytes, expert_operations
from scripts.bench.load import random_prompt

GREEDY, SAMPLED = Sampling(temperature=0), Sampling(temperature=cases.TEMPERATURE, top_p=cases.TOP_P)
# Random layers make all tokens alike, and a few experts would then get them all. An embedding that outweighs the
# layers keeps tokens apart, so that they spread evenly over the experts. No step's work changes with it.
EXPERTS_EMBEDDING_SCALE = 2.0**14


class Bench:
    """An engine with dummy weights, whose steps are planned here. Their tokens are real, as padding meets no expert."""

    def __init__(self, config: dict[str, Any], options: dict[str, Any], toy: bool) -> None:
        with tempfile.TemporaryDirectory() as folder:
            given = {"model": str(write_config(folder, config)), "load_format": "dummy", "tensor_parallel_size": 1}
            start = open_model(load_options(given | options)).start
            if start.spec.experts:
                spec = replace(start.spec, embedding_scale=EXPERTS_EMBEDDING_SCALE)
                start = msgspec.structs.replace(start, spec=spec)
            self.runner, ready = start_runner(start)
        self.shapes, self.model_context = ready.shapes, self.runner.target.programs.model_context
        self.rounds, self.steps = (1, 2) if toy else (3, 30)
        self.drafts = 0  # that each decode tries, and proposes for the next
        self.unprofiled: list[str] = []
        self._filled = 0  # pages

    def seconds(self, spans: Spans, sampling: Sampling = GREEDY) -> float:
        """The median time of a step. Decodes move on, and the middle one has the positions of `spans`."""
        first, *plans = self._plan(spans, sampling)

        def one_round() -> float:
            self._run([first])
            began = time.perf_counter()
            self._run(plans)
            return (time.perf_counter() - began) / len(plans)

        return statistics.median(one_round() for _ in range(self.rounds))

    def list_kernels(self, name: str, spans: Spans, sampling: Sampling = GREEDY) -> list[gpu_profile.Kernel]:
        """Prints them. If the profiler fails there are none, and the other steps can still be timed."""
        first, *plans = self._plan(spans, sampling)[:3]
        self._run([first])
        try:
            kernels = gpu_profile.profile(partial(self._run, plans), len(plans))
        except Exception:
            print(f"{name}: FAILED to profile\n{traceback.format_exc(limit=-3)}", flush=True)
            self.unprofiled.append(name)
            return []
        print(f"{name}: device time by kernel\n{gpu_profile.table(kernels)}", flush=True)
        return kernels

    def _plan(self, spans: Spans, sampling: Sampling) -> list[Plan]:
        """One step more than are timed. Decodes are bound in the first, and a prompt anew in each."""
        decoding = all(count == 1 for _, count in spans)
        if decoding:
            spans = [(position - self.steps // 2, 1) for position, _ in spans]
        growth = decoding * (self.steps * (1 + self.drafts) + self.drafts)  # since a draft may be right by chance
        pages = self.shapes.pages_for(max(position + count for position, count in spans) + growth)
        self._fill_pool(pages * len(spans))
        binds = self._bind(spans, sampling, pages, first_page=0)
        if not decoding:
            return [self._step(binds, 0)] * (1 + self.steps)
        return [self._step(binds, number) for number in range(1 + self.steps)]

    def _bind(self, spans: Spans, sampling: Sampling, pages: int, first_page: int) -> list[Bind]:
        """A request for each span, with its cursor at the span's start, and so many pages."""
        generator, binds = random.Random(first_page), []
        for slot, (position, count) in enumerate(spans):
            prompt = random_prompt(generator, position + count, self.model_context.spec.vocab_size)
            spec = RequestSpec(id=slot, prompt=prompt, max_total_tokens=len(prompt) + 2 + self.steps, sampling=sampling)
            own = range(first_page + slot * pages, first_page + (slot + 1) * pages)
            binds.append(Bind(slot, spec, prompt, position, [own]))
        return binds

    def _step(self, binds: list[Bind], number: int) -> Plan:
        """Step 0 binds the requests and computes them to their ends. Each later one decodes."""
        rows = [
            Row(bind.slot, bind.spec, bind.cursor + number, len(bind.tokens) - bind.cursor, 0, True, (), range(0))
            for bind in binds
        ]
        tried = self.drafts if number else 0
        rows = [msgspec.structs.replace(row, drafts=tried, lookahead=self.drafts * (row.count == 1)) for row in rows]
        decodes = [row.start for row in rows if row.size == 1]
        chunks = [(row.start, row.size) for row in rows if row.size > 1]
        work = self.shapes.work(decodes, chunks, drafts=tried * len(rows))
        work = msgspec.structs.replace(work, lookahead=max(row.lookahead for row in rows))
        return Plan(binds=() if number else binds, rows=rows, work=work)

    def _fill_pool(self, pages: int) -> None:
        """Compute real KV for the first pages, since a chip is faster on zeros."""
        shapes = self.shapes
        if pages > shapes.pages:
            raise RuntimeError(f"the step needs {pages} pages, and the pool has {shapes.pages}")
        while self._filled < pages:
            tokens = min(shapes.max_num_batched_tokens, (pages - self._filled) * shapes.page_size)
            self._run([self._step(self._bind([(0, tokens)], GREEDY, shapes.pages_for(tokens), self._filled), 0)])
            self._filled += shapes.pages_for(tokens)

    def _run(self, plans: list[Plan]) -> None:
        """As in the engine, the host starts a step before it reads the last one's tokens."""
        activations = self.runner.forward(plans[0])
        for plan, following in zip(plans, [*plans[1:], None], strict=True):
            wait = self.runner.sample(plan, activations)
            if following:
                activations = self.runner.forward(following)
            results = wait()
            if not all(result.finite for result in results):
                raise RuntimeError("a step's logits are not finite")
            ahead = [result.cursor - row.start - row.count for result, row in zip(results, plan.rows, strict=True)]
            if not 0 <= min(ahead) <= max(ahead) <= self.steps * self.drafts:
                raise RuntimeError("the device's cursors are not the plan's")


def time_dense(bench: Bench, work: Sizes, arguments: Namespace) -> None:
    record, steps = partial(cases.record, arguments.figures), work.steps
    if scheme := arguments.quantization:
        steps = {f"{QUANTIZED[scheme]}, {scheme}": steps[QUANTIZED[scheme]]}
    for name, spans in steps.items():
        record(name, OURS, bench.seconds(spans) * 1e3, "ms")
    if not scheme:
        for name, side, sampling in (cases.BARE, cases.GREEDY, GREEDY), (cases.BARE_SAMPLED, OURS, SAMPLED):
            seconds = bench.seconds(work.bare_step, sampling)
            record(name, OURS, len(work.bare_step) / seconds, "tokens/s")
            record(cases.SAMPLING, side, seconds * 1e3, "ms")
        bench.list_kernels(cases.BARE, work.bare_step)
        bench.list_kernels(cases.BARE_SAMPLED, work.bare_step, SAMPLED)
    for name, spans in steps.items():
        bench.list_kernels(name, spans)


def time_experts(bench: Bench, work: Sizes, arguments: Namespace) -> None:
    *decodes, (name, prompt) = zip(cases.EXPERT_STEPS, work.steps.values(), strict=True)
    cases.record(arguments.figures, name, "whole step", bench.seconds(prompt) * 1e3, "ms")
    time_decodes(bench, dict(decodes), arguments)
    if kernels := bench.list_kernels(name, prompt):
        # In a rehearsal, the interpreter's operations have no kernel's name.
        seconds = sum(kernel.seconds for kernel in kernels if "grouped_matmul" in kernel.name or arguments.toy)
        if not seconds:
            raise RuntimeError("the prompt ran no kernel of the grouped matmul")
        rate = expert_operations(bench.model_context, prompt) / seconds
        cases.record(arguments.figures, name, OURS, rate / 1e12, "TFLOP/s")


def time_hybrid(bench: Bench, work: Sizes, arguments: Namespace) -> None:
    time_decodes(bench, {cases.HYBRID_STEP: work.steps[cases.STEPS[1]]}, arguments)


def time_drafts(bench: Bench, work: Sizes, arguments: Namespace) -> None:
    """A step takes as long whether its drafts are accepted or not, so a head with dummy weights gives its time."""
    spans = work.steps[cases.STEPS[0]]
    needed = []
    for bench.drafts, name in cases.DRAFT_STEPS.items():
        seconds = bench.seconds(spans)
        cases.record(arguments.figures, name, OURS, seconds * 1e3, "ms")
        needed.append((needed_acceptance(cases.SGLANG_EAGLE3 * seconds, bench.drafts), bench.drafts))
    acceptance, bench.drafts = min(needed)
    cases.record(arguments.figures, cases.NEEDED_ACCEPTANCE, OURS, 100 * acceptance, "%")
    bench.list_kernels(cases.DRAFT_STEPS[bench.drafts], spans)


def needed_acceptance(tokens_a_step: float, drafts: int) -> float:
    """Returns the chance `p` at which `1 + p + ... + p ** drafts` is so many tokens. Above 1, no head would do."""
    roots = np.roots([1] * drafts + [1 - max(tokens_a_step, 1)])
    return float(roots[np.isreal(roots)].real.max())


def time_decodes(bench: Bench, steps: dict[str, Spans], arguments: Namespace) -> None:
    """Kernels are listed last, since a profiler that has once been attached may slow what follows."""
    for name, spans in steps.items():
        seconds = bench.seconds(spans)
        cases.record(arguments.figures, name, "whole step", seconds * 1e3, "ms")
        cases.record(arguments.figures, name, OURS, decode_bytes(bench.model_context, spans) / seconds / 1e9, "GB/s")
    for name, spans in steps.items():
        bench.list_kernels(name, spans)


def main() -> int:
    parser = cases.make_parser(__doc__)
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--shape", choices=("dense", "experts", "hybrid", "drafts"), default="dense")
    parser.add_argument("--quantization", choices=QUANTIZED, help="time only the step that it is meant to speed up")
    arguments = parser.parse_args()
    if arguments.quantization and arguments.shape != "dense":
        parser.error("--quantization is for the dense shape")

    work = cases.sizes(arguments.toy)
    config, own_options, measure = {
        "dense": (work.config, {"quantization": arguments.quantization}, time_dense),
        "experts": (work.experts, cases.EXPERTS_OPTIONS, time_experts),
        "hybrid": (work.hybrid, {}, time_hybrid),
        "drafts": (work.config, {}, time_drafts),
    }[arguments.shape]
    # The server's share. The pool then has the server's size, and the programs are in the cache if it has run.
    claim_gpu_memory()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shape == "drafts":
            own_options = {"speculative": str(write_config(folder, TOY_EAGLE3 if arguments.toy else EAGLE3_8B))}
        bench = Bench(config, {"attention": arguments.attention} | own_options | work.options, arguments.toy)
    measure(bench, work, arguments)
    return int(bool(bench.unprofiled))


if __name__ == "__main__":
    sys.exit(main())
