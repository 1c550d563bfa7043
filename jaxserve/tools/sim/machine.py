"""A model on a chip, and the engine that some options make of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxserve.config.options import Options
from jaxserve.core.defaults import RIDGE_TOKENS, make_shapes, with_defaults
from jaxserve.core.shapes import Shapes
from jaxserve.tools.sim.calibration import Calibration
from jaxserve.tools.sim.chips import Chip
from jaxserve.tools.sim.fleet import Modelled
from jaxserve.tools.sim.model_size import ModelSize
from jaxserve.tools.sim.roofline import Cost, Roofline
from jaxserve.utils.errors import InvalidArgument

MOST_PAGES = 2**22  # the scheduler keeps a few numbers for each
MOST_SLOTS = 2**16


def as_served(
    label: str, options: Options, chip: Chip, shapes: Shapes, sizes: Sequence[ModelSize], *, reserved: bool
) -> Modelled:
    """Returns an engine with the `shapes` that the server would choose. `options` has every default."""
    kv_bytes = sum(size.kv_bytes for size in sizes)
    pool = _Pool(shapes.context, shapes.pages // len(shapes.windows), kv_bytes, chip.platform, shapes.draft_cost)
    options = replace(options, max_num_seqs=shapes.slots)
    engine = pool.engine(label, options, reserved, partial(_roofline, chip.for_engine(options), options, sizes))
    if reserved:
        return engine
    page_bytes = shapes.page_size * sum(size.kv_bytes * size.page_share * size.sent_share for size in sizes)
    return replace(engine, shapes=replace(shapes, pages=min(shapes.pages, MOST_PAGES)), page_bytes=page_bytes)


def on_chip(
    label: str, options: Options, chip: Chip, size: ModelSize, draft: ModelSize | None = None, *, reserved: bool
) -> Modelled:
    """Returns an engine for a model that is known only by its figures. Its pool has all that the weights leave."""
    options = with_defaults(options, chip.platform)
    assert options.page_size and options.memory_fraction
    chip, cp_size = chip.for_engine(options), options.context_parallel_size or 1
    usable = chip.memory_gb * 1e9 * options.memory_fraction
    held = [size, draft] if draft else [size]
    weight_bytes, kv_bytes = sum(one.weight_bytes for one in held), sum(one.kv_bytes for one in held)
    if (tokens := int((usable - weight_bytes) * cp_size / kv_bytes)) < max(options.page_size, 2):
        raise InvalidArgument(
            f"the weights take {weight_bytes / 1e9:.3g} GB of {usable / 1e9:.3g} GB, which leaves no room for the "
            "KV pool; raise --tensor-parallel-size, or use another --chip"
        )
    if (options.num_pages or 0) > (pages := tokens // options.page_size):
        raise InvalidArgument(f"--num-pages {options.num_pages} does not fit; use at most {pages}")
    pool = _Pool(
        size.context, options.num_pages or pages, kv_bytes, chip.platform, weight_bytes / size.weight_bytes - 1
    )
    return pool.engine(label, options, reserved, partial(_roofline, chip, options, held))


def _roofline(chip: Chip, options: Options, sizes: Sequence[ModelSize], page_size: int) -> Roofline:
    cp_size = options.context_parallel_size or 1
    draft = Roofline(chip, sizes[1], page_size, cp_size=cp_size) if sizes[1:] else None
    return Roofline(chip, sizes[0], page_size, draft, cp_size)


def as_measured(label: str, options: Options, calibration: Calibration, *, reserved: bool) -> Modelled:
    """`options` has been laid over the measured server's."""
    server = calibration.server
    assert options.max_model_len
    pool = _Pool(options.max_model_len, calibration.pages(options), server.kv_bytes_per_token, server.platform)
    return replace(pool.engine(label, options, reserved, lambda _: calibration), delays=calibration.delays)


@dataclass(frozen=True)
class _Pool:
    context: int
    pages: int
    token_bytes: float
    platform: str
    draft_cost: float = 0

    def engine(self, label: str, options: Options, reserved: bool, cost: Callable[[int], Cost]) -> Modelled:
        assert options.page_size
        if (options.max_num_seqs or 0) > MOST_SLOTS:
            raise InvalidArgument(f"--max-num-seqs may be at most {MOST_SLOTS} in a simulation")
        page_size, pages = options.page_size, min(self.pages, MOST_PAGES)
        context = min(options.max_model_len or self.context, pages * page_size)
        if reserved and context:
            page_size, pages = context, pages * page_size // context
        options = replace(options, page_size=page_size)
        shapes = make_shapes(options, context, pages, max(round(page_size * self.token_bytes), 1))
        ridge_tokens = RIDGE_TOKENS.get(self.platform, shapes.ridge_tokens)
        shapes = replace(shapes, ridge_tokens=ridge_tokens, draft_cost=self.draft_cost)
        return Modelled(label, options, shapes, cost(page_size), page_size * self.token_bytes)
