"""A recurrent layer of Qwen3.5-9B's shape, through the real GPU compiler."""

import re

import jax
import pytest

from jaxserve.config.sources import load_options
from jaxserve.models.sharding import total_bytes
from jaxserve.processing.served_model import open_model
from jaxserve.tools.plan import hlo
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_gpus
from scripts.bench.configs import PUBLISHED, write_config
from tests.gpu import compile_without_spills, count_loops, gpu_devices
from tests.marks import in_ci

pytestmark = pytest.mark.slow

DRAFTS, INVARIANT = {"speculative": "ngram"}, {"batch_invariant": True}
CASES = [(DRAFTS | INVARIANT, 128), (DRAFTS, 512), ({}, 1), ({}, 128), ({}, 2048)]


def one_layer(folder, options):
    devices = gpu_devices()
    model = write_config(folder, PUBLISHED["qwen3_5"] | {"num_hidden_layers": 4})
    options = load_options({"model": str(model), "load_format": "dummy", **options})
    (programs,) = fit([open_model(options).start.spec], options, find_gpus("h100")).programs(devices)
    return programs.with_blocks([(0,)])


@pytest.mark.parametrize(("options", "tokens"), in_ci(CASES, 0), ids=str)
def test_layer_and_its_drafts_run_with_no_loop_and_update_the_state_in_place(tmp_path, options, tokens):
    programs = one_layer(tmp_path, options)
    assert programs.model_context.kernels.gated_delta == "gpu"
    state = programs.caches[programs.blocks[0].caches[0]]
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.size > 1 << 20]
    pool = re.compile("|".join(re.escape(str(list(leaf.shape)).replace(" ", "")) for leaf in large))
    for one in [programs.layers[0], *[programs.commit_states] * ("speculative" in options)]:
        program = compile_without_spills(programs.lower(one, tokens))
        assert count_loops(program) == 0
        assert program.memory_analysis().alias_size_in_bytes >= total_bytes(state)
        writers = [launch for launch in hlo.launches(program) if pool.search(launch.result)]
        assert {launch.operation for launch in writers} == {"custom-call", "fusion"}
        fusions = [launch.name for launch in writers if launch.operation == "fusion"]
        assert all(re.search("scatter|dynamic_update_slice", name) for name in fusions)
