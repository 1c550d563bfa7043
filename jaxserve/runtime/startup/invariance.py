"""`--batch-invariant`: runs only the buckets whose programs round as the largest one does.

Attention and the recurrent rule are invariant by construction. The other sums are XLA's, which picks their order for
each shape and promises nothing about it. That order does not depend on the values, so random tokens show at start which
buckets share it.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched

import numpy as np

from jaxserve.core.messages import RequestSpec, Sampling
from jaxserve.core.plan import Bind, Plan, Row
from jaxserve.core.shapes import bucket_for
from jaxserve.runtime.compile.programs import Key, Programs
from jaxserve.runtime.runner import Runner
from jaxserve.utils.errors import Error
from jaxserve.utils.limits import ALTERNATIVES

logger = logging.getLogger(__name__)

# Another order of summing changes about one bfloat16 value in 30,000, so each bucket computes this many, over all
# layers. Logits are float32, where a few rows are enough.
VALUES = 2**19
ROWS = 24

type Span = tuple[int, int]  # a row's start and count


def keep_agreeing_programs(runner: Runner, programs: Programs) -> None:
    shapes, spec = programs.shapes, programs.model_context.spec
    wanted, length = (
        -(-VALUES // (spec.layers * spec.hidden_size)),
        min(shapes.max_num_batched_tokens, shapes.context - 1),
    )
    tokens, rows = shapes.token_buckets, [key.bucket for key in programs.sampler_keys()]
    for seed in range(-(-wanted // length)):
        probe = _Probe(runner, programs, length, seed)
        tokens = [bucket for bucket in tokens if probe.layers_agree(bucket, wanted)]
        _require(shapes.max_num_batched_tokens in tokens)
    for bucket in shapes.token_buckets:
        for key in programs.forward_keys(bucket):
            runner.stand_in(key, key._replace(bucket=bucket_for(bucket, tokens)))

    for seed in range(-(-ROWS // length)):
        probe = _Probe(runner, programs, length, seed)
        rows = [bucket for bucket in rows if probe.samples_agree(bucket)]
        _require(shapes.max_sampled_tokens in rows)
    for key in programs.sampler_keys():
        runner.stand_in(key, key._replace(bucket=bucket_for(key.bucket, rows)))
    logger.info("Batch-invariant, with steps of %s tokens and %s rows", tokens, rows)


def _require(agrees_with_itself: bool) -> None:
    if not agrees_with_itself:
        raise Error(
            "--batch-invariant cannot hold here, since a token's result depends on its place in the step; try another "
            "--max-num-batched-tokens or --max-num-seqs, or a --tensor-parallel-size of 1 or 2"
        )


class _Probe:
    """One random prompt, computed whole by the largest bucket and then again in pieces. All rows share its pages."""

    def __init__(self, runner: Runner, programs: Programs, length: int, seed: int) -> None:
        self._runner, self._shapes, self._length = runner, programs.shapes, length
        prompt = np.random.default_rng(seed).integers(programs.vocab_size, size=length).tolist()
        self._spec = RequestSpec(0, prompt, length + 1, Sampling(temperature=0, logprobs=ALTERNATIVES))
        self._forward([(0, length)])
        self._whole = self._hidden()

    def layers_agree(self, bucket: int, wanted: int) -> bool:
        """Compares about `wanted` tokens, in steps of a decode and as many chunks as fit. Each row keeps its slot."""
        stride = max(bucket - 1, 1)
        # Late tokens have the longest sums, but a recurrent state must be built from the first.
        first = 0 if self._shapes.recurrent else max(self._length - max(wanted, bucket), 0)
        chunks = min((bucket - 1) // min(stride, self._length), self._shapes.rows - 1)
        for turn, start in enumerate(range(first, min(first + wanted, self._length), stride)):
            spans = [(first + turn, 1)] + [(start, min(stride, self._length - start))] * chunks
            self._forward(spans, bucket)
            positions = np.concatenate([np.arange(start, start + count) for start, count in spans])
            if self._hidden()[: len(positions)].tobytes() != self._whole[positions].tobytes():
                self._forward([(0, self._length)])  # since the pages now hold this bucket's KV
                return False
        return True

    def samples_agree(self, bucket: int) -> bool:
        return all(self._expected[position] == logprobs for position, logprobs in self._logprobs(bucket, 1))

    @cached_property
    def _expected(self) -> dict[int, str]:
        return dict(self._logprobs(self._shapes.max_sampled_tokens, -1))

    def _logprobs(self, bucket: int, direction: int) -> Iterator[tuple[int, str]]:
        """Of the prompt's last positions, in full steps of decodes. As text, in which NaN equals itself."""
        rows = min(bucket, self._shapes.rows)
        for some in batched(range(self._length)[-ROWS:][::direction], rows):
            positions = np.resize(some, rows).tolist()
            plan = self._forward([(position, 1) for position in positions], bucket)
            self._runner.target.hidden = np.resize(self._whole[positions], self._whole.shape)  # whatever the states
            results = self._runner.sample(plan, key=Key("sample", bucket))()
            yield from zip(positions, (repr(result.logprobs) for result in results), strict=True)

    def _forward(self, spans: Sequence[Span], tokens: int | None = None) -> Plan:
        spec, each, tables = self._spec, self._shapes.pages_for(self._length), range(len(self._shapes.windows))
        pages = [range(table * each, (table + 1) * each) for table in tables]
        plan = Plan(
            [Bind(slot, spec, spec.prompt, start, pages) for slot, (start, _) in enumerate(spans)],
            [Row(slot, spec, start, count, 0, True, (), range(0)) for slot, (start, count) in enumerate(spans)],
        )
        self._runner.forward(
            plan, bucket_for(tokens or self._shapes.max_num_batched_tokens, self._shapes.token_buckets)
        )
        return plan

    def _hidden(self) -> np.ndarray:
        return np.array(self._runner.target.hidden)
