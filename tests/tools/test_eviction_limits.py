"""The limits that the scheduling benchmark sets beside its figures for conversations."""

import pytest

from jaxserve.tools.bench.settings import LoadSettings
from jaxserve.tools.bench.workload import Item, Turn, Workload
from scripts.bench.eviction_limits import Pause, lost_with_foresight, lost_without_foresight, pauses_of


def test_a_conversation_opens_when_another_ends_and_its_context_grows():
    item = Item(10, 2, None, 0, None, later=(Turn(1, 3, 1), Turn(2, 3, 1)))
    pauses = pauses_of(Workload(LoadSettings(max_concurrency=1), [item, item]))
    assert pauses == [(0, 1, 12), (1, 3, 16), (3, 4, 12), (4, 6, 16)]


def test_foresight_gives_up_the_long_pause_once_for_all_the_short_ones_within_it():
    pauses = [Pause(0, 9, 10), Pause(1, 2, 10), Pause(3, 4, 10)]
    assert [lost_with_foresight(pauses, pool) for pool in (0, 10, 15, 20)] == [30, 10, 5, 0]


def test_without_foresight_the_share_that_does_not_fit_is_lost():
    pauses = [Pause(0, 2, 10), Pause(0, 2, 10)]
    assert [lost_without_foresight(pauses, pool) for pool in (0, 10, 20)] == pytest.approx([20, 10, 0])
