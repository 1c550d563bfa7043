"""Keeps an engine's adapters on the host, and pages them into the banks on the devices as requests are bound."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxserve.config.matrices import HEAD, MatrixName
from jaxserve.core.messages import AdapterChange, AdapterMatrix, DropAdapter
from jaxserve.core.plan import Bind, Row
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.step.adapters import Site
from jaxserve.runtime.step.caches import zeros
from pallas_kernels.lora import NO_SLOT, Bank, Factors

PROBE = "probe"  # stands for the digest of `add_probe`'s adapter


class Selection(NamedTuple):
    """What each of a step's programs takes after its weights. Where that is nothing, the base's program runs."""

    embedding: Sequence[Array] = ()
    blocks: Sequence[Sequence[Array]] = ()
    head: Sequence[Array] = ()


BASE = Selection()


class _Resident(NamedTuple):
    digest: str = ""
    changes_embedding: bool = False
    changes_head: bool = False


class AdapterStore:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._sites = {site.name: site for group in programs.bank_groups for site in group.sites}
        self._host: dict[str, dict[MatrixName, Factors]] = {}  # by digest; at their own ranks
        self._residents = [_Resident()] * programs.shapes.adapter_slots
        self._slot_of = [NO_SLOT] * programs.shapes.slots  # the adapter slot of each request's slot
        self._constants: dict[tuple[jax.ShapeDtypeStruct, int], Array] = {}
        self._banks: list[list[Bank]] = []
        if self._sites:
            self._banks = zeros([[site.layout.bank for site in group.sites] for group in programs.bank_groups])()
            self._page_in(0, {})

    def change(self, message: AdapterChange) -> None:
        if isinstance(message, DropAdapter):
            del self._host[message.adapter]
        else:
            self._host.setdefault(message.adapter, {})[message.name] = _factors(message, self._sites[message.name])

    def add_probe(self) -> None:
        """Adds an adapter of random weights on every matrix, of the full rank."""
        generator = np.random.default_rng(0)

        def noise(like: Any) -> np.ndarray:
            return np.resize((generator.standard_normal(4099) / like.shape[-1] ** 0.5).astype(like.dtype), like.shape)

        self._host[PROBE] = {
            name: Factors(noise(site.layout.factors.down), noise(site.layout.factors.up), site.layout.form.rank)
            for name, site in self._sites.items()
        }

    def bind(self, binds: Sequence[Bind]) -> None:
        for bind in binds:
            slot = self._slot_of[bind.slot] = NO_SLOT if bind.adapter_slot is None else bind.adapter_slot
            if slot != NO_SLOT and self._residents[slot].digest != bind.spec.adapter:
                matrices = self._host[bind.spec.adapter]
                ends = {name.module for name in matrices if name.layer is None}
                self._page_in(slot, matrices)
                self._residents[slot] = _Resident(bind.spec.adapter, bool(ends - {HEAD}), HEAD in ends)

    def select(self, rows: Sequence[Row], *, always: bool = False) -> Selection:
        """Returns the selection for a step. With `always`, every program that can take adapters does."""
        if not self._sites:
            return BASE
        always |= self._programs.model_context.invariant  # or a request's bits would depend on its neighbours' adapters
        by_row = [self._slot_of[row.slot] for row in rows]
        used = [self._residents[slot] for slot in set(by_row) - {NO_SLOT}]
        if not (used or always):
            return BASE
        described = self._programs.adapter_slots
        by_token = np.full(described.shape, NO_SLOT, np.int32)
        sizes = [row.size for row in rows]
        by_token[: sum(sizes)] = np.repeat(by_row, sizes)
        slots = _put(by_token, described)
        stem, *blocks = (
            [*(array for bank in banks for array in bank), slots] if banks else [] for banks in self._banks
        )
        embeds = always or any(resident.changes_embedding for resident in used)
        scores = always or any(resident.changes_head for resident in used)
        return Selection(stem if embeds else (), blocks, stem if scores else ())

    def _page_in(self, slot: int, matrices: dict[MatrixName, Factors]) -> None:
        """Queues the copies behind the device's other work, so a step in flight still has what the slot held."""
        for number, group in enumerate(self._programs.bank_groups):
            if group.sites:
                factors = [self._upload(matrices.get(site.name), site.layout.factors) for site in group.sites]
                self._banks[number] = group.store.compiled[1](self._banks[number], np.int32(slot), factors)

    def _upload(self, own: Factors | None, described: Factors) -> Factors:
        if own is None:
            return Factors(*(self._constant(like, 0) for like in described))
        down, up = (_with_rank(values, described.up.shape[-2]) for values in (own.down, own.up))
        return Factors(_put(down, described.down), _put(up, described.up), self._constant(described.rank, own.rank))

    def _constant(self, like: jax.ShapeDtypeStruct, value: int) -> Array:
        if (like, value) not in self._constants:
            self._constants[like, value] = _put(np.full(like.shape, value, like.dtype), like)
        return self._constants[like, value]


def _factors(matrix: AdapterMatrix, site: Site) -> Factors:
    """Returns the factors with their scales multiplied in, in the model's type and the matrix's order of outputs."""
    described = site.layout.factors
    *by_part, _, inputs = described.down.shape
    down = np.frombuffer(matrix.down, matrix.dtype).reshape(*by_part, matrix.rank, inputs)
    down = down.astype(np.float32) * np.array(matrix.scales, np.float32).reshape(*by_part, 1, 1)
    up = np.frombuffer(matrix.up, matrix.dtype).reshape(*by_part[:-1], matrix.rank, -1).take(site.row_order, axis=-1)
    return Factors(down.astype(described.down.dtype), up.astype(described.up.dtype, copy=False), matrix.rank)


def _with_rank(values: np.ndarray, rank: int) -> np.ndarray:
    if values.shape[-2] == rank:
        return values
    padded = np.zeros((*values.shape[:-2], rank, values.shape[-1]), values.dtype)
    padded[..., : values.shape[-2], :] = values
    return padded


def _put(values: np.ndarray, like: Any) -> Array:
    """Copies the shards of this host's own devices, without talking to any other host."""
    return jax.make_array_from_callback(values.shape, like.sharding, values.__getitem__)
