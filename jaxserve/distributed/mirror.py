"""Every host must run the same programs in the same order. Only the leader decides which; the followers repeat them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from jaxserve.core import wire
from jaxserve.core.messages import AdapterChange, AdapterMatrix, DropAdapter, RequestSpec, Weights
from jaxserve.core.plan import Executor, Plan, Result, SwapBuffer, WeightManager
from jaxserve.utils.errors import Error

_NO_SPEC = RequestSpec(0, [], 0)


class Runner(Executor, WeightManager, Protocol):
    """The calls on a runner that a leader has its followers repeat."""


class Forward(Struct, tag=True):
    """Carries a plan without its rows' specs. Each has a whole prompt, which a follower knows from the `Bind`."""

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


type Order = Forward | Sample | Copy | Read | Write | Prepare | Load | AdapterChange


class Leader:
    """Stands in for the runner. Each call goes to the followers first, since it may wait for theirs."""

    def __init__(self, runner: Runner, send: Callable[[bytes], None]) -> None:
        self._runner = runner
        self._send = send
        self._encoder = msgpack.Encoder(enc_hook=lambda scored: (scored.start, scored.stop))
        self.sleep = runner.sleep
        self.wake_up = runner.wake_up
        self.identity = runner.identity

    def _order(self, order: Order) -> None:
        self._send(wire.frame(self._encoder.encode(order)))

    @property
    def compilations_after_warmup(self) -> int:
        return self._runner.compilations_after_warmup

    def forward(self, plan: Plan) -> Any:
        self._order(Forward(replace(plan, rows=[replace(row, spec=_NO_SPEC) for row in plan.rows])))
        return self._runner.forward(plan)

    def sample(self, plan: Plan, activations: Any, masks: Any = None) -> Callable[[], list[Result]]:
        self._order(Sample(b"", ()) if masks is None else Sample(masks.tobytes(), masks.shape))
        return self._runner.sample(plan, activations, masks)

    def copy(self, plan: Plan) -> None:
        self._order(Copy(plan))
        self._runner.copy(plan)

    def read(self, buffer: SwapBuffer) -> bytes:
        self._order(Read(buffer))
        return self._runner.read(buffer)

    def write(self, buffer: SwapBuffer, data: bytes) -> bool:
        self._order(Write(buffer, data))
        return self._runner.write(buffer, data)

    def change_adapters(self, change: AdapterChange) -> None:
        self._order(change)
        self._runner.change_adapters(change)

    def prepare_update(self, new: Weights | Mapping[str, Any]) -> Callable[[], None]:
        assert isinstance(new, Weights)
        self._order(Prepare(new))
        load = self._runner.prepare_update(new)

        def load_everywhere() -> None:
            self._order(Load())
            load()

        return load_everywhere


def follow(runner: Runner, bodies: Iterable[bytes]) -> None:
    """Repeats the leader's calls. Only the leader waits for results, which keeps a follower within two steps of it."""
    decoder = msgpack.Decoder(Order, dec_hook=lambda _, ends: range(*ends))
    specs: dict[int, RequestSpec] = {}  # by slot
    for body in bodies:
        match decoder.decode(body):
            case Forward(bare):
                specs |= {bind.slot: bind.spec for bind in bare.binds}
                plan = replace(bare, rows=[replace(row, spec=specs[row.slot]) for row in bare.rows])
                activations = runner.forward(plan)
            case Sample(masks, shape):
                runner.sample(plan, activations, np.frombuffer(masks, np.int32).reshape(shape) if shape else None)
            case Copy(copies):
                runner.copy(copies)
            case Read(buffer):
                runner.read(buffer)
            case Write(buffer, data):
                runner.write(buffer, data)
            case AdapterMatrix() | DropAdapter() as change:
                runner.change_adapters(change)
            case Prepare(weights):
                with suppress(Error):  # the leader learns of it, and refuses
                    load = runner.prepare_update(weights)
            case Load():
                load()
