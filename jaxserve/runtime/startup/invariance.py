"""`--batch-invariant`: runs only the buckets whose programs round as the largest one does.

Attention and the recurrent rule are invariant by construction. The other sums are XLA's, which picks their order for
each shape and promises nothing about it. That order does not depend on the values, so random tokens show at start which
buckets share it.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched, cycle
from typing import Any

import numpy as np

from jaxserve.core.messages import DropAdapter, RequestSpec, Sampling
from jaxserve.core.plan import Bind, Plan, Row
from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.adapter_store import PROBE
from jaxserve.runtime.compile.programs import Program, Programs
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.step.forward import Activations
from jaxserve.runtime.step.samplers import SAMPLE
from jaxserve.utils.errors import Error
from jaxserve.utils.limits import ALTERNATIVES

logger = logging.getLogger(__name__)

# Another order of summing changes about one bfloat16 value in 30,000, so each bucket computes this many, over all
# layers. Logits are float32, where a few rows are enough.
VALUES = 2**19
ROWS = 24

type Span = tuple[int, int]  # a row's start and count


def keep_agreeing_programs(runner: Runner) -> None:
    """Replaces each bucket that rounds differently from the largest by the next larger one that does not."""
    programs = runner.target.programs
    shapes = programs.shapes
    spec = programs.model_context.spec
    wanted = -(-VALUES // (spec.layers * spec.hidden_size))
    length = min(shapes.max_num_batched_tokens, shapes.context - 1)
    tokens = shapes.token_buckets
    runner.adapters.add_probe()
    for seed in range(-(-wanted // length)):
        probe = _Probe(runner, programs, length, seed)
        tokens = [bucket for bucket in tokens if probe.layers_agree(bucket, wanted)]
        _require(shapes.max_num_batched_tokens in tokens)
    for program in programs.begin, *programs.layers:
        _keep_only(program, tokens)

    rows = list(programs.samplers[SAMPLE].buckets)
    for seed in range(-(-ROWS // length)):
        probe = _Probe(runner, programs, length, seed)
        rows = [bucket for bucket in rows if probe.samples_agree(bucket)]
        _require(shapes.max_sampled_tokens in rows)
    _keep_only(programs.samplers[SAMPLE], rows)
    runner.change_adapters(DropAdapter(PROBE))
    logger.info("Batch-invariant, with steps of %s tokens and %s rows", tokens, rows)


def _keep_only(program: Program, buckets: list[int]) -> None:
    """Has `program` run in these buckets alone. A bucket's program can take any smaller bucket's step."""
    for bucket in program.buckets:
        program.compiled[bucket] = program.compiled[bucket_for(bucket, buckets)]


def _require(agrees_with_itself: bool) -> None:
    if not agrees_with_itself:
        raise Error(
            "--batch-invariant cannot hold here, since a token's result depends on its place in the step; try another "
            "--max-num-batched-tokens or --max-num-seqs, or a --tensor-parallel-size of 1 or 2"
        )


class _Probe:
    """One random prompt, computed whole by the largest bucket and then again in chunks. All rows share its pages."""

    def __init__(self, runner: Runner, programs: Programs, length: int, seed: int) -> None:
        self._runner = runner
        self._shapes = programs.shapes
        self._sampler = programs.samplers[SAMPLE]
        self._length = length
        prompt = np.random.default_rng(seed).integers(programs.vocab_size, size=length).tolist()
        sampling = Sampling(temperature=0, logprobs=ALTERNATIVES)
        self._spec = RequestSpec(0, prompt, length + 1, sampling, adapter=PROBE)
        # Each row finds the same adapter in another slot, which must change nothing either.
        self._adapter_slots = cycle(range(programs.shapes.adapter_slots) or [None])
        _, activations = self._forward([(0, length)])
        self._whole = np.array(activations.hidden)

    def layers_agree(self, bucket: int, wanted: int) -> bool:
        """Compares about `wanted` tokens, in steps of a decode and as many chunks as fit. Each row keeps its slot."""
        stride = max(bucket - 1, 1)
        # Late tokens have the longest sums, but a recurrent state must be built from the first.
        first = 0 if self._shapes.recurrent else max(self._length - max(wanted, bucket), 0)
        chunks = min((bucket - 1) // min(stride, self._length), self._shapes.rows - 1)
        for number, start in enumerate(range(first, min(first + wanted, self._length), stride)):
            spans = [(first + number, 1)] + [(start, min(stride, self._length - start))] * chunks
            _, activations = self._forward(spans, bucket)
            positions = np.concatenate([np.arange(start, start + count) for start, count in spans])
            if np.array(activations.hidden)[: len(positions)].tobytes() != self._whole[positions].tobytes():
                self._forward([(0, self._length)])  # since the pages now hold this bucket's KV
                return False
        return True

    def samples_agree(self, bucket: int) -> bool:
        return all(self._expected[position] == logprobs for position, logprobs in self._logprobs(bucket, 1))

    @cached_property
    def _expected(self) -> dict[int, str]:
        return dict(self._logprobs(self._shapes.max_sampled_tokens, -1))

    def _logprobs(self, bucket: int, direction: int) -> Iterator[tuple[int, str]]:
        """Yields the logprobs of the prompt's last positions, from full steps of decodes, as text: there NaN is NaN."""
        rows = min(bucket, self._shapes.rows)
        for some in batched(range(self._length)[-ROWS:][::direction], rows):
            positions = np.resize(some, rows).tolist()
            plan, activations = self._forward([(position, 1) for position in positions], bucket)
            hidden: Any = np.resize(self._whole[positions], self._whole.shape)  # whatever the recurrent states hold
            sampler = self._sampler.compiled[bucket]
            results = self._runner.sample(plan, activations._replace(hidden=hidden), sampler=sampler)()
            yield from zip(positions, (repr(result.logprobs) for result in results), strict=True)

    def _forward(self, spans: Sequence[Span], tokens: int | None = None) -> tuple[Plan, Activations]:
        spec = self._spec
        each = self._shapes.pages_for(self._length)
        pages = [range(table * each, (table + 1) * each) for table in range(len(self._shapes.windows))]
        plan = Plan(
            [
                Bind(slot, spec, spec.prompt, start, pages, next(self._adapter_slots))
                for slot, (start, _) in enumerate(spans)
            ],
            [Row(slot, spec, start, count, 0, True, (), range(0)) for slot, (start, count) in enumerate(spans)],
        )
        bucket = bucket_for(tokens or self._shapes.max_num_batched_tokens, self._shapes.token_buckets)
        return plan, self._runner.forward(plan, bucket)
