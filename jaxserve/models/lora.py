"""What the adapters of a step add to one matrix's product. `pallas_kernels/lora.py` draws the banks' layouts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxserve.models.context import ModelContext
from jaxserve.models.quantization import Arrays
from jaxserve.models.sharding import RULES, TENSOR, partition, placement
from pallas_kernels import lora, round_up
from pallas_kernels.grouped_matmul.layout import group_of_rows
from pallas_kernels.lora import Bank, BankForm, Factors
from pallas_kernels.matmul import Method, batched_matmul

EXPERTS_WIDTH = 128  # a stacked bank of experts is padded to a multiple of this, which the grouped kernels take
HOPPER_SIZES = 64  # Hopper's grouped kernel takes inputs and outputs in multiples of this


@dataclass(frozen=True)
class BankLayout:
    """Says how the adapters of one matrix lie on the devices. They are split as the matrix is."""

    model_context: ModelContext
    axes: tuple[tuple[str, int], ...]  # the matrix's: any experts, the outputs and the inputs
    form: BankForm  # on one device

    @property
    def bank(self) -> Bank:
        """The descriptions of the bank's arrays."""
        *experts, outputs, inputs = self.axes
        form = self.form
        slots = "slots", form.slots
        ranks = self._describe(slots, dtype=jnp.int32)
        if form.gathered:
            rank = "rank", form.rank
            down = self._describe(*experts, slots, ("parts", form.parts), rank, inputs)
            return Bank(down, self._describe(*experts, slots, rank, outputs), ranks)
        width = "rank", round_up(form.slots * form.columns, EXPERTS_WIDTH if experts else 1)
        return Bank(self._describe(*experts, width, inputs), self._describe(*experts, outputs, width), ranks)

    @property
    def factors(self) -> Factors:
        """The descriptions of one adapter's arrays, as `store` takes them."""
        *experts, outputs, inputs = self.axes
        rank = "rank", self.form.rank
        down = self._describe(*experts, ("parts", self.form.parts), rank, inputs)
        return Factors(down, self._describe(*experts, rank, outputs), self._describe(dtype=jnp.int32))

    @property
    def split(self) -> Bank:
        """How a `shard_map` takes the bank."""
        return Bank(*(array.sharding.spec for array in self.bank))

    def store(self, bank: Bank, slot: Array, factors: Factors) -> Bank:
        splits = self.split, partition(), Factors(*(array.sharding.spec for array in self.factors))
        stored: Bank = self.on_each_device(partial(lora.store, form=self.form), splits, self.split)(bank, slot, factors)
        return stored

    def on_each_device(self, function: Callable[..., Any], takes: Any, gives: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.model_context.mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def _describe(self, *axes: tuple[str, int], dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
        sharding = placement(self.model_context.mesh, *(name for name, _ in axes))
        shape = tuple(size for _, size in axes)
        return jax.ShapeDtypeStruct(shape, dtype or self.model_context.dtype, sharding=sharding)


def lay_out_bank(model_context: ModelContext, axes: tuple[tuple[str, int], ...], parts: np.ndarray) -> BankLayout:
    """Returns a matrix's layout. `parts` has the part of each output, and every device's share of those is alike."""
    assert model_context.lora
    (local,) = placement(model_context.mesh, axes[-2][0]).shard_shape(parts.shape)
    tile = np.gcd.reduce([*np.flatnonzero(np.diff(parts[:local])) + 1, local])
    rank = lora.padded_rank(model_context.lora.rank)
    tiles = tuple(parts[:local:tile].tolist())
    form = BankForm(model_context.lora.slots, rank, tiles, model_context.kernels.gathers_adapters)
    return BankLayout(model_context, axes, form)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lora:
    """A matrix's adapters in one step. Only a traced copy of a module has one."""

    bank: Bank
    slots: Array  # the adapter slot of each of the step's tokens, and of any that pad it
    layout: BankLayout = field(metadata={"static": True})

    def product(self, x: Array, dtype: DTypeLike, tokens: Array | None = None) -> Array:
        """Takes `[rows, inputs]` to `[rows, outputs]`. The rows are the step's first tokens, or else these `tokens`."""
        layout = self.layout
        model_context = layout.model_context
        (outputs, _), (inputs, _) = layout.axes
        rows = "tokens" if len(x) % model_context.cp_size else model_context.token_axis(len(x))
        is_split = model_context.kernels.platform == "gpu" and not model_context.invariant
        method = Method(model_context.kernels.on_cpu, invariant=not is_split)  # an invariant matmul is never split

        def on_one_device(x: Array, bank: Bank, slots: Array) -> Array:
            if layout.form.gathered:
                y = lora.through_gathered(x, bank, slots, layout.form).astype(dtype)
            else:
                y = lora.through_stacked(x, bank, slots, layout.form, dtype, method)
            # The sum comes last, where XLA can join it to that of the matrix's own product.
            return lax.psum(y, TENSOR) if RULES[inputs] == TENSOR else y

        splits = partition(rows, inputs), layout.split, partition(rows)
        slots = self.slots[: len(x)] if tokens is None else self.slots[tokens]
        y: Array = layout.on_each_device(on_one_device, splits, partition(rows, outputs))(x, self.bank, slots)
        return y

    def for_tokens(self, count: int) -> "Lora":
        return replace(self, slots=self.slots[:count])

    def split(self, by_token: Any) -> "Lora":
        """Returns how a `shard_map` takes this, given how it takes the tokens."""
        return replace(self, bank=self.layout.split, slots=by_token)

    def by_expert(self, x: Array, tokens: Array, offsets: Array, grouped: Callable[[Array, Arrays], Array]) -> Array:
        """On one device, multiplies rows that are sorted by expert. `grouped` does so with a matrix for each."""
        form = self.layout.form
        rows = jnp.arange(len(x))
        slots = jnp.where(rows < offsets[-1], self.slots.take(tokens, mode="clip"), lora.NO_SLOT)
        unit = HOPPER_SIZES if self.layout.model_context.kernels.grouped_matmul.startswith("gpu") else 1

        def multiply(x: Array, weight: Array) -> Array:
            """Only 4-bit experts bring other sizes to Hopper's kernel. Their banks are then copied at every step."""
            outputs, inputs = ((0, -size % unit) for size in weight.shape[1:])
            padded = jnp.pad(weight, ((0, 0), outputs, inputs))
            return grouped(jnp.pad(x, ((0, 0), inputs)), Arrays(padded))[:, : weight.shape[1]]

        if not form.gathered:
            return multiply(lora.own_columns(multiply(x, self.bank.down), slots, form), self.bank.up)
        experts = group_of_rows(offsets, len(x))
        return lora.through_gathered(x, self.bank, slots, form, experts).astype(x.dtype)

    def rows(self, ids: Array) -> Array:
        """Takes `[tokens]` to `[tokens, inputs]`, in a matrix whose rows are looked up."""
        down, up = lora.as_stacked(self.bank, self.layout.form)
        return self._einsum("tw,wi->ti", self._own(up.take(ids, axis=1, mode="clip").T), down)

    def by_head(self, x: Array, *, transposed: bool) -> Array:
        """Multiplies each head of `[tokens, heads, inputs]` by its own outputs' rows, or by their transpose."""
        down, up = lora.as_stacked(self.bank, self.layout.form)
        up = up.reshape(len(up), x.shape[1], -1)
        if transposed:
            return self._einsum("thw,wi->thi", self._own(self._einsum("tho,who->thw", x, up)), down)
        return self._einsum("thw,who->tho", self._own(self._einsum("thi,wi->thw", x, down)), up)

    def _own(self, low: Array) -> Array:
        """Zeroes `[tokens, ..., width]` outside each token's own adapter."""
        return lora.own_columns(low, self.slots[: len(low)], self.layout.form)

    def _einsum(self, subscripts: str, x: Array, factor: Array) -> Array:
        return batched_matmul(subscripts, x, factor, self.layout.model_context.unquantized.form)
