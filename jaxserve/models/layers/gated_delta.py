"""The gated delta net: a layer that keeps a state of fixed size for each slot, in place of KV for each token."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxserve.config.model import LayerKind
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import AttentionMetadata, Linear, OutputLinear, Weight
from jaxserve.models.sharding import TENSOR, interleave, partition
from pallas_kernels.add_norm.reference import inverse_rms
from pallas_kernels.gated_delta import Drafts, fold_drafts, gated_delta
from pallas_kernels.gated_delta.layout import DeltaInputs


class PendingState(NamedTuple):
    """Holds what a slot's last drafts would add to its state."""

    inputs: Any  # [slots, taps - 1 + drafts, channels]: the convolution's tail, and then the drafts' inputs
    keys: Any  # [slots, drafts, ...], as are the rest
    values: Any
    log_decay: Any
    beta: Any


class State(NamedTuple):
    """Holds each slot's recurrent state as of its cursor. A row at position 0 ignores it."""

    tail: Any  # [slots, taps - 1, channels]: the convolution's last inputs
    memory: Any  # [slots, heads, key_dim, value_dim], in float32
    pending_state: Any  # None without speculation


STATE_SPLIT = State(
    partition("slots", "taps", "heads"), partition("slots", "heads"), partition("slots", "drafts", "heads")
)


def accept_drafts(state: State, slot: Array, accepted: Array, model_context: ModelContext) -> State:
    """Commits the first `accepted` of each row's pending drafts to its state."""

    def on_one_device(state: State, slot: Array, accepted: Array) -> State:
        inputs, keys, values, log_decay, beta = state.pending_state
        tails = inputs[slot[:, None], accepted[:, None] + jnp.arange(state.tail.shape[1])]
        fold = partial(fold_drafts, backend=model_context.kernels.gated_delta, invariant=model_context.invariant)
        memory = fold(keys, values, log_decay, beta, state.memory, slot, accepted)
        return State(_store(state.tail, slot, accepted > 0, tails), memory, state.pending_state)

    specs = STATE_SPLIT, partition(), partition()
    sharded = jax.shard_map(
        on_one_device, mesh=model_context.mesh, in_specs=specs, out_specs=STATE_SPLIT, check_vma=False
    )
    return sharded(state, slot, accepted)


class LowRank(nnx.Module):
    """Makes a gate for each channel of each head, by way of a single head's width."""

    def __init__(self, model_context: ModelContext, heads: int, head_dim: int) -> None:
        self.down = Linear(model_context, {"hidden": model_context.spec.hidden_size}, {"head_dim": head_dim})
        self.up = Linear(model_context, {"head_dim": head_dim}, {"heads": heads * head_dim})

    def __call__(self, x: Array) -> Array:
        return self.up(self.down(x), jnp.float32)


