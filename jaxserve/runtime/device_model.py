"""One model on the device: its weights, its caches and the programs that run its layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.models.decoder import Cache, Decoder
from jaxserve.models.loader.sources import Name
from jaxserve.models.sharding import shardings
from jaxserve.runtime.compile.programs import Key, Programs
from jaxserve.runtime.step.slots import Slots
from jaxserve.runtime.swap import Places


class DeviceModel:
    """It starts asleep, because a GPU's autotuner needs free memory: all compiling comes before any pool."""

    def __init__(self, model: Decoder, programs: Programs, digests: dict[Name, str]) -> None:
        self.model, self.programs, self.digests = model, programs, digests
        self.list_weights()
        self.compiled = programs.compile()
        self.caches: list[Cache] = []
        self._empty_caches = zeros(programs.caches)
        self.places = [Places(kind, variant, self.compiled) for variant, kind in enumerate(programs.kinds)]

    def list_weights(self) -> None:
        layers, self.stem = self.model.layers, jax.tree.leaves(self.model.stem)
        self._blocks = [
            (block, jax.tree.leaves([layers[layer] for layer in block.layers])) for block in self.programs.blocks
        ]

    def drop_weight_lists(self) -> None:
        """During an update they would keep every old tensor alive."""
        self.stem, self._blocks = [], []

    def sleep(self) -> None:
        for array in jax.tree.leaves(jax.block_until_ready(self.caches)):
            array.delete()
        self.caches = []
        for places in self.places:
            places.clear()

    def wake_up(self) -> None:
        self.caches = self.caches or jax.block_until_ready(self._empty_caches())

    def warm_up_copies(self) -> None:
        for places in self.places:
            places.warm_up(self.caches)

    def copy(self, plan: Plan) -> None:
        for places, copies in zip(self.places, (plan.copies, plan.state_copies), strict=True):
            places.copy(self.caches, copies)

    def forward(self, slots: Slots, packed: np.ndarray, tokens: int) -> Slots:
        """Leaves the batch in `step`, and the last layer's output in `hidden`."""
        caches = self.caches
        slots, self.step, self.hidden = self.compiled[Key("begin", tokens)](self.stem, slots, packed)
        for block, weights in self._blocks:
            run_layers = self.compiled[Key("layers", tokens, block.variant)]
            own, tables = [caches[at] for at in block.caches], [slots.page_tables[at] for at in block.tables]
            own, self.hidden = run_layers(weights, own, self.hidden, self.step, tables)
            for at, cache in zip(block.caches, own, strict=True):
                caches[at] = cache
        return slots

    def settle(self, slots: Slots) -> None:
        """Bring recurrent states up to the cursors, which accepted drafts have moved."""
        if states := self.caches[own := self.programs.kinds.states.caches]:
            self.caches[own] = self.compiled[Key("settle")](states, slots.cursor, self.step)


def zeros(tree: Any) -> Callable[[], Any]:
    def make() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)

    return jax.jit(make, out_shardings=shardings(tree))
