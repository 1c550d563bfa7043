"""Both layouts of a bank of adapters, against the product of each token with its own factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import lora
from pallas_kernels.lora import NO_SLOT, Bank, BankForm, Factors
from pallas_kernels.matmul import Method

INPUTS = 8
OUTPUTS = 6


@pytest.mark.parametrize("gathered", [True, False])
def test_a_rank_that_ends_within_a_later_block_counts_whole_beside_a_low_one(gathered):
    ranks = 3, lora.RANK_BLOCK + 1
    form = BankForm(slots=2, rank=lora.padded_rank(max(ranks)), tiles=(0,), gathered=gathered)
    random = np.random.default_rng(0)
    in_use = np.arange(form.rank)[:, None] < np.array(ranks)[:, None, None]
    down, up = (random.normal(size=(2, form.rank, size)).astype("f") * in_use for size in (INPUTS, OUTPUTS))
    x = random.normal(size=(3, INPUTS)).astype("f")
    slots = np.array([1, NO_SLOT, 0], np.int32)

    @jax.jit
    def product(x, slots):
        width = form.slots * form.columns
        shapes = (down[:, None].shape, up.shape) if gathered else ((width, INPUTS), (OUTPUTS, width))
        bank = Bank(*map(jnp.zeros, shapes), jnp.zeros(2, jnp.int32))
        for slot, rank in enumerate(ranks):
            bank = lora.store(bank, slot, Factors(down[slot, None], jnp.asarray(up[slot]), jnp.int32(rank)), form)
        if gathered:
            return lora.through_gathered(x, bank, slots, form)
        return lora.through_stacked(x, bank, slots, form, jnp.float32, Method(on_cpu=False))

    expected = np.einsum("ti,tri,tro->to", x, down[slots], up[slots]) * (slots != NO_SLOT)[:, None]
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(product(x, slots), expected, atol=1e-4)