class DeltaNet(nnx.Module):
    """The recurrent sublayer. In each fused weight, a device's share of every part lies together.

    Qwen's has its output gates in `inputs`, and its rates of forgetting in `rates`. Kimi's has a `LowRank` for each.
    """

    QUANTIZABLE = "attention.inputs", "attention.output"

    def __init__(self, model_context: ModelContext, kind: LayerKind) -> None:
        delta = model_context.spec.delta
        assert delta
        self.model_context = model_context
        self.sizes = delta
        hidden = {"hidden": model_context.spec.hidden_size}
        channels = sum(delta.widths)
        values = delta.widths[2]
        inputs, output = (model_context.method(kind, path) for path in self.QUANTIZABLE)
        self.inputs = Linear(model_context, hidden, {"heads": sum(self._parts["inputs"])}, inputs)
        self.rates = Linear(model_context, hidden, {"heads": sum(self._parts["rates"])})
        self.forgetting = LowRank(model_context, delta.heads, delta.key_dim) if delta.by_channel else None
        self.output_gate = LowRank(model_context, delta.heads, delta.value_dim) if delta.by_channel else None
        self.convolution = Weight(model_context, heads=channels, one=1, taps=delta.taps)
        self.log_rate = Weight(model_context, jnp.float32, heads=delta.heads)
        decays = delta.widths[0] if delta.by_channel else delta.heads
        self.rate_offset = Weight(model_context, jnp.float32, heads=decays)
        self.gain = Weight(model_context, jnp.float32, head_dim=delta.value_dim)
        self.output = OutputLinear(model_context, {"heads": values}, output)

    @staticmethod
    def describe_cache(model_context: ModelContext, kind: LayerKind, slots: int, page_size: int) -> State:
        """Returns the shapes of the state of so many slots."""
        delta = model_context.spec.delta
        assert delta
        by_slot = partial(model_context.describe, slots=slots)
        by_draft = partial(by_slot, drafts=model_context.drafts)
        pending_state = PendingState(
            by_draft(drafts=delta.taps - 1 + model_context.drafts, heads=sum(delta.widths)),
            by_draft(heads=delta.key_heads, key_dim=delta.key_dim),
            by_draft(heads=delta.heads, head_dim=delta.value_dim),
            by_draft(jnp.float32, heads=delta.heads, **({"key_dim": delta.key_dim} if delta.by_channel else {})),
            by_draft(jnp.float32, heads=delta.heads),
        )
        return State(
            by_slot(taps=delta.taps - 1, heads=sum(delta.widths)),
            by_slot(jnp.float32, heads=delta.heads, key_dim=delta.key_dim, head_dim=delta.value_dim),
            pending_state if model_context.drafts else None,
        )

    @property
    def _parts(self) -> dict[str, tuple[int, ...]]:
        """The sizes of each fused weight's parts: Q, K, V and output gates, and the rates of writing and forgetting."""
        widths = self.sizes.widths
        if self.sizes.by_channel:
            return {"inputs": widths, "convolution": widths, "rates": (self.sizes.heads,)}
        return {"inputs": (*widths, widths[2]), "convolution": widths, "rates": (self.sizes.heads,) * 2}

    def row_orders(self) -> dict[str, np.ndarray]:
        return {child: interleave(sizes, self.model_context.mesh) for child, sizes in self._parts.items()}

    def __call__(self, x: Array, state: State, metadata: AttentionMetadata) -> tuple[Array, State]:
        """Takes `[tokens, hidden]`. Returns the output, and the state after each row's certain tokens."""
        by_head = partition("tokens", "heads")
        whole = partition()
        spread = partial(self.model_context.spread, axis="heads")  # the rule itself runs whole on every rank
        weights = [values.weight[...] for values in (self.convolution, self.log_rate, self.rate_offset)]
        gates = [spread(gate(x)) for gate in (self.forgetting, self.output_gate) if gate is not None]
        projected = spread(self.inputs(x)), spread(self.rates(x, jnp.float32)), gates
        output, state = jax.shard_map(
            self._on_one_device,
            mesh=self.model_context.mesh,
            in_specs=(by_head, partition("heads"), whole, STATE_SPLIT, whole),
            out_specs=(by_head, STATE_SPLIT),
            check_vma=False,
        )(projected, weights, self.gain.weight[...], state, metadata)
        return self.output.parts(spread(output)), state

    def _on_one_device(
        self,
        projected: tuple[Array, Array, list[Array]],
        weights: list[Array],
        gain: Array,
        state: State,
        metadata: AttentionMetadata,
    ) -> tuple[Array, State]:
        sizes = self.sizes
        inputs, rates, gates = projected
        taps, log_rate, rate_offset = weights
        edges = np.cumsum(sizes.widths) // self.model_context.mesh.shape[TENSOR]
        mixed, recent = _convolve(inputs[:, : edges[2]], taps[:, 0], state.tail, metadata, self.model_context.drafts)
        queries, keys, values = jnp.split(jax.nn.silu(mixed), edges[:2], axis=-1)
        queries, keys = (_unit(part.reshape(len(part), -1, sizes.key_dim)) for part in (queries, keys))
        queries = queries * sizes.key_dim**-0.5
        values = values.reshape(len(values), -1, sizes.value_dim)
        queries, keys, values = (part.astype(inputs.dtype) for part in (queries, keys, values))

        if sizes.by_channel:
            writing, forgetting = rates, gates[0]
            gate = jax.nn.sigmoid(gates[1])
        else:
            writing, forgetting = jnp.split(rates, 2, axis=-1)
            gate = jax.nn.silu(inputs[:, edges[2] :].astype(jnp.float32))
        real = metadata.real[:, None]
        beta = jnp.where(real, jax.nn.sigmoid(writing), 0)
        step = jnp.where(real, jax.nn.softplus(forgetting + rate_offset), 0)
        rate = jnp.exp(log_rate)
        log_decay = -rate[:, None] * step.reshape(keys.shape) if sizes.by_channel else -rate * step
        output, state = self._apply_rule(DeltaInputs(queries, keys, values, log_decay, beta), recent, state, metadata)

        output = output.astype(jnp.float32)
        output = (output * inverse_rms(output, self.model_context.spec.norm_epsilon) * gain).reshape(len(inputs), -1)
        return (output * gate).astype(inputs.dtype), state

    def _apply_rule(
        self, batch: DeltaInputs, recent: Array, state: State, metadata: AttentionMetadata
    ) -> tuple[Array, State]:
        """Commits the certain tokens to the state, and leaves the drafts pending. `recent` is from `_convolve`."""
        rows = metadata.rows
        most = self.model_context.drafts
        drafts = Drafts(metadata.advance, metadata.drafts, most) if most else None
        rule = partial(
            gated_delta, backend=self.model_context.kernels.gated_delta, invariant=self.model_context.invariant
        )
        output, memory = rule(*batch, state.memory, rows, drafts)
        tail = _store(state.tail, rows.slot, rows.count > 0, recent[:, : state.tail.shape[1]])
        if not most:
            return output, State(tail, memory, None)
        drafted = (rows.first + metadata.advance)[:, None] + jnp.arange(most)
        new = PendingState(recent, *(array[drafted] for array in batch[1:]))
        pending_state = jax.tree.map(
            lambda old, own: _store(old, rows.slot, metadata.drafts > 0, own), state.pending_state, new
        )
        return output, State(tail, memory, pending_state)


