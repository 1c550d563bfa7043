"""A trainer's JAX arrays give the weights that loading them does, and never pass through the host."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxserve import InvalidArgument
from jaxserve.models.loader.load import list_targets
from jaxserve.models.loader.update import accept_update, collect_pairs, load_update
from jaxserve.models.rounding import _floats
from jaxserve.runtime.compile.program_cache import compilations
from pallas_kernels.four_bit import Layout, pack
from tests import families, four_bit, quantized, tiny
from tests.marks import in_ci, in_turn
from tests.models.test_four_bit import contents, load, opened

pytestmark = pytest.mark.slow

QUERY = "model.layers.1.self_attn.q_proj.weight"


@contextmanager
def no_host_transfers():
    """On a CPU, JAX lets the host read any array. What the host has read could not get back past this, though."""
    with jax.transfer_guard_host_to_device("disallow_explicit"), jax.transfer_guard_device_to_host("disallow_explicit"):
        yield


def changed(weights):
    return {name: np.roll(values, 1, axis=-1) for name, values in weights.items()}


def spread(weights, devices, axis_type=AxisType.Auto, dtype=None):
    """Splits each array as FSDP would, along the last axis that allows it."""
    mesh = Mesh(np.array(devices), ("fsdp",), axis_types=(axis_type,))

    def put(values):
        axes = [axis for axis, size in enumerate(values.shape) if size % len(devices) == 0]
        spec = PartitionSpec(*[None] * axes[-1], "fsdp") if axes else PartitionSpec()
        return jax.device_put(values.astype(dtype or values.dtype), NamedSharding(mesh, spec))

    return {name: put(values) for name, values in weights.items()}


def update(loaded, arrays):
    model, model_context = loaded
    load_update(*accept_update(arrays, list_targets(model, model_context), model_context))
    return model


def assert_as_from_the_host(folder, arrays, *, exact=True, **settings):
    loaded = load(folder, **settings)
    before = contents(loaded[0])
    with no_host_transfers():
        ours = update(loaded, arrays)
    theirs = update(load(folder, **settings), jax.device_get(arrays))
    assert contents(ours) != before
    for one, other in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (one.dtype, one.shape, one.sharding) == (other.dtype, other.shape, other.sharding)
        # XLA divides and sums in its own way, so a scale's last bit may differ, and with it a rare close code.
        close = np.isclose(*(np.asarray(array).astype(float) for array in (one, other)), 0 if exact else 1e-5, 0)
        assert close.mean() >= (1 if exact else 0.99)


def test_the_guard_catches_weights_that_pass_through_the_host(tiny_llama):
    loaded = load(tiny_llama)
    with no_host_transfers(), pytest.raises(Exception, match="Disallowed host-to-device"):
        update(loaded, tiny.make_weights())


TRAINERS = [  # its devices, their kind of axis and its type; and how many devices the engine has
    ((0, 1, 2, 3), AxisType.Explicit, jnp.bfloat16, 2),
    ((0, 1, 2, 3), AxisType.Explicit, jnp.float32, 4),
    ((1, 0), AxisType.Auto, jnp.float16, 2),
    ((2, 3), AxisType.Auto, jnp.float32, 1),
    ((3,), AxisType.Auto, jnp.float32, 2),
]


@pytest.mark.parametrize(("devices", "axis_type", "dtype", "engine_devices"), in_turn(TRAINERS, 0, 1))
def test_any_devices_sharding_and_type(tiny_llama, devices, axis_type, dtype, engine_devices):
    arrays = spread(changed(tiny.make_weights()), [jax.devices()[index] for index in devices], axis_type, dtype)
    loaded = load(tiny_llama, engine_devices, dtype=jnp.bfloat16)
    expected = contents(update(load(tiny_llama, engine_devices, dtype=jnp.bfloat16), jax.device_get(arrays)))
    with jax.set_mesh(arrays[QUERY].sharding.mesh), no_host_transfers():
        update(loaded, collect_pairs(arrays.items()))
    assert contents(loaded[0]) == expected


FAMILIES = ["mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma4_text", "kimi_linear"]


@pytest.mark.parametrize("family", in_ci(FAMILIES, rotating=(0, 1)))
def test_experts_and_reordered_rows(family):
    folder = families.FOLDER / family
    assert_as_from_the_host(
        folder, spread(changed(load_file(folder / "model.safetensors")), jax.devices()[:2]), devices=2
    )


@pytest.mark.parametrize("scheme", in_turn(["int8", "int4", "fp8"], 0))
def test_a_quantized_base_rounds_on_the_devices(tiny_llama, scheme):
    arrays = spread(changed(tiny.make_weights()), jax.devices()[:2])
    assert_as_from_the_host(tiny_llama, arrays, exact=False, devices=2, quantization=scheme)


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "gptq"])
def test_a_published_4_bit_base_rounds_on_the_devices(scheme):
    folder = four_bit.FOLDER / next(name for name in four_bit.FORMATS if scheme in name)
    source = opened(folder)[0]
    wide = {key: source.read_widened(key) for key in source.tensors if ".layers.0." in f".{key}" and "mlp" in key}
    assert_as_from_the_host(folder, spread(changed(wide), jax.devices()[:2]), exact=False, devices=2)


def test_4_bit_floats_are_rounded_as_their_own_type_rounds():
    values = np.arange(-64, 64, dtype=np.float32).reshape(1, 1, -1) / 8
    codes = _floats(values, np.ones((1, 1), np.float32))
    np.testing.assert_equal(codes, values.astype(jnp.float4_e2m1fn).view(np.uint8))


@pytest.mark.parametrize("name", in_ci(list(quantized.LAYOUTS)[::2], rotating=(0,)))
def test_arrays_that_come_with_their_scales_are_kept(tmp_path, name):
    layout = quantized.LAYOUTS[name]
    folder = quantized.write(tmp_path, tiny.LLAMA, quantized.quantize(tiny.make_weights(), layout)[0], layout)
    stored, _ = quantized.quantize(changed(tiny.make_weights()), layout)
    assert_as_from_the_host(folder, spread(stored, jax.devices()[:1]))


@pytest.mark.parametrize("tiled", [False, True])
def test_4_bit_weights_are_packed_as_on_the_host(tiled):
    layout = Layout.of(200, 192, 32, jnp.bfloat16, has_zeros=True, tiled=tiled, output_shards=2, input_shards=2)
    random = np.random.default_rng(0)
    codes = random.integers(0, 256, (3, 200, 96), np.uint8)
    given = codes, random.random((3, 200, 6)).astype(jnp.bfloat16), codes[..., :6] % 16
    np.testing.assert_equal(contents(jax.jit(pack, static_argnums=0)(layout, *given)), contents(pack(layout, *given)))


def test_a_step_that_donates_the_trainers_arrays_spoils_nothing_and_only_the_first_update_compiles(tiny_llama):
    loaded = load(tiny_llama)
    step = jax.jit(lambda arrays: jax.tree.map(lambda array: array + 1, arrays), donate_argnums=0)
    arrays = step(jax.tree.map(jnp.array, tiny.make_weights()))
    update(loaded, arrays)
    arrays = step(arrays)
    compiled = compilations()
    model = update(loaded, arrays)
    assert compilations() == compiled
    ours, theirs = ({leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(tree)} for tree in (model, arrays))
    assert not ours & theirs
    held = contents(model)
    pairs = collect_pairs(arrays.items())
    jax.block_until_ready(step(arrays))
    assert arrays[QUERY].is_deleted() and contents(model) == held == contents(update(loaded, pairs))
    with pytest.raises(InvalidArgument, match="deleted or donated"):
        update(loaded, arrays)
    with pytest.raises(InvalidArgument, match=r"outside jax\.jit"):
        jax.eval_shape(lambda traced: update(loaded, traced), pairs)


def test_a_bad_value_in_any_shard_changes_nothing(tiny_llama):
    loaded = load(tiny_llama, 4, dtype=jnp.bfloat16)
    before = contents(loaded[0])
    for column, value, fault in (
        (0, np.nan, "NaN"),
        (9, -np.nan, "NaN"),
        (20, -np.inf, "an inf"),
        (31, 3.4e38, "a value"),
    ):
        weights = changed(tiny.make_weights())
        weights[QUERY][5, column] = value
        with pytest.raises(InvalidArgument, match=f"qkv.weight of layer 1 holds {fault}"):
            update(loaded, spread(weights, jax.devices(), AxisType.Explicit))
    assert contents(loaded[0]) == before


def test_a_tied_head_is_compared_on_the_devices(tmp_path):
    folder = tiny.write_variant(tmp_path, "gpt2")
    weights = changed(tiny.make_weights(tiny.GPT2, "copy"))
    del weights["h.0.attn.bias"]
    assert_as_from_the_host(folder, spread(weights, jax.devices()[:1]))
    weights["lm_head.weight"][3, 3] += 1
    with pytest.raises(InvalidArgument, match="lm_head differs"):
        update(load(folder), spread(weights, jax.devices()[:1]))
