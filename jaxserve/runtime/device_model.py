"""One model on the device: its weights, its caches and the programs that run its layers."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.models.decoder import Cache, Decoder
from jaxserve.models.draft_head import Head
from jaxserve.models.loader.load import Target
from jaxserve.models.loader.sources import Name, Source
from jaxserve.models.loader.update import load_update
from jaxserve.runtime.adapter_store import BASE, Selection
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.host_copies import host_copier
from jaxserve.runtime.step.caches import zeros
from jaxserve.runtime.step.forward import Activations, DeviceBatch
from jaxserve.runtime.step.slots import Slots
from jaxserve.runtime.swap import SwapStore


class Tapped(NamedTuple):
    """What a draft head needs of a forward pass, besides its activations."""

    tokens: int  # the bucket that ran
    features: list[jax.Array]  # `[tokens, hidden]` for each of the model's taps


class DeviceModel:
    """Has no caches until `wake_up`, because a GPU's autotuner needs free memory while the programs compile."""

    def __init__(self, model: Decoder | Head, programs: Programs, digests: dict[Name, str]) -> None:
        self.model = model
        self.programs = programs
        self.digests = digests
        self._list_weights()
        programs.compile()
        self.caches: list[Cache] = []
        self.tapped = Tapped(0, [])  # of the last forward pass
        offered = [block.layers[0] + tap for block in programs.blocks for tap in block.taps]
        self._taps = [offered.index(tap) for tap in programs.model_context.taps]  # among all that the blocks return
        self.start_host_copies = host_copier(programs.model_context.device.platform)
        self._empty_caches = zeros(programs.caches)
        self.swap_stores = list(map(SwapStore, programs.kinds, programs.exports, programs.imports))

    def _list_weights(self) -> None:
        """Flattens the weights into the lists that the programs take."""
        self.stem = jax.tree.leaves(self.model.stem)
        layers = self.model.layers
        self._blocks = [(one, jax.tree.leaves([layers[layer] for layer in one.layers])) for one in self.programs.blocks]

    @property
    def weights(self) -> list[jax.Array]:
        """The whole model's weights, flattened. The names of a module's children decide the order."""
        return [*(array for _, arrays in self._blocks for array in arrays), *self.stem]

    def update(self, targets: Sequence[Target], source: Source) -> None:
        self.stem, self._blocks = [], []  # or they would keep every old tensor alive meanwhile
        self.digests |= load_update(targets, source)
        self._list_weights()

    def sleep(self) -> None:
        for array in jax.tree.leaves(jax.block_until_ready(self.caches)):
            array.delete()
        self.caches = []
        for store in self.swap_stores:
            store.clear()

    def wake_up(self) -> None:
        self.caches = self.caches or jax.block_until_ready(self._empty_caches())

    def copy(self, plan: Plan) -> None:
        for store, copies in zip(self.swap_stores, (plan.copies, plan.state_copies), strict=True):
            store.copy(self.caches, copies)

    def forward(
        self, slots: Slots, packed: np.ndarray, tokens: int, adapters: Selection = BASE
    ) -> tuple[Slots, Activations]:
        """Runs a packed batch through every layer, with the programs of the bucket `tokens`."""
        programs = self.programs
        begin = programs.taking(programs.begin, adapters.embedding).compiled[tokens]
        slots, batch, hidden, embeddings = begin([*self.stem, *adapters.embedding], slots, packed)
        streams: list[jax.Array] = []
        by_block = adapters.blocks or [()] * len(self._blocks)
        for (block, weights), banks, own_embeddings in zip(self._blocks, by_block, embeddings, strict=True):
            caches = [self.caches[index] for index in block.caches]
            tables = [slots.page_tables[index] for index in block.tables]
            run_layers = programs.taking(programs.layers[block.variant], banks).compiled[tokens]
            caches, hidden, tapped = run_layers([*weights, *banks], caches, hidden, batch, tables, own_embeddings)
            for index, cache in zip(block.caches, caches, strict=True):
                self.caches[index] = cache
            streams += tapped
        features = [streams[index] for index in self._taps]
        # Batch invariance may have given the bucket a larger one's programs.
        self.tapped = Tapped(len(features[0]) if features else tokens, features)
        return slots, Activations(hidden, batch)

    def commit_states(self, slots: Slots, batch: DeviceBatch) -> None:
        """Brings any recurrent states up to the cursors, which accepted drafts have moved."""
        states = self.programs.kinds.states.caches
        for commit in self.programs.commit_states.compiled.values():  # there is one, or none
            self.caches[states] = commit(self.caches[states], slots.cursor, batch)
