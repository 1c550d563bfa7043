"""Tenants' names and settings, their parts of the queue, and what a refusal does in the front process."""

import uuid

import pytest
from prometheus_client import CollectorRegistry

from jaxserve.config.options import Options
from jaxserve.core.messages import EngineOutput, EngineOutputs, RequestSpec, Stats
from jaxserve.core.params import SamplingParams
from jaxserve.engine_client.queue_limit import QueueLimit
from jaxserve.engine_client.recovery import RequestJournal
from jaxserve.processing.input_processor import ProcessedRequest
from jaxserve.processing.output_processor import OutputProcessor
from jaxserve.processing.stats import CallRecord
from jaxserve.processing.tenants import Tenants, certificate_name, key_name, without_keys
from jaxserve.server.tenant_metrics import MOST_TENANTS, TenantMetrics
from jaxserve.utils.errors import InvalidArgument, QueueFull

KEYS = "first", "c2Vjb25k=="
FIRST, SECOND = map(key_name, KEYS)
CERTIFICATE = certificate_name(b"")
URGENT = RequestSpec(0, [1], 9, first_token_by=1.0, last_token_by=2.0)


def test_names_stay_the_same_in_every_process_and_release():
    assert (FIRST, CERTIFICATE) == ("key-5aeca2996b45", "cert-e3b0c44298fc1c14")


def test_a_setting_takes_a_key_or_a_name_and_applies_to_a_pair_through_either_part():
    weights = f"{FIRST}=2", f"{KEYS[1]}=0.5", f"{CERTIFICATE}=7"
    options = without_keys(Options(api_key=KEYS, tenant_weight=weights, priority_tenant=("first",)))
    assert not any(key in repr(options) for key in KEYS)
    tenants = Tenants(options)
    callers = FIRST, SECOND, f"{SECOND}+{CERTIFICATE}", f"{FIRST}+{certificate_name(b'other')}", ""
    assert list(map(tenants.weight, callers)) == [2, 0.5, 7, 2, 1]
    assert list(map(tenants.privileged, callers)) == [True, False, False, True, False]
    assert Tenants(Options(priority_tenant=("*",))).privileged(SECOND)


@pytest.mark.parametrize(
    "weights", ["first", "first=", "first=0", "first=nan", "=2", "firs=2", "key-0123456789ab=2", "first=1,first=2"]
)
def test_a_mistaken_weight_is_refused_without_quoting_it(weights):
    with pytest.raises(InvalidArgument, match="--tenant-weight") as caught:
        Tenants(without_keys(Options(api_key=KEYS, tenant_weight=tuple(weights.split(",")))))
    assert "firs" not in str(caught.value)


def test_tenants_divide_the_queue_by_weight_and_one_alone_has_all_of_it():
    processor = OutputProcessor(lambda command: None, None, slots=2)
    limit = QueueLimit(40, Tenants(Options(tenant_weight=(f"{FIRST}=3",))), processor)

    def fill(tenant):
        states = []
        with pytest.raises(QueueFull, match="--max-waiting 40"):
            for _ in range(99):
                limit.check(tenant)
                request = ProcessedRequest(RequestSpec(0, [1], 9), SamplingParams())
                states.append(processor.open(request, CallRecord(uuid.uuid4().hex, tenant)))
        return states

    flood = fill(SECOND)
    processor.deliver(EngineOutputs([EngineOutput(id, [5], [], [], 0, None) for id in (0, 1)], Stats(2, 40)))
    others = fill(FIRST)
    assert (len(flood), len(others)) == (42, 30)
    for state in flood[2:] + others[1:]:
        processor.close(state)
    again = fill(SECOND)
    assert len(again) == 10
    for state in flood + others + again:
        processor.close(state)
    assert not processor.unfinished_by_tenant and not processor.unstarted_by_tenant


def test_series_of_their_own_are_kept_for_a_bounded_number_of_tenants():
    metrics = TenantMetrics(registry := CollectorRegistry(), [1.0])
    metrics.count_tokens({str(number): 1 for number in range(MOST_TENANTS + 9)})
    assert registry.get_sample_value("jaxserve_tenant_tokens_total", {"tenant": "others"}) == 10


def test_a_tenants_computed_tokens_leave_out_the_cached_ones():
    processor = OutputProcessor(lambda command: None, None, slots=2)
    processor.open(ProcessedRequest(RequestSpec(0, [1] * 20, 29), SamplingParams()), CallRecord("a", FIRST))
    step = EngineOutputs([EngineOutput(0, [5], [], [], 16, None)], Stats())
    assert [processor.deliver(step)[1].tenant_tokens for _ in range(2)] == [{FIRST: 4 + 1}, {FIRST: 1}]


def outputs(id, ending=None):
    return EngineOutputs([EngineOutput(id, [] if ending else [5], [], [], 0, ending, retry_seconds=3)], Stats())


def test_only_a_requests_first_sample_can_be_refused_and_its_reader_learns_when_to_retry():
    sent = []
    processor = OutputProcessor(sent.append, None, 4)
    _, refused = (processor.open(ProcessedRequest(URGENT, SamplingParams(n=2)), CallRecord(name)) for name in "ab")
    processor.deliver(outputs(0))
    assert [(spec.id, spec.has_deadline) for spec in sent] == [(0, True), (2, True), (1, False)]
    assert processor.deliver(outputs(2, "refused"))[1].late_refusals == 1
    with pytest.raises(QueueFull) as caught:
        refused.read()
    assert (caught.value.retry_seconds, processor.unfinished) == (3, 2)


def test_a_call_that_one_replica_has_begun_is_not_refused_by_another():
    sent, record = [], CallRecord("both")
    processor = OutputProcessor(sent.append, None, 4)
    first = processor.open(ProcessedRequest(URGENT, SamplingParams()), record)
    processor.open(ProcessedRequest(URGENT.accepted(), SamplingParams()), record, earlier_cost=1)
    processor.deliver(outputs(1))
    assert processor.deliver(outputs(0, "refused"))[0] == []
    assert first.error is None and (sent[-1].id, sent[-1].has_deadline) == (0, False)


def test_no_later_engine_or_other_replica_can_refuse_what_one_has_taken():
    sent, journal, other = [], RequestJournal(2), RequestJournal(2)
    other.attach(sent.append)
    journal.attach(sent.append)
    journal.send(URGENT)
    journal.detach()
    journal.attach(sent.append)
    other.adopt(*journal.release_movable())
    assert [spec.has_deadline for spec in sent] == [True, False, False]


def test_a_request_that_kills_engines_is_found_though_it_ranks_behind_another_tenants_flood():
    journal, sent = RequestJournal(2), []
    journal.attach(sent.append)
    for id in range(9):
        journal.send(RequestSpec(id, [id], 2, tenant="killer" if id == 8 else "flood"))
    for _ in range(2):
        journal.detach()
        journal.attach(sent.append)
    for id in 0, 1:  # which are quarantined with it, and do no harm
        journal.receive(EngineOutputs([EngineOutput(id, [5], [], [], 0, "length")], Stats()))
    assert journal.detach().ids == [8]
