"""Runs a step's programs with adapters, by giving a traced copy of each matrix its bank and each token's slot."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax import Array

from jaxserve.config.matrices import MatrixName, MatrixShape, list_matrices
from jaxserve.models.context import ModelContext
from jaxserve.models.decoder import Decoder, EmbeddingAndHead
from jaxserve.models.loader.load import list_targets
from jaxserve.models.lora import BankLayout, Lora, lay_out_bank
from pallas_kernels.lora import Bank, Factors


class Site(NamedTuple):
    """A matrix that has a bank of adapters."""

    name: MatrixName
    shape: MatrixShape  # as an adapter has it
    row_order: np.ndarray  # the adapter's output for each of the matrix's
    layout: BankLayout


def list_sites(model_context: ModelContext) -> list[Site]:
    if model_context.lora is None:
        return []
    model = Decoder(model_context)
    _untie(model.stem)
    targets = (target for target in list_targets(model, model_context) if target.name.kind == "weight")
    orders = {MatrixName(target.name.module, target.name.layer): target.row_order for target in targets}
    sites = []
    for name, shape in list_matrices(model_context.spec).items():
        if name.module in model_context.lora.modules:
            matrix = _find(model.stem if name.layer is None else model.layers[name.layer], name.module)
            order = np.arange(sum(shape.parts)) if orders[name] is None else np.asarray(orders[name])
            parts = np.repeat(np.arange(len(shape.parts)), shape.parts)[order]
            axes = tuple(zip(matrix.axes, matrix.shape, strict=True))
            sites.append(Site(name, shape, order, lay_out_bank(model_context, axes, parts)))
    return sites


def with_adapters(function: Callable[..., Any], sites: Sequence[Site], layers: Sequence[int]) -> Callable[..., Any]:
    """Has a function of the stem, or of these layers, take them with the sites' banks and the tokens' slots."""

    def adapted(weights: tuple[Any, list[Bank], Array], *arguments: Any) -> Any:
        modules, banks, slots = weights
        if not layers:
            _untie(modules)
        for site, bank in zip(sites, banks, strict=True):
            owner = modules if site.name.layer is None else modules[layers.index(site.name.layer)]
            _find(owner, site.name.module).lora = nnx.data(Lora(bank, slots, site.layout))
        return function(modules, *arguments)

    adapted.__name__ = f"{getattr(function, 'func', function).__name__}_with_adapters"  # for profiles
    return adapted


def store_adapter(banks: list[Bank], slot: Array, factors: list[Factors], *, sites: Sequence[Site]) -> list[Bank]:
    return [site.layout.store(bank, slot, own) for site, bank, own in zip(sites, banks, factors, strict=True)]


def _untie(stem: EmbeddingAndHead) -> None:
    """Gives a tied head a module of its own, on the same array, since each end has its own adapters."""
    if stem.head is None:
        stem.head = nnx.data(nnx.clone(stem.tokens))


def _find(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner
