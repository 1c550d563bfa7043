"""`RequestJournal` between callers and a series of real schedulers, and the frames that it sends."""

import io
import random
from collections import defaultdict
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.config.options import Options
from jaxserve.core import wire
from jaxserve.core.messages import Cancel, EngineOutput, EngineOutputs, Failed, Ready, RequestSpec, Sampling, Stats
from jaxserve.core.outputs import Logprob
from jaxserve.core.shapes import Shapes
from jaxserve.engine.loop import Engine
from jaxserve.engine_client.recovery import CANARY, RequestJournal, content_key
from jaxserve.utils.errors import Error
from tests.scheduler.world import Device, run_alone

SHAPES = Shapes(context=64, slots=3, max_num_batched_tokens=8, page_size=4, pages=16)


class Died(Exception):
    pass


class FragileDevice(Device):
    def __init__(self, fatal):
        super().__init__(SHAPES, {})
        self.fatal = fatal  # id: the position that cannot be computed

    def write_row(self, row, slot):
        if row.start <= self.fatal.get(row.spec.id, -1) < row.start + row.count:
            raise Died
        super().write_row(row, slot)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(300))
def test_each_sample_gets_its_own_tokens_once_and_only_a_killer_is_blamed(seed):
    generator, journal, fatal = random.Random(seed), RequestJournal(SHAPES.slots), {}
    specs, outputs, endings = [], defaultdict(list), {}
    options, engine, outside_kills = Options(async_scheduling=seed % 4 > 0), None, 2

    for tick in range(5000):
        if len(specs) < 12 and generator.random() < 0.3:
            prompt = generator.choices(range(3), k=generator.randint(1, 20))
            stop_ids = frozenset(generator.sample(range(7), generator.randint(0, 1)))
            limit, priority = len(prompt) + generator.randint(1, 20), generator.choice([0, 0, 1])
            salt = str(tick) if generator.random() < 0.15 else ""  # so that no innocent looks like a killer
            specs.append(
                spec := RequestSpec(len(specs), prompt, limit, Sampling(seed=tick % 256), stop_ids, priority, salt)
            )
            if salt:
                fatal[spec.id] = generator.randrange(len(prompt) + len(run_alone(spec)) - 1)
            journal.send(spec)
        if (live := [spec.id for spec in specs if spec.id not in endings]) and generator.random() < 0.02:
            endings[id := generator.choice(live)] = "cancelled"
            journal.send(Cancel(id))
        if len(specs) == 12 and not journal.busy:
            break
        if engine is None:
            if generator.random() < 0.5:
                engine = Engine(FragileDevice(fatal), Ready(SHAPES, "cpu", "xla", 1), options)
                journal.attach(engine.handle)
            continue
        try:
            if not fatal and outside_kills and generator.random() < 0.05:  # two can condemn nobody
                outside_kills -= 1
                raise Died
            for output in journal.receive(engine.step()).outputs:
                if output.id == CANARY.id:
                    continue
                assert endings.get(output.id) in (None, "cancelled")
                outputs[output.id] += output.tokens
                if output.ending:
                    endings.setdefault(output.id, "whole")
        except Died:
            engine = None
            if culprit := journal.detach():
                assert culprit.key in [content_key(specs[id]) for id in fatal] and set(culprit.ids) <= fatal.keys()
                endings |= dict.fromkeys(culprit.ids, "blamed")

    assert len(endings) == 12
    for spec in specs:
        alone = run_alone(spec)
        assert outputs[spec.id] == (alone if endings[spec.id] == "whole" else alone[: len(outputs[spec.id])])


@pytest.mark.parametrize("leaves_first", [False, True])
def test_killer_whose_caller_gives_up_and_resends_is_blamed_at_the_third_death(leaves_first):
    """A hang outlasts its caller, and a restart may."""
    journal, sent = RequestJournal(2), []
    for id in 0, 1:
        journal.attach(sent.append)
        journal.send(spec := RequestSpec(id, [1, 2], 9, Sampling(seed=id)))
        steps = [lambda id=id: journal.send(Cancel(id)), journal.detach]
        assert [step() for step in steps[:: 1 if leaves_first else -1]] == [None, None]
    journal.attach(sent.append)
    assert (sent[-1].prompt, journal.detach()) == ([1, 2], (content_key(spec), [], True))


TO_ENGINE = [RequestSpec(1, [2, 3], 9, Sampling(logit_bias={4: 1.0}), frozenset([5]), salt="é"), Cancel(1)]
TO_FRONT = [
    Ready(SHAPES, "cpu", "xla", 1),
    Failed("INTERNAL", "é"),
    EngineOutputs([EngineOutput(1, [2], [Logprob(2, -1.0, [Logprob(3, -2.0)])], [], 0, "stop")], Stats()),
]


def test_stream_that_is_cut_anywhere_gives_its_whole_frames():
    frames = list(map(wire.encode, TO_ENGINE))
    for end in range(len(data := b"".join(frames)) + 1):
        whole = (end >= len(frames[0])) + (end == len(data))
        assert list(wire.read_for_engine(io.BytesIO(data[:end]))) == TO_ENGINE[:whole]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(TO_ENGINE + TO_FRONT),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=4)), min_size=1, max_size=3),
)
def test_damaged_frame_is_a_message_of_the_right_kind_or_our_error(message, edits):
    frame = bytearray(wire.encode(message))
    for offset, removed, inserted in edits:
        frame[offset % len(frame) : offset % len(frame) + removed] = inserted
    with suppress(Error):
        assert all(isinstance(one, RequestSpec | Cancel) for one in wire.read_for_engine(io.BytesIO(frame)))
    with suppress(Error):
        assert isinstance(wire.decode_for_front(bytes(frame[wire.HEADER.size :])), Ready | Failed | EngineOutputs)


def test_absurd_length_or_depth_is_refused_without_waiting_or_crashing():
    with pytest.raises(Error, match="claims"):
        next(wire.read_for_engine(io.BytesIO(b"\xff" * 8)))
    with pytest.raises(Error, match="malformed"):
        wire.decode_for_front(b"\x81\xa1x" + b"\x91" * 100_000)


def test_a_request_that_has_finished_since_is_not_quarantined_when_it_is_sent_again():
    journal, sent, spec = RequestJournal(2), [], RequestSpec(0, [1, 2], 3)
    journal.attach(sent.append)
    for _ in "first loss", "second loss":
        journal.send(spec)
        journal.detach()
        journal.attach(sent.append)
        assert journal.accepting
        journal.receive(EngineOutputs([EngineOutput(0, [5], [], [], 0, "length")], Stats()))
