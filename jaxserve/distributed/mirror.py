"""Every host must run the same programs in the same order. Only the leader decides which; the followers repeat them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from jaxserve.core import wire
from jaxserve.core.messages import RequestSpec, Weights
from jaxserve.core.plan import Executor, Plan, Result, Row, SwapBuffer, WeightManager
from jaxserve.utils.errors import Error

_NO_SPEC = RequestSpec(0, [], 0)


class Runner(Executor, WeightManager, Protocol):
    pass


class Forward(Struct, tag=True):
    """A row's spec stays behind. It has the whole prompt, and the follower knows it from the slot's `Bind`."""

    plan: Plan


class Sample(Struct, tag=True):
    masks: bytes
    shape: tuple[int, ...]


class Copy(Struct, tag=True):
    plan: Plan


class Read(Struct, tag=True):
    buffer: SwapBuffer


class Write(Struct, tag=True):
    buffer: SwapBuffer
    data: bytes


class Prepare(Struct, tag=True):
    weights: Weights


class Load(Struct, tag=True):
    pass


type Order = Forward | Sample | Copy | Read | Write | Prepare | Load


class Leader:
    """Stands for the runner. Each call goes to the followers first, since it may wait for theirs."""

    def __init__(self, runner: Runner, send: Callable[[bytes], None]) -> None:
        self._runner, self._send = runner, send
        self._encoder = msgpack.Encoder(enc_hook=lambda scored: (scored.start, scored.stop))
        self.sleep, self.wake_up, self.identity = runner.sleep, runner.wake_up, runner.identity

    def _order(self, order: Order) -> None:
        self._send(wire.frame(self._encoder.encode(order)))

    @property
    def compilations_after_warmup(self) -> int:
        return self._runner.compilations_after_warmup

    def forward(self, plan: Plan) -> None:
        self._order(Forward(replace(plan, rows=[replace(row, spec=_NO_SPEC) for row in plan.rows])))
        self._runner.forward(plan)

    def sample(self, plan: Plan, masks: Any = None) -> Callable[[], list[Result]]:
        self._order(Sample(b"", ()) if masks is None else Sample(masks.tobytes(), masks.shape))
        return self._runner.sample(plan, masks)

    def copy(self, plan: Plan) -> None:
        self._order(Copy(plan))
        self._runner.copy(plan)

    def read(self, buffer: SwapBuffer) -> bytes:
        self._order(Read(buffer))
        return self._runner.read(buffer)

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        self._order(Write(buffer, data))
        return self._runner.write(buffer, data)

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        assert isinstance(new, Weights)
        self._order(Prepare(new))
        load = self._runner.prepare_update(new)

        def load_everywhere() -> None:
            self._order(Load())
            load()

        return load_everywhere


def follow(runner: Runner, bodies: Iterable[bytes]) -> None:
    """Nothing here waits for a result. The leader does, and so a follower is never more than two steps ahead."""
    decoder = msgpack.Decoder(Order, dec_hook=lambda _, ends: range(*ends))
    specs: dict[int, RequestSpec] = {}  # by slot
    plan = Plan()
    for body in bodies:
        match decoder.decode(body):
            case Forward(bare):
                specs |= {bind.slot: bind.spec for bind in bare.binds}
                rows: list[Row] = [replace(row, spec=specs[row.slot]) for row in bare.rows]
                runner.forward(plan := replace(bare, rows=rows))
            case Sample(masks, shape):
                runner.sample(plan, np.frombuffer(masks, np.int32).reshape(shape) if shape else None)
            case Copy(copies):
                runner.copy(copies)
            case Read(buffer):
                runner.read(buffer)
            case Write(buffer, data):
                runner.write(buffer, data)
            case Prepare(weights):
                with suppress(Error):  # the leader learns of it, and refuses
                    load = runner.prepare_update(weights)
            case Load():
                load()
