from jaxserve.core import limits
from jaxserve.core.messages import Cancel, Event, Report, RequestSpec, Stats
from jaxserve.core.params import SamplingParams
from jaxserve.front.calls import Calls
from jaxserve.front.intake import Job


def test_many_stalled_readers_together_hold_a_bounded_backlog_and_a_live_one_loses_nothing():
    sent, read = [], []
    calls = Calls(sent.append, None, 32, most_unread=100)
    live, *stalled = (calls.open(Job(RequestSpec(0, [1], 200), SamplingParams())) for _ in range(21))
    for token in range(90):  # which is under each one's own limit
        calls.deliver(Report([Event(id, [token], [], [], 0, None) for id in range(21)], Stats()))
        read += live.read().token_ids
        assert sum(len(call.unread.get(0, ())) for call in stalled) <= 100 * limits.FULL_BACKLOGS + 21
    assert read == list(range(90)) and not live.error
    shed = [id for id, call in enumerate(stalled, 1) if call.error and call.error.code == "RESOURCE_EXHAUSTED"]
    assert len(shed) == 16 and sorted(command.id for command in sent if isinstance(command, Cancel)) == shed
