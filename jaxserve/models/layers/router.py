"""The router of a mixture of experts, which chooses each token's experts and weighs them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxserve.config.model import Experts, Routing
from jaxserve.models.context import ModelContext
from jaxserve.models.layers.basic import Linear, Weight


class Router(Linear):
    """Scores the experts in float32 in any model, since rounding the scores would change which are chosen."""

    def __init__(self, model_context: ModelContext, experts: Experts) -> None:
        outputs = {"experts": experts.count}
        super().__init__(model_context, {"hidden": model_context.spec.hidden_size}, outputs, bias=experts.bias)
        self.experts = experts
        self.choice_bias = Weight(model_context, jnp.float32, **outputs) if experts.routing.choice_bias else None
        self.expert_scales = Weight(model_context, jnp.float32, **outputs) if experts.routing.expert_scales else None

    def choose(self, x: Array) -> tuple[Array, Array]:
        """Takes `[tokens, hidden]` to the weights and the numbers of each token's experts, both `[tokens, active]`."""
        choice_bias = None if self.choice_bias is None else self.choice_bias.weight[...]
        weights, chosen = route(self(x, jnp.float32), choice_bias, self.experts.routing, self.experts.active)
        if self.expert_scales is not None:
            weights *= self.expert_scales.weight[...].take(chosen, mode="clip")
        return weights, chosen


def route(logits: Array, choice_bias: Array | None, routing: Routing, active: int) -> tuple[Array, Array]:
    """Takes float32 `[tokens, experts]` to the weights and the numbers of each token's `active` experts."""
    if routing == Routing(expert_scales=routing.expert_scales):
        # This is the same as below, but only the chosen logits need a softmax.
        best, chosen = lax.top_k(logits, active)
        return jax.nn.softmax(best), chosen
    scores = jax.nn.sigmoid(logits) if routing.scoring == "sigmoid" else jax.nn.softmax(logits)
    merits = scores if choice_bias is None else scores + choice_bias
    if routing.active_groups < routing.groups:
        merits = _only_best_groups(merits, routing)
    weights, chosen = lax.top_k(merits, active)
    if choice_bias is not None:
        weights = jnp.take_along_axis(scores, chosen, axis=1, mode="clip")
    if routing.normalized:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20  # every sigmoid may underflow
    return weights * routing.scale, chosen


def _only_best_groups(merits: Array, routing: Routing) -> Array:
    """Returns the merits with minus infinity outside each token's best groups."""
    by_group = merits.reshape(len(merits), routing.groups, -1)
    leaders = jnp.where(_ranks(by_group) < routing.group_leaders, by_group, 0)
    kept = _ranks(leaders.sum(axis=-1)) < routing.active_groups
    return jnp.where(kept[..., None], by_group, -jnp.inf).reshape(merits.shape)


def _ranks(values: Array) -> Array:
    """Counts the values ahead of each on the last axis. On a GPU this fuses, where `top_k` would launch a sort."""
    index = jnp.arange(values.shape[-1])
    own = values[..., :, None]
    others = values[..., None, :]
    return jnp.where(index < index[:, None], others >= own, others > own).sum(axis=-1)
