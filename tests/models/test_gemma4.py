"""Gemma 4 at its published sizes, and with the engine's features. `test_families.py` has each variant's logprobs."""

import json
import shutil
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh
from safetensors.numpy import save_file

from jaxserve import LLM, Client, InvalidArgument, SamplingParams
from jaxserve.config.options import Options
from jaxserve.families.gemma4 import NAMES
from jaxserve.hub.tensors import Tensor
from jaxserve.models.decoder import Decoder
from jaxserve.models.loader.load import check_weights, list_targets
from jaxserve.models.loader.published import Published
from jaxserve.processing.served_model import open_model
from jaxserve.runtime.compile.programs import Programs
from jaxserve.runtime.startup.start import choose_model_context
from jaxserve.tools.convert import convert
from jaxserve.tools.plan.fit import fit
from jaxserve.tools.plan.slices import find_gpus, find_slice
from scripts.bench.configs import GEMMA4, write_config
from tests import families, tiny
from tests.distributed.groups import split_servers
from tests.marks import in_ci, in_turn
from tests.runtime.compile import test_cpu_pools, test_gpu_compiles
from tests.server.helpers import metric
from tests.tpu import KINDS

PARAMS = SamplingParams(max_tokens=families.OUTPUT, temperature=0, ignore_eos=True, logprobs=0)
OPTIONS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 7, "page_size": 4, "num_pages": 96}
WINDOWED, FULL = "sliding_attention", "full_attention"
# What the published config.json files have besides the sizes.
WRAPPER = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884, "eos_token_id": [1, 106]}
WRAPPER |= {"audio_config": None, "vision_soft_tokens_per_image": 280, "tie_word_embeddings": True}
TEXT = {"global_head_dim": 512, "num_global_key_value_heads": None, "use_bidirectional_attention": "vision"}
TEXT |= {"num_experts": None, "top_k_experts": None, "expert_intermediate_size": None, "enable_moe_block": False}
TEXT["rope_parameters"] = {
    FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
    WINDOWED: {"rope_theta": 1e4, "rope_type": "default"},
}


def as_published(text):
    return WRAPPER | {"model_type": text["model_type"].removesuffix("_text"), "text_config": TEXT | text}