def _store(by_slot: Array, slot: Array, chosen: Array, by_row: Array) -> Array:
    """Writes the `chosen` rows to their slots.

    Each other row names a different slot past the end, since a GPU needs atomic writes unless it is promised that.
    """
    slot = jnp.where(chosen, slot, len(by_slot) + jnp.arange(len(slot)))
    return by_slot.at[slot].set(by_row, mode="drop", unique_indices=True)


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-6)


def _convolve(x: Array, taps: Array, tails: Array, metadata: AttentionMetadata, drafts: int) -> tuple[Array, Array]:
    """Convolves each channel of `[tokens, channels]` with its own `taps`, looking back into the row's tail.

    Also returns `[rows, taps - 1 + drafts, channels]`: each row's new tail, and the inputs that follow it.
    """
    rows = metadata.rows
    length = tails.shape[1]
    old = jnp.where((rows.position > 0)[:, None, None], tails[rows.slot], 0)
    inputs = jnp.concatenate([x, old.reshape(-1, x.shape[1])])
    first = rows.first

    def at(row: Array, index: Array) -> Array:
        """Returns a row's input. A negative index is in its tail."""
        return inputs[jnp.where(index >= 0, first[row] + index, len(x) + (row + 1) * length + index)]

    row, index, _ = metadata.locate()
    mixed = sum(at(row, index - length + tap).astype(jnp.float32) * taps[:, tap] for tap in range(length + 1))
    recent = at(jnp.arange(len(first))[:, None], metadata.advance[:, None] + jnp.arange(-length, drafts))
    return jnp.asarray(mixed), recent
