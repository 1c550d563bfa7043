"""The shapes of what the layers keep between steps: pools of pages, and recurrent states."""

from typing import NamedTuple

from jaxserve.core.shapes import Shapes
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Cache
from jaxserve.models.layers.attention import describe_pool
from jaxserve.models.layers.gated_delta import describe_state
from jaxserve.models.sharding import total_bytes

STAGING_BYTES = 2**30  # over all devices


class Kind(NamedTuple):
    """A kind of cache, as it is copied."""

    caches: slice  # of the model's
    item: Cache
    places: int
    device_places: int  # the first ones; the others are in host memory
    tiles: tuple[int, ...]  # how many items one call copies, most first

    @property
    def staging(self) -> int:
        """How many items may be on their way at once. Each has a second copy on the device meanwhile."""
        return min(max(STAGING_BYTES // total_bytes(self.item), 2 * max(self.tiles)), 2**20) if self.tiles else 0


class Kinds(NamedTuple):
    pages: Kind
    states: Kind


def one_page(model_context: ModelContext, page_size: int) -> Cache:
    """Of every pool: the pools stand where the pages did."""
    return describe_pool(model_context, model_context.layout.pools, page_size)


def one_state(model_context: ModelContext) -> Cache:
    """Likewise, a slot's in every recurrent layer."""
    layers = model_context.layout.states
    return describe_state(model_context, layers) if layers else None


def describe_caches(model_context: ModelContext, shapes: Shapes) -> list[Cache]:
    layout = model_context.layout
    states = [describe_state(model_context, shapes.slots) for _ in range(layout.states)]
    return [describe_pool(model_context, shapes.pages, shapes.page_size)] * layout.pools + states


def cache_kinds(model_context: ModelContext, shapes: Shapes) -> Kinds:
    pools, pages, states = model_context.layout.pools, shapes.host_pages, shapes.checkpoints + shapes.host_states
    states *= model_context.layout.states > 0
    return Kinds(
        Kind(slice(pools), one_page(model_context, shapes.page_size), pages, 0, (8, 1) if pages else ()),
        Kind(slice(pools, None), one_state(model_context), states, shapes.checkpoints, (1,) if states else ()),
    )