def text_tensors(config):
    """Returns the name and shape of each of the text model's tensors, as the published checkpoints have them."""
    hidden, layers, vocab = config["hidden_size"], config["num_hidden_layers"], config["vocab_size"]
    small = config["hidden_size_per_layer_input"]
    tensors = {"embed_tokens.weight": (vocab, hidden), "norm.weight": (hidden,)}
    if small:
        tensors["embed_tokens_per_layer.weight"] = vocab, layers * small
        tensors["per_layer_model_projection.weight"] = layers * small, hidden
        tensors["per_layer_projection_norm.weight"] = (small,)
    for layer, kind in enumerate(config.get("layer_types") or ([WINDOWED] * 5 + [FULL]) * (layers // 6)):
        shared = layer >= layers - config.get("num_kv_shared_layers", 0)
        head = config["head_dim"] * (1 + (kind == FULL))
        one_projection = kind == FULL and config["attention_k_eq_v"]
        queries = head * config["num_attention_heads"]
        keys = head * config["num_global_key_value_heads" if one_projection else "num_key_value_heads"]
        mlp = config["intermediate_size"] * (1 + (shared and config.get("use_double_wide_mlp", False)))
        norms = ["input_layernorm", "post_attention_layernorm"]
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        modules = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
        modules |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
        modules["self_attn.q_norm"] = (head,)
        bare = {"layer_scalar": (1,)}
        if not shared:
            modules |= {"self_attn.k_proj": (keys, hidden), "self_attn.k_norm": (head,)}
            modules |= {} if one_projection else {"self_attn.v_proj": (keys, hidden)}
        if small:
            modules |= {"per_layer_input_gate": (small, hidden), "per_layer_projection": (hidden, small)}
            norms.append("post_per_layer_input_norm")
        if experts := config.get("num_experts"):
            size = config["moe_intermediate_size"]
            modules["router.proj"] = experts, hidden
            bare |= {"router.scale": (hidden,), "router.per_expert_scale": (experts,)}
            bare |= {"experts.gate_up_proj": (experts, 2 * size, hidden), "experts.down_proj": (experts, hidden, size)}
            norms += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]
        modules |= dict.fromkeys(norms, (hidden,))
        own = bare | {f"{name}.weight": shape for name, shape in modules.items()}
        tensors |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    return {f"model.language_model.{name}": shape for name, shape in tensors.items()}


def assert_matches(outputs, family):
    for output, expected in zip(outputs, families.expected(family), strict=True):
        assert output.token_ids == expected["tokens"]
        found = [entry.logprob for entry in output.logprobs]
        np.testing.assert_allclose(found, expected["logprobs"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", GEMMA4)
def test_a_published_config_and_its_tensors_are_accepted_and_every_text_tensor_is_read(size):
    spec = tiny.spec_of(as_published(GEMMA4[size]))
    assert replace(spec, embedded_as=()) == tiny.spec_of(GEMMA4[size])
    assert spec.embedded_as == ((258880, 0), (258884, 0), (258881, 0))
    shapes = text_tensors(GEMMA4[size])
    towers = "vision_tower.std_scale", "audio_tower.output_proj.weight", "embed_vision.embedding_projection.weight"
    others = {f"model.{name}": (4,) for name in towers}
    tensors = {name: Tensor(shape, "BF16", None) for name, shape in (shapes | others).items()}
    source = Published(tensors, NAMES, spec.scaling)
    model_context, _ = choose_model_context(Options(), spec)
    targets = list_targets(Decoder(model_context), model_context)
    check_weights(targets, source)
    assert {f"model.language_model.{key}" for target in targets for key in source.keys(target.name)} == set(shapes)


@pytest.mark.parametrize(
    ("size", "billions", "active", "kv_bytes", "reads"),
    [("E2B", 4.63, 2.3, 18_432, 42 / 18), ("26B-A4B", 25.2, 3.8, 225_280, 1), ("31B", 30.7, 30.7, 901_120, 1)],
)
def test_plan_counts_the_published_weights_and_kv(size, billions, active, kv_bytes, reads):
    """`active` leaves out the per-layer embeddings, which are looked up, and idle experts."""
    (counted,) = fit([tiny.spec_of(GEMMA4[size])], Options(), find_gpus("h100")).sizes
    assert counted.weight_bytes / 2e9 == pytest.approx(billions, rel=0.01)
    assert (counted.token_flops + counted.row_flops) / 2e9 == pytest.approx(active, rel=0.01)
    assert counted.bytes_read(1) / 2e9 == pytest.approx(active, rel=0.01)
    assert (counted.kv_bytes, counted.kv_reads) == (kv_bytes, pytest.approx(reads))
    if size == "31B":  # past the window, only the 10 full layers' 4 heads of 512 grow
        assert counted.kv_bytes_read(2001, 1024) - counted.kv_bytes_read(2000, 1024) == pytest.approx(81_920)


@pytest.mark.parametrize(
    ("size", "changes", "reason"),
    [
        ("E2B", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("E2B", {"num_kv_shared_layers": 32}, "num_kv_shared_layers"),
        ("E2B", {"num_kv_shared_layers": 35}, "num_kv_shared_layers"),
        ("E2B", {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        ("E2B", {"per_layer_config": {4: {"intermediate_size": 64}}}, "per_layer_config for intermediate_size"),
        ("E2B", {"per_layer_config": {4: {"skip": ["mlp"]}}}, "per_layer_config for skip"),
        ("E2B", {"per_layer_config": {4: {"head_dim": 512}}}, "full_attention layers differ"),
        ("E2B", {"rope_parameters": {FULL: TEXT["rope_parameters"][FULL]}}, "rope_parameters for sliding_attention"),
        ("31B", {"num_global_key_value_heads": 5}, "5 KV heads"),
        ("26B-A4B", {"num_kv_shared_layers": 6, "use_double_wide_mlp": True}, "use_double_wide_mlp"),
        ("26B-A4B", {"top_k_experts": None}, "experts.active"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(size, changes, reason):
    with pytest.raises(InvalidArgument, match=reason):
        tiny.spec_of(GEMMA4[size] | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    in_turn(
        [
            ("gemma4", {"context_parallel_size": 2, "speculative": str(families.FOLDER / "gemma4_unified")}),
            ("gemma4_text", {"context_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ]
    ),
)
def test_a_split_with_prefix_hits_swap_and_drafts_gives_transformers_logprobs(family, options, eager):
    crowded = {"max_num_seqs": 3, "num_pages": 40, "preemption": "swap", "swap_space": 0.01}
    drafts = {"speculative": "ngram", "num_speculative_tokens": 2}
    with LLM(families.FOLDER / family, **OPTIONS | crowded | drafts | options) as llm:
        for _ in "cold", "from the cache":
            assert_matches(outputs := llm.generate(families.PROMPTS, PARAMS), family)
        scheduler = llm._stepper.engine.scheduler
        assert any(output.usage.cached_tokens for output in outputs) and scheduler.stats().pages_swapped_in
        assert scheduler._drafts._overall.proposed


@pytest.mark.slow
@pytest.mark.rotating
def test_a_converted_checkpoint_takes_shared_pages_from_a_context_parallel_prefill_server(tmp_path):
    convert(Options(model=str(families.FOLDER / "gemma4")), str(tmp_path / "converted"), overwrite=False)
    common = tmp_path / "converted", *tiny.flags(OPTIONS), "--swap-space", 0.01
    with (
        split_servers(common, (*common, "--context-parallel-size", 2)) as (decode, _),
        Client(decode.address) as client,
    ):
        assert_matches(client.generate(families.PROMPTS, PARAMS), "gemma4")
        assert metric(decode, "jaxserve_handoffs_total", outcome="done") == len(families.PROMPTS)


@pytest.mark.slow
def test_suppressed_tokens_are_never_written_unless_a_request_gives_them_a_bias(tmp_path):
    """The 12B's generation config suppresses the tokens that end an image and a sound."""
    folder = shutil.copytree(families.FOLDER / "gemma4_unified", tmp_path / "model")
    first = families.expected("gemma4_unified")[0]["tokens"][0]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [258883, first]}))
    with LLM(folder, **OPTIONS) as llm:
        for bias, written in (None, False), ({5: 0.1}, False), ({first: 0}, True):
            (output,) = llm.generate(families.PROMPTS[:1], replace(PARAMS, max_tokens=4, logit_bias=bias))
            assert (first in output.token_ids) == written
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": "all"}))
    with pytest.raises(InvalidArgument, match="suppress_tokens must be a list"):
        open_model(Options(model=str(folder)))


@pytest.mark.slow
@pytest.mark.rotating
def test_a_checkpoint_in_the_official_int4_form_gives_the_logprobs_of_the_values_that_it_stores(tmp_path):
    """Every matrix but the embeddings is packed, in groups of 32, and a layer that reads KV has no keys' weights."""
    sizes = {"vocab_size": tiny.VOCAB, "vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 32}
    sizes |= {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "global_head_dim": 32}
    sizes |= {"num_hidden_layers": 3, "layer_types": [WINDOWED, FULL, FULL], "num_kv_shared_layers": 1}
    text = GEMMA4["E2B"] | sizes | {"max_position_embeddings": 128}
    random = np.random.default_rng(0)
    wide, packed = {}, {}
    for name, shape in text_tensors(text).items():
        if len(shape) == 1 or "embed_tokens" in name:
            wide[name] = packed[name] = random.normal(0.5 * (len(shape) == 1), 0.1, shape).astype(np.float32)
            continue
        codes = random.integers(16, size=shape, dtype=np.uint32)
        scale = random.uniform(0.02, 0.05, (shape[0], shape[1] // 32)).astype(np.float32)
        wide[name] = (codes.astype(np.float32) - 8) * scale.repeat(32, axis=1)
        words = (codes.reshape(shape[0], -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32)
        packed |= {f"{name}_packed": words.view(np.int32), f"{name}_scale": scale, f"{name}_shape": np.array(shape)}
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    scheme["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}

    def serve(name, tensors, **more):
        (folder := tmp_path / name).mkdir()
        write_config(folder, as_published(text) | more)
        save_file(tensors, folder / "model.safetensors")
        with LLM(folder, **OPTIONS) as llm:
            (output,) = llm.generate(families.PROMPTS[:1], SamplingParams(max_tokens=1, prompt_logprobs=0))
            layer = llm._stepper.engine.weight_manager.target.model.layers[2]
        matrices = layer.attention.q, layer.embedding.gate, layer.embedding.out
        assert [matrix.scale is not None for matrix in matrices] == [bool(more)] * 3
        return [entry.logprob for entry in output.prompt_logprobs[1:]]

    np.testing.assert_allclose(serve("packed", packed, quantization_config=scheme), serve("wide", wide), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "tokens"), in_ci(list(product(["E2B", "12B"], [1, 8])), 0))
def test_a_section_of_a_page_is_written_and_read_in_place_on_a_cpu(size, tokens):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "vocab_size_per_layer_input": 64}
    model_context, _ = choose_model_context(Options(dtype="float32"), tiny.spec_of(GEMMA4[size] | sizes))
    shapes = test_cpu_pools.programs_for("one KV head", "float32").shapes
    shapes = replace(shapes, pages=2**16, windows=model_context.layout.windows)
    layers = [(1,), (model_context.spec.layers - 1,)]
    programs = Programs(model_context, shapes, 64, processed_logprobs=False, runs=layers)
    for program in programs.layers:
        test_cpu_pools.assert_copies_no_pool(programs, program, tokens)


ON_GPUS = [
    ("E2B", "none", 1, 1),
    ("26B-A4B", "none", 1, 512),
    ("31B", "none", 1, 512),
    ("E4B", "w8a8", 1, 512),
    ("12B", "fp8", 4, 8),
]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "scheme", "gpus", "tokens"), in_ci(ON_GPUS, rotating=(0, 1, 2)))
def test_a_published_size_compiles_for_a_gpu_with_no_loop_spill_or_copy_of_a_pool(size, scheme, gpus, tokens):
    programs = test_gpu_compiles.programs_for(GEMMA4[size], gpus, **test_gpu_compiles.SCHEMES[scheme])
    test_gpu_compiles.assert_compiles_with_no_waste(programs, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("size", in_turn(["E2B", "26B-A4B", "31B"]))
def test_a_published_size_lowers_for_a_tpu_slice_that_it_fits(size, monkeypatch):
    fitted = fit([tiny.spec_of(GEMMA4[size])], Options(), find_slice("v5p-8"))
    assert fitted.shapes.context == 32768
    # JAX remembers what kind of device a mesh has, so this one is unlike those that run.
    model_context = fitted.programs(jax.devices()[::-1])[0].model_context
    model_context = model_context.with_kernels(platform="tpu", attention="tpu", grouped_matmul="tpu")
    chip = AbstractDevice(*KINDS["v5p:2x2x1"], "tpu")
    described = AbstractMesh((1, 4), ("context", "tensor"), (AxisType.Auto,) * 2, abstract_device=chip)
    monkeypatch.setattr(Mesh, "abstract_mesh", property(lambda _: described))
    programs = Programs(model_context, fitted.shapes, model_context.spec.vocab_size, processed_logprobs=False)
    text = programs.lower(programs.layers[0], 256, "tpu").as_text()
    assert "tpu_custom_call" in text and ("@gmm" in text) == bool(model_context.spec.experts)
