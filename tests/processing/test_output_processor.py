"""How live requests are ordered, bounded and measured."""

import io
import uuid
from types import SimpleNamespace

from msgspec.structs import replace

from jaxserve.core import wire
from jaxserve.core.messages import Cancel, EngineOutput, EngineOutputs, RequestSpec, Reserve, Sampling, Stats
from jaxserve.core.params import SamplingParams
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.output_processor import OutputProcessor, start_cost
from jaxserve.processing.stats import CallRecord


def request(length, n=1, **sampling):
    return ProcessedRequest(RequestSpec(0, [1] * length, length + 200, Sampling(**sampling)), SamplingParams(n=n))


def record():
    return CallRecord(uuid.uuid4().hex)


def tokens(token, *ids):
    return EngineOutputs([EngineOutput(id, [token], [], [], 0, None) for id in ids], Stats())


def test_a_stalled_reader_is_cut_off_at_a_bounded_backlog_and_a_live_one_loses_nothing():
    sent, read = [], []
    processor = OutputProcessor(sent.append, None, 32, most_unread=20_000)
    live, stalled = processor.open(request(1), record()), processor.open(request(1), record())
    for token in range(90):
        processor.deliver(tokens(token, 0, 1))
        read += live.read().token_ids
    assert read == list(range(90)) and not live.error and live.backlog == 0
    assert stalled.error.code == "RESOURCE_EXHAUSTED" and 20_000 < stalled.backlog < 21_000
    assert [command.id for command in sent if isinstance(command, Cancel)] == [1]


def test_samples_cross_to_the_engine_with_one_copy_of_their_prompt_and_share_it_there():
    sent = []
    processor = OutputProcessor(sent.append, None, 32)
    processor.open(request(16_000, n=128, grammar="g" * 5000, logit_bias={2: 1.0}), record())
    processor.open(request(16_000), record())
    processor.deliver(tokens(5, 0))
    sent.append(Reserve(1, replace(sent[-1], transfer=1)))
    sent.append(replace(sent[-2], stop_ids=frozenset([3])))
    prompts = wire.SharedPrompts()
    data = b"".join(wire.encode(prompts.shorten(message)) for message in sent)
    arrived = list(wire.read_for_engine(io.BytesIO(data)))
    assert arrived == sent and len(data) < 8 * len(wire.encode(sent[0]))
    assert len({id(spec.prompt) for spec in arrived[2:129]}) == 1


def test_small_requests_pass_a_large_one_until_the_engine_has_done_as_much_work():
    sent = []
    processor = OutputProcessor(sent.append, None, 32)
    large = request(16_000)
    processor.open(large, CallRecord("batch"))
    processor.open(large, CallRecord("batch"), earlier_cost=start_cost(large, 1))
    for length in 15_000, 8000, 10:
        processor.open(request(length), record())
    processor.deliver(EngineOutputs([], Stats(), SimpleNamespace(work=SimpleNamespace(tokens=20_000))))
    processor.open(request(10), record())
    assert [spec.id for spec in sorted(sent, key=lambda spec: spec.rank)] == [3, 4, 0, 2, 5, 1]


def test_a_step_reports_what_it_updated_and_counts_a_prompt_once_for_all_of_its_samples():
    processor = OutputProcessor(lambda command: None, None, 32)
    state = processor.open(request(7, n=2), measured := record())
    steps = [processor.deliver(tokens(5, *ids)) for ids in ([0], [0, 1], [1, 99])]
    assert [set(updated) for updated, _ in steps] == [{state}] * 3
    counts = [(one.prompt_tokens, len(one.first_token_seconds), len(one.inter_token_seconds)) for _, one in steps]
    assert counts == [(7, 1, 0), (0, 0, 1), (0, 0, 1)]
    assert (measured.prompt_tokens, measured.completion_tokens) == (7, 4)
    assert steps[0][1].first_token_seconds == [measured.first_token_at - measured.arrived_at]
